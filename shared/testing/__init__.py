"""Real servers and real processes on loopback, and pytest fixtures over them. No service imports this."""
