"""Events that take effect once and in order, however often and in whatever order they arrive."""

from ..runner.call import Call
from ..runner.verdicts import CannotHandle, PauseType, RetryLater
from .handlers import Inbox, Received, envelope

__all__ = ["Call", "CannotHandle", "Inbox", "PauseType", "Received", "RetryLater", "envelope"]
