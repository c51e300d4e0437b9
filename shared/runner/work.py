"""What an executor needs to know to run one handler, or one type of job."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from sqlmodel.ext.asyncio.session import AsyncSession

from ..events import payloads
from ..events.payloads import M
from ..origin import Origin
from ..telemetry.errors import describe_in_full
from .call import CallDatabase
from .claims import Claim, T
from .places import SLOW_SECONDS, Places
from .verdicts import BreaksContract

# Work is taken in portions that last about this long: a list for one call, or the jobs that are claimed ahead.
PORTION_SECONDS = 0.5
# Only a time-out makes lists shorter than this. If they are slow for waiting on busy rows, shorter ones are worse.
SHORT_LIST = 100


@dataclass(eq=False)
class WorkType(Generic[T]):
    # The service's own code.
    function: Callable[[AsyncSession, Any], Awaitable[None]]
    # Gives the function's second argument. It is part of the call, as a contract's validators are the service's code.
    prepare: Callable[[AsyncSession, Sequence[Claim[T]], Sequence[Origin]], object]
    takes_list: bool
    seconds: float
    seconds_for_list: float
    attempts: int
    # How often it may kill the process as a suspect.
    deaths: int
    # The seconds to wait after so many attempts.
    back_off: Callable[[int], float]
    places: Places
    database: CallDatabase
    # How many of its claims take PORTION_SECONDS, going by the calls so far.
    portion: float
    # Its calls in this process that are under way, or wait for a place.
    calls: int = 0

    def note_pace(self, count: int, seconds: float, *, has_timed_out: bool) -> None:
        fitting = max(1, count * PORTION_SECONDS / seconds)
        if not self.takes_list or has_timed_out:
            self.portion = fitting
        else:
            # A short list says little about a long one, so only a slow call makes lists shorter.
            self.portion = max(fitting, self.portion if seconds < SLOW_SECONDS else min(self.portion, SHORT_LIST))


def read_payload(contract: type[M], name: str, data: object) -> M:
    try:
        return payloads.read(contract, data)
    except BaseException as error:
        raise BreaksContract(f"the data breaks the contract of {name}: {describe_in_full(error)}") from error
