"""Timers, schedules and calls to the outside, whose database effects happen once."""

from shared.database.staging import CannotStore
from shared.jobs.worker import Worker
from shared.jobs.writer import Job, Run, add, cancel, current
from shared.runner.verdicts import CannotHandle, RetryLater

__all__ = ["CannotHandle", "CannotStore", "Job", "RetryLater", "Run", "Worker", "add", "cancel", "current"]
