"""Events that take effect once and in order, however often and in whatever order they arrive."""

from shared.inbox.handlers import Inbox, Received, envelope
from shared.runner.call import Call
from shared.runner.verdicts import CannotHandle, PauseType, RetryLater

__all__ = ["Call", "CannotHandle", "Inbox", "PauseType", "Received", "RetryLater", "envelope"]
