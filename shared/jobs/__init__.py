"""Timers, schedules and calls to the outside, whose database effects happen once."""

from ..database.staging import CannotStore
from ..runner.call import Call
from ..runner.verdicts import CannotHandle, PauseType, RetryLater
from .running import Run, checkpoint, current
from .worker import Worker
from .writer import Job, add, cancel

__all__ = [
    "Call",
    "CannotHandle",
    "CannotStore",
    "Job",
    "PauseType",
    "RetryLater",
    "Run",
    "Worker",
    "add",
    "cancel",
    "checkpoint",
    "current",
]
