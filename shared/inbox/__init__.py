"""Events that take effect once and in order, however often and in whatever order they arrive."""

from shared.inbox.handlers import CannotHandle, Inbox, Received, envelope

__all__ = ["CannotHandle", "Inbox", "Received", "envelope"]
