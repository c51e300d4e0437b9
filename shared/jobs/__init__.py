"""Timers, schedules and calls to the outside, whose database effects happen once."""

from shared.database.staging import CannotStore
from shared.jobs.running import Run, checkpoint, current
from shared.jobs.worker import Worker
from shared.jobs.writer import Job, add, cancel
from shared.runner.call import Call
from shared.runner.verdicts import CannotHandle, PauseType, RetryLater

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
