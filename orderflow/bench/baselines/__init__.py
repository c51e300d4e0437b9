"""What orderflow is measured beside. Each runs as a process of its own, on uvloop, and uses no service's code."""
