"""What can come of a call that did not succeed."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

# Any shorter, and a call that always asks to wait would run without a pause.
MIN_POSTPONEMENT = timedelta(seconds=1)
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
        self.seconds = min(max(after, MIN_POSTPONEMENT), MAX_POSTPONEMENT).total_seconds()
        self.hold_type = hold_type
        super().__init__(f"it asked to run again in {self.seconds:g} s")


class HandBack(Exception):
    """Nothing is wrong with the work, but this process must not go on with it."""


@dataclass(frozen=True)
class Failure:
    """The call has left no effect since its last checkpoint. `executor.outcome_of` says what follows from each kind."""

    kind: Literal["died", "refused", "raised", "timed out", "postponed", "contention", "outage", "handed back"]
    error: BaseException
    # How long the call took or, if it is postponed, for how long.
    seconds: float = 0

    @property
    def holds_type(self) -> bool:
        return isinstance(self.error, RetryLater) and self.error.hold_type
