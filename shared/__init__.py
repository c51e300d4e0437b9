"""What a fork keeps: the outbox, the inbox, and the plumbing that every service needs."""
