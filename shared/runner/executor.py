"""The one executor of inbox messages and jobs.

    claim, with a token  ->  call  ->  one verdict  ->  record it, if the token still holds

Success is recorded in the call's own transaction (call.py). Every other verdict is recorded here, afterwards, and
`_outcome` says what follows from each: when the code raises, hangs, kills the process, meets a lock or loses its
connection.
"""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from math import inf
from typing import ClassVar, Generic, TypeVar

from opentelemetry.trace import Span
from prometheus_client import Counter, Histogram

from ..database import Database
from ..origin import Origin, begin_call
from ..telemetry import logs, tracing
from ..telemetry.errors import describe, describe_in_full
from ..telemetry.logs import log
from . import claims, work_types
from .call import Around, Call, CallDatabase, Surroundings
from .claims import LEASE_SECONDS, Claim, Outcome, Record, T, Table
from .places import never
from .renewal import renewing
from .stack import last_line_in
from .verdicts import BreaksContract, CannotHandle, Failure, LeaseLost, Paused, PauseType
from .waiting import wait_for
from .work import WorkType
from .work_types import KnownTypes

# How soon due work is noticed, if nothing in this process has announced it.
POLL_SECONDS = 0.5
# How often the work of dead processes is looked for.
UPKEEP_SECONDS = 2
# The first pause after a call has lost its connection.
AFTER_OUTAGE_SECONDS = 1
# The pause after a setback doubles with each one in a row, up to this.
MAX_SETBACK_PAUSE_SECONDS = 30
# At a shutdown, the time that work in hand has to finish. The rest is handed back.
DRAIN_SECONDS = 3
# How often the table of types is read, and so how soon a pause is noticed.
READ_TYPES_SECONDS = 1
# Work that this release cannot read is left for this long, in which a replica of another release can claim it.
LEAVE_SECONDS = 1

R = TypeVar("R")


