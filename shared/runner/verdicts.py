"""What can come of a call that did not succeed."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

# As good as for ever, and still a time that PostgreSQL and Python can hold.
MAX_POSTPONEMENT = timedelta(days=100 * 365)


class CannotHandle(Exception):
    """Trying again would not help, so the event or job is `failed` at once. Handlers and jobs may raise it."""


class PauseType(CannotHandle):
    """Nor would the others of its type fare better. This one is `failed`, and they wait until an operator resumes."""


class BreaksContract(CannotHandle):
    """The payload does not fit this release's class for it."""


class RetryLater(Exception):
    """Undoes the call, and makes it again after this long with no attempt used. Handlers and jobs may raise it.

    With `hold_type`, nothing of the type starts before then, or nothing with the same value of its `per` field.
    """

    def __init__(self, after: timedelta, hold_type: bool = False) -> None:
        self.seconds = min(max(after, timedelta()), MAX_POSTPONEMENT).total_seconds()
        self.hold_type = hold_type
        super().__init__(f"it asked to run again in {self.seconds:g} s")


class LeaseLost(Exception):
    """The work was cancelled, repaired or taken over while this process had it in hand."""


class Paused(Exception):
    """The type was paused or held while this process had the work in hand."""


@dataclass(frozen=True)
class Failure:
    """The call has left no effect since its last checkpoint. `Executor._outcome` says what follows from each kind."""

    kind: Literal[
        "died", "refused", "raised", "timed out", "postponed", "paused", "gave way", "contention", "outage", "lost"
    ]
    error: BaseException
    # How long the call took.
    seconds: float = 0
    # For how long it is postponed.
    retry_after: float = 0

    @property
    def holds_type(self) -> bool:
        return isinstance(self.error, RetryLater) and self.error.hold_type
