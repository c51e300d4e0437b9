"""One handler, or one type of job, as the scheduler sees it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from math import inf
from typing import Any

from pydantic import PydanticInvalidForJsonSchema
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import as_json
from ..database.limits import TimeLimits
from ..events import payloads
from ..events.payloads import M
from ..settings import SettingsError
from ..telemetry.errors import describe_in_full
from .verdicts import BreaksContract

# A process claims what its slots will start in this time. The rest stays in the table, for any replica.
AHEAD_SECONDS = 0.5
# However quick the calls are, no more than this are claimed for each slot.
MAX_AHEAD = 16


@dataclass(eq=False)
class WorkType:
    # The class of each type that it takes. A handler of lists may have several, and a schedule has none.
    contracts: Mapping[str, Any]
    function: Callable[[AsyncSession, Any], Awaitable[None]]
    seconds: float
    attempts: int
    concurrency: int
    # The longest list, for a function that takes one.
    size: int | None = None
    # A job with limits must start when it is claimed, so it is never claimed ahead.
    has_limits: bool = False

    def __post_init__(self) -> None:
        self.name = ", ".join(self.contracts)
        # Its calls in this process that are under way, or wait for a slot.
        self.calls = 0
        self._pace = inf
        self.slots = asyncio.Semaphore(self.concurrency)
        # A lock must be given up before the call's time is, or it would use an attempt. The server's limit on a
        # statement comes after ours, which says where the code was.
        self.time_limits = TimeLimits(min(TimeLimits.lock_wait, self.seconds / 4), self.seconds + 1)

    def version_of(self, name: str) -> str:
        """It changes when the type's class allows other payloads, as far as its schema shows."""
        try:
            return blake2b(as_json(self.contracts[name].model_json_schema()).encode(), digest_size=8).hexdigest()
        except PydanticInvalidForJsonSchema:
            return ""

    def note_pace(self, seconds: float) -> None:
        """One slow call counts at once, and quick ones only by and by. Claiming too much costs more than too little."""
        self._pace = max(seconds, 0.8 * min(self._pace, 1), 1e-6)

    @property
    def room(self) -> int:
        """How many rows may be claimed now."""
        ahead = 0 if self.has_limits or self.size else min(AHEAD_SECONDS / self._pace, MAX_AHEAD)
        # Each slot has one call under way, and the rest of its share waiting.
        waiting = self.concurrency * max(int(ahead) - 1, 0)
        # A claim costs about as much as a quick call. So the next one waits until half of the last have started.
        free = self.concurrency + waiting - self.calls
        return free * (self.size or 1) if free > waiting / 2 else 0


def check_options(name: str, counts: Mapping[str, object], numbers: Mapping[str, object]) -> None:
    """None stands for an option that was not given."""
    for option, count in counts.items():
        if count is not None and not (type(count) is int and count > 0):
            raise SettingsError(f"{option} of {name} must be a whole number above 0, not {count!r}")
    for option, number in numbers.items():
        if number is not None and not ((type(number) is int or type(number) is float) and 0 < number < inf):
            raise SettingsError(f"{option} of {name} must be a number above 0, not {number!r}")


def read_payload(contract: type[M], name: str, data: object) -> M:
    try:
        return payloads.read(contract, data)
    except BaseException as error:
        raise BreaksContract(f"the data breaks the contract of {name}: {describe_in_full(error)}") from error