class Executor(ABC, Generic[T]):
    """A subclass says how its rows are claimed, and passes them to `start`. The rest is the same for all work."""

    table: ClassVar[Table]
    kind: ClassVar[work_types.Kind]
    # What the log calls one piece of this work, the counter of the attempts that it uses, and the times of its calls.
    noun: ClassVar[str]
    failures: ClassVar[Counter]
    durations: ClassVar[Histogram]
    advice_on_time_out: ClassVar[str] = ""
    # A claim that has waited this long since its last renewal may have been lost, and is checked before its call.
    trusted_seconds: ClassVar[float] = LEASE_SECONDS
    call_databases: list[CallDatabase]

    def __init__(self, database: Database, versions: Mapping[str, str], around: Around | None) -> None:
        self.types = KnownTypes(database, self.kind, versions)
        # Set whenever there may be something to claim.
        self.changed = asyncio.Event()
        self.in_hand: dict[Claim[T], WorkType[T]] = {}
        self._database = database
        self._surroundings = Surroundings(database, self.types, around)
        self._tasks: set[asyncio.Task[None]] = set()
        self._recording = asyncio.Lock()
        self._next_upkeep = self._next_reading = self._next_look = self._last_seen_running = 0.0
        self._suspect: Claim[T] | None = None
        self._suspect_has_ended = False

    @abstractmethod
    async def claim_due(self) -> bool:
        """Claims and starts what is due, as far as there is room. Returns whether there was any."""

    @abstractmethod
    async def keep_up(self) -> None:
        """Claims and starts what dead processes have left, and does whatever else is needed now and then."""

    @abstractmethod
    async def _claim_suspect(self) -> None:
        """Claims and starts one suspect, unless there is one in hand."""

    @abstractmethod
    def _origin_of(self, claim: Claim[T]) -> Origin:
        """As its handler or job sees it."""

    @abstractmethod
    def _span_of(self, claim: Claim[T]) -> Span: ...

    @abstractmethod
    def _log_fields(self, claim: Claim[T]) -> dict[str, object]: ...

    @abstractmethod
    def _report_done(self, done: Sequence[Claim[T]]) -> None: ...

    def _record_of(self, done: Sequence[Claim[T]]) -> Record:
        return Record(self.table, [claim.id for claim in done], done[0].token)

    # The loop.

    async def run(self, stop: asyncio.Event) -> None:
        """Calls that are under way outlast an error here. On `stop` they get a moment, and are then handed back."""
        try:
            with renewing(self._database.connection_string, self.table, self._claims_to_renew):
                while not stop.is_set():
                    self.changed.clear()
                    self._last_seen_running, self._next_look = time.monotonic(), inf
                    await self._do_what_is_periodic()
                    if self._suspect_has_ended:
                        self._suspect_has_ended = False
                        await self._claim_suspect()
                    await self.claim_due()
                    await wait_for(self.changed, min(self._next_look - time.monotonic(), POLL_SECONDS))
        finally:
            if stop.is_set():
                await self._drain()

    async def _do_what_is_periodic(self) -> None:
        now = time.monotonic()
        if needs_upkeep := now >= self._next_upkeep:
            await self.types.report()
        if needs_upkeep or now >= self._next_reading:
            self._next_reading = now + READ_TYPES_SECONDS
            await self.types.read()
        if needs_upkeep:
            self._next_upkeep = now + UPKEEP_SECONDS
            await self.keep_up()

    def look_again_within(self, seconds: float) -> None:
        self._next_look = min(self._next_look, time.monotonic() + seconds)

    def _claims_to_renew(self) -> list[Claim[T]]:
        """Code may block the event loop for as long as its time limit. After that, the process counts as dead."""
        in_hand = self.in_hand.copy()
        longest = max((work.seconds for work in in_hand.values()), default=0)
        return list(in_hand) if time.monotonic() - self._last_seen_running < longest + POLL_SECONDS else []

    def start(self, work: WorkType[T], claimed: Sequence[Claim[T]], after: float = 0) -> None:
        """Sees the claims through in the background, as one call if that succeeds, `after` so many seconds."""

        async def see_through() -> None:
            try:
                if after > 0:
                    # It may be a long wait, in which other work of its type needs the place.
                    work.calls -= 1
                    await asyncio.sleep(after)
                    work.calls += 1
                await self._work_off(work, claimed)
            finally:
                work.calls -= 1
                self._tasks.discard(task)
                self._let_go(claimed)

        work.calls += 1
        self.in_hand.update(dict.fromkeys(claimed, work))
        if claimed[0].is_suspect:
            self._suspect = claimed[0]
        self._tasks.add(task := asyncio.create_task(see_through()))

    @property
    def has_suspect(self) -> bool:
        """A job that has since got further, as its checkpoint shows, is one no longer."""
        return self._suspect is not None and self._suspect.is_suspect

    def _let_go(self, claimed: Sequence[Claim[T]]) -> None:
        for claim in claimed:
            del self.in_hand[claim]
        if self._suspect is claimed[0]:
            # The next suspect need not wait for the upkeep.
            self._suspect, self._suspect_has_ended = None, True
        self.changed.set()

    async def finish_calls(self, seconds: float | None = None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    async def _drain(self) -> None:
        await self.finish_calls(DRAIN_SECONDS)
        late = {claim: Outcome("retrying", claim.attempts, "its process was shut down") for claim in self.in_hand}
        for task in self._tasks:
            task.cancel()
        # If this fails, the work waits for its leases to run out.
        with suppress(Exception):
            if late:
                await claims.give_back(self._database, self.table, late)

    # One piece of work, from its claim to its record.

    async def _work_off(
        self, work: WorkType[T], claimed: Sequence[Claim[T]], *, is_slow: bool = False, is_part: bool = False
    ) -> None:
        if claimed[0].deaths_alone >= work.deaths:
            failure: Failure | None = Failure("died", CannotHandle("the process died each time that this ran"))
        else:
            failure = await self._call(work, claimed, is_slow, is_part)
        if failure is None:
            self._report_done(claimed)
        elif len(claimed) > 1 and not await self._is_true_of_all(failure):
            # Nobody is blamed for a list. It is split until the claim at fault is alone.
            parts = _split(claimed, failure)
            if behind := set(claimed).difference(*parts):
                await self._give_back({claim: Outcome("waiting", claim.attempts, None, None) for claim in behind})
            await asyncio.gather(*(self._work_off(work, part, is_part=True) for part in parts))
        elif failure.kind == "gave way":
            await self._work_off(work, claimed, is_slow=True)
        elif isinstance(failure.error, BreaksContract) and await self._has_another_version(claimed[0]):
            await self._record(work, claimed, Failure("postponed", failure.error, retry_after=LEAVE_SECONDS))
        else:
            await self._record(work, claimed, failure)

    async def _is_true_of_all(self, failure: Failure) -> bool:
        """Whether no part of a list would fare better. If one has lost its lease, the others are claimed anew."""
        if failure.kind == "outage":
            return not await self._database_answers()
        return failure.kind in ("paused", "lost") or failure.holds_type

    async def _has_another_version(self, claim: Claim[T]) -> bool:
        await self._wait_out_outage(self.types.read)
        return claim.content.type in self.types.in_two_versions

    async def _call(
        self, work: WorkType[T], claimed: Sequence[Claim[T]], is_slow: bool, is_part: bool
    ) -> Failure | None:
        async with work.places.take(is_slow=is_slow) as must_give_way:
            types = {claim.content.type for claim in claimed}
            if types & self.types.stopped:
                return Failure("paused", Paused("its type was paused"))
            if time.monotonic() - claimed[0].renewed_at >= self.trusted_seconds and not await self._renew(claimed):
                return Failure("lost", LeaseLost("its lease was not confirmed after it had waited for a place"))
            started, seconds, short_lock_wait = time.monotonic(), work.seconds, work.places.short_lock_wait()
            if len(claimed) > 1:
                # Splitting a list costs many calls, so it never gives way, and has its full wait for a lock once.
                seconds, must_give_way = work.seconds_for_list, never
                short_lock_wait = short_lock_wait if is_part else None
            for claim in claimed if tracing.is_on() else ():
                claim.span = self._span_of(claim)
            call = Call(claimed[0], self._record_of(claimed), work.database, short_lock_wait, self._surroundings)
            failure = await call.make(partial(self._run_code, work, claimed, call), seconds, must_give_way)
            took = time.monotonic() - started
            # Before the place is free, so that the next call does not start.
            if failure:
                await self._stop_type_if_asked(claimed, failure)
        for name in types:
            # Only a registered type becomes a label, as anyone who can publish can make up others.
            self.durations.labels(
                name if name in self.types.own else "other", failure.kind if failure else "done"
            ).observe(took)
        if failure is None or failure.kind == "timed out":
            work.note_pace(len(claimed), took, has_timed_out=failure is not None)
        elif failure.kind == "contention" and failure.seconds >= work.database.limits.lock_wait:
            work.places.note_full_lock_wait()
        if failure and failure.kind == "timed out":
            where = last_line_in(failure.error.__traceback__, work.function.__module__) or "its end"
            failure.error.args = (
                f"{failure.error}, and was at {where}{'' if work.takes_list else self.advice_on_time_out}",
            )
        tracing.end([claim.span for claim in claimed], failure.error if failure else None)
        return failure

    async def _run_code(self, work: WorkType[T], claimed: Sequence[Claim[T]], call: Call) -> None:
        origins = [self._origin_of(claim) for claim in claimed]
        # The code's own log lines have the origin too.
        logs.bound.set(begin_call(call.session, origins).fields())
        argument = work.prepare(call.session, claimed, origins)
        with nullcontext() if work.takes_list else tracing.within(claimed[0].span):
            await call.inside_around(partial(work.function, call.session, argument))

    async def _stop_type_if_asked(self, claimed: Sequence[Claim[T]], failure: Failure) -> None:
        if failure.holds_type:
            for claim in {claim.content.type: claim for claim in claimed}.values():
                await self._wait_out_outage(partial(self._hold, claim, failure.retry_after))
        elif isinstance(failure.error, PauseType) and len(claimed) == 1:
            name, why = claimed[0].content.type, describe(failure.error)
            await self._wait_out_outage(partial(work_types.pause, self._database, self.kind, name, by=why))
        else:
            return
        await self._wait_out_outage(self.types.read)

    async def _hold(self, claim: Claim[T], seconds: float) -> None:
        await work_types.hold(self._database, self.kind, claim.content.type, seconds)

    async def _renew(self, claimed: Sequence[Claim[T]]) -> bool:
        """Whether the database answers, and the lease is still ours."""
        with suppress(Exception):
            return await claims.renew(self._database, self.table, claimed)
        return False

    async def _database_answers(self) -> bool:
        with suppress(Exception):
            return bool(await self._database.query("SELECT 1"))
        return False

    @staticmethod
    def _outcome(work: WorkType[T], claim: Claim[T], failure: Failure) -> Outcome:
        """Only the code's own faults use attempts. In every case, nothing that the call wrote has stayed."""
        error, attempts = describe_in_full(failure.error), claim.attempts
        match failure.kind:
            case "raised" | "timed out" if attempts + 1 < work.attempts:
                return Outcome("retrying", attempts + 1, error, work.back_off(attempts + 1))
            case "raised" | "timed out" | "refused":
                # "refused" is CannotHandle, a payload that breaks its contract, or a COMMIT round the session.
                return Outcome("failed", attempts + 1, error)
            case "died":
                # It has killed the process, while it was the only suspect, as often as it has attempts.
                return Outcome("failed", attempts + claim.deaths_alone, error)
            case "contention" | "outage":
                # A locked row, a deadlock or a serialization failure, after which it pauses for as long as the call
                # took; or a lost connection. The jitter parts calls that would otherwise meet again.
                first_pause = failure.seconds if failure.kind == "contention" else AFTER_OUTAGE_SECONDS
                pause = min(first_pause * 2 ** min(claim.setbacks, 20), MAX_SETBACK_PAUSE_SECONDS)
                return Outcome("retrying", attempts, error, pause * random.uniform(1, 1.2), claim.setbacks + 1)
            case "postponed":
                return Outcome("retrying", attempts, error, failure.retry_after)
            case "paused" | "lost" | "gave way":
                return Outcome("retrying" if attempts else "waiting", attempts, None)

    async def _record(self, work: WorkType[T], claimed: Sequence[Claim[T]], failure: Failure) -> None:
        outcomes = {claim: self._outcome(work, claim, failure) for claim in claimed}
        is_held = await self._give_back(outcomes)
        for claim, outcome in outcomes.items():
            fields, used = self._log_fields(claim), outcome.attempts - claim.attempts
            what = f"{self.noun} {outcome.state}"
            if not is_held:
                log.info(f"{self.noun} was finished, repaired or taken over while this call ran", **fields)
            elif used:
                self.failures.inc(used)
                log.error(what, failure.error, attempts=outcome.attempts, **fields)
            elif outcome.error:
                log.warning(what, attempts=outcome.attempts, error=describe(failure.error), **fields)
            else:
                log.info(f"{self.noun} handed back", cause=describe(failure.error), **fields)

    async def _give_back(self, outcomes: dict[Claim[T], Outcome]) -> bool:
        return await self._wait_out_outage(partial(claims.give_back, self._database, self.table, outcomes))

    async def _wait_out_outage(self, step: Callable[[], Awaitable[R]]) -> R:
        """A verdict that was not recorded would look like a death. Only one at a time tries."""
        while True:
            async with self._recording:
                try:
                    return await step()
                except Exception as error:
                    log.debug("a verdict waits for the database", error=describe(error))
                    await asyncio.sleep(POLL_SECONDS)


def _split(claimed: Sequence[Claim[T]], failure: Failure) -> list[Sequence[Claim[T]]]:
    """Parts that can run side by side. What must wait behind one of them in its lane is left out."""
    by_lane: dict[Hashable, list[Claim[T]]] = {}
    for claim in claimed:
        by_lane.setdefault(claim.lane, []).append(claim)
    lanes = list(by_lane.values())
    if failure.kind == "timed out":
        # Halving would wait for the slow one again at every step.
        return [lane[:1] for lane in lanes]
    if len(lanes) == 1:
        return [claimed[: len(claimed) // 2]]
    return [[claim for lane in half for claim in lane] for half in (lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :])]
