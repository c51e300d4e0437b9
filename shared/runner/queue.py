"""What the inbox and the jobs each give to the scheduler: which rows are due, and how a call sees them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Generic

from opentelemetry.trace import Span
from prometheus_client import Counter, Histogram
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database
from ..origin import Origin
from ..telemetry.logs import log
from . import work_types
from .claims import Claim, T, Table
from .work import WorkType


class Queue(ABC, Generic[T]):
    table: ClassVar[Table]
    kind: ClassVar[work_types.Kind]
    # The pause between attempts starts at a second, and grows by this factor up to so many seconds.
    back_off: ClassVar[tuple[int, int]]
    # What the log calls one piece of this work, and its success.
    noun: ClassVar[str]
    success: ClassVar[str]
    successes: ClassVar[Counter]
    failures: ClassVar[Counter]
    durations: ClassVar[Histogram]
    advice_on_time_out: ClassVar[str] = ""

    def __init__(self, database: Database, work: Iterable[WorkType]) -> None:
        self.database = database
        self.work = {name: each for each in work for name in each.contracts}
        self.types = work_types.KnownTypes(database, self.kind, self.work.values())
        self.in_flight: set[Claim[T]] = set()
        # When the scheduler is next to claim from it, and to call `keep_up`.
        self.next_look = self.next_upkeep = 0.0
        self.types_with_suspects: list[str] = []
        # The scheduler waits for this, and gives all its queues the same one.
        self.changed = asyncio.Event()

    def look_within(self, seconds: float = 0) -> None:
        """There may be something to claim by then."""
        self.next_look = min(self.next_look, time.monotonic() + seconds)
        self.changed.set()

    @abstractmethod
    async def claim(self, room: Mapping[WorkType, int], *, suspects: bool) -> list[Claim[T]]:
        """Leases up to so many due rows of each type, the oldest first."""

    @abstractmethod
    async def keep_up(self) -> None:
        """Each second: makes due what a dead process has left, and does whatever else needs no hurry."""

    async def follow_up(self) -> None:
        """Before each claim: makes due what has been waiting for the calls that have ended."""

    def release(self, claimed: Sequence[Claim[T]]) -> None:
        self.in_flight.difference_update(claimed)
        # While its type has enough claimed, what follows these calls can wait for the next claim.
        if claimed[0].work.room:
            self.look_within()

    async def hold(self, claim: Claim[T], seconds: float) -> None:
        await work_types.hold(self.database, self.kind, claim.type, seconds)

    @abstractmethod
    def prepare(self, session: AsyncSession, claimed: Sequence[Claim[T]], origins: Sequence[Origin]) -> object:
        """The function's second argument. It is part of the call, as a contract's validators are the service's code."""

    @abstractmethod
    def span_of(self, claim: Claim[T]) -> Span: ...

    def log_fields(self, claim: Claim[T]) -> dict[str, object]:
        fields = {"type": claim.type, "subject": claim.subject, "traceparent": claim.traceparent}
        return {f"{self.noun}_id": claim.own_id, **fields, **claim.origin.fields()}

    def report_done(self, done: Sequence[Claim[T]]) -> None:
        self.successes.inc(len(done))
        log.info(self.success, for_each=map(self.log_fields, done))
