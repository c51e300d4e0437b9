"""The executor of inbox messages: a message can be claimed when all before it in its lane have been applied."""

import asyncio
import time
from collections.abc import Collection, Sequence
from copy import copy
from functools import partial
from itertools import takewhile
from math import inf
from typing import NamedTuple

from opentelemetry.trace import Span
from sqlalchemy.exc import DBAPIError
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database
from ..database.engine import LimitedSession
from ..database.errors import is_contention
from ..database.limits import TimeLimits
from ..events.envelope import MAX_BATCH_BYTES, log_fields
from ..ids import new_id
from ..origin import Origin
from ..runner.call import Around, CallDatabase
from ..runner.claims import LEASE_SECONDS, SUSPECT, Claim, Record
from ..runner.executor import Executor
from ..runner.places import SharedPlaces
from ..runner.waiting import wait_for
from ..runner.work import WorkType
from ..runner.work_types import version_of
from ..settings import RuntimeSettings
from ..telemetry import metrics, tracing
from ..telemetry.logs import log
from ..topology import EXCHANGE, Service
from . import claims, store
from .handlers import Inbox, Registration
from .joining import Subscription
from .messages import Lane, Message, Position
from .ordering import LockedLane

# The longest list that a batch handler gets, and the most messages that one transaction stores.
BATCH_SIZE = 1000
# One batch is stored while the one before is handled. Whatever is beyond that stays at the broker.
MAX_IN_HAND, MAX_BYTES_IN_HAND = 2 * BATCH_SIZE, 2 * MAX_BATCH_BYTES
# While the handlers are busy, new work gathers for up to this long: a batch costs far less than its members would.
GATHER_SECONDS = 0.25
# The pause between a message's attempts doubles from a second up to this, so a rollback heals within a minute.
MAX_BACKOFF_SECONDS = 60
# Each death takes a whole replica down, so a message is given fewer of those than attempts.
MAX_DEATHS = 5
# A message of a paused type is looked at again after this long, unless the type is resumed before.
PARK_SECONDS = 600
# After a resume, replicas that have not heard of it yet can park more for about this long.
UNPARK_SECONDS = 5


class ClaimedMessage(NamedTuple):
    message: Message
    # Where its lane will stand once it is applied.
    position: Position

    @property
    def type(self) -> str:
        return self.message.envelope.type

    @property
    def origin(self) -> Origin:
        return self.message.envelope.origin


MessageClaim = Claim[ClaimedMessage]


class InboxDispatcher(Executor[ClaimedMessage]):
    """Stores each delivery once, and claims it as soon as its lane allows.

    A call that has finished names its lanes, whose next messages are then woken. A sweep of the table finds the lanes
    that a process did not live to name.
    """

    table, kind, noun = claims.MESSAGES, "inbox", "event"
    failures, durations = metrics.HANDLER_FAILURES, metrics.HANDLER_DURATION

    def __init__(
        self,
        service: Service,
        inbox: Inbox,
        settings: RuntimeSettings,
        database: Database,
        places: int,
        around: Around | None = None,
    ) -> None:
        contracts = {name: contract for each in inbox.registrations for name, contract in each.contracts.items()}
        super().__init__(database, {name: version_of(contract) for name, contract in contracts.items()}, around)
        limits = TimeLimits(statement=settings.handler_seconds)
        self.call_databases = [calls := CallDatabase(settings.database_url.get_secret_value(), places, limits)]
        shared_places = SharedPlaces(places)
        self._work = {
            registration: WorkType(
                function=registration.handler,
                prepare=partial(_prepare, registration),
                takes_list=registration.takes_batch,
                seconds=settings.handler_seconds,
                # A list never gives way to other handlers. In return it has only half of the time.
                seconds_for_list=settings.handler_seconds / 2,
                attempts=settings.handler_attempts,
                deaths=min(settings.handler_attempts, MAX_DEATHS),
                back_off=lambda attempts: min(2 ** (attempts - 1), MAX_BACKOFF_SECONDS),
                places=shared_places,
                database=calls,
                portion=BATCH_SIZE,
            )
            for registration in inbox.registrations
        }
        self._service, self._inbox, self._places = service, inbox, places
        self._subscription = Subscription(service)
        self._claiming = asyncio.Lock()
        self._is_stopping = False
        self._ready = asyncio.Event()
        self._bytes_in_hand = 0
        self._moved: set[Lane] = set()
        self._swept_to: Lane | None = None
        # The types that may have parked messages, and when each was last known to be stopped. An earlier process may
        # have left some of any type.
        self._parked = dict.fromkeys(self.types.own, -inf)

    async def begin_subscription(self) -> None:
        await self._subscription.begin(self._database)

    async def store(self, deliveries: Sequence[Message]) -> list[Message]:
        """Returns the deliveries that it could not store, because another transaction holds their lane."""
        for message in deliveries:
            self._subscription.place(message)
        try:
            return await self._store_and_claim(deliveries, {})
        except DBAPIError as error:
            if not is_contention(error):
                raise
        # A lane that another transaction is adding cannot be skipped, so it is found by halving.
        half = len(deliveries) // 2
        return await self.store(deliveries[:half]) + await self.store(deliveries[half:]) if half else list(deliveries)

    async def gather(self) -> None:
        """Waits while new work could not start at once, or would only queue for the rows that a list has locked."""
        if self._is_busy():
            self._ready.clear()
            await wait_for(self._ready, GATHER_SECONDS)

    def _is_busy(self) -> bool:
        has_list = len(self.in_hand) > len(self._tasks)
        return has_list or len(self._tasks) >= self._places

    def room(self) -> tuple[int, int]:
        """How many more messages may be taken in one batch now, and how many bytes."""
        count, size = MAX_IN_HAND - len(self.in_hand), MAX_BYTES_IN_HAND - self._bytes_in_hand
        return min(count, BATCH_SIZE), min(size, MAX_BATCH_BYTES)

    async def claim_due(self) -> bool:
        await self.gather()
        await self._wake_moved_lanes()
        await self._unpark_resumed()
        count, size = self.room()
        return count > 0 and size > 0 and await self._claim(count, suspects=False)

    async def keep_up(self) -> None:
        waiting, self._swept_to = await claims.sweep_step(self._database, self._swept_to)
        self._moved.update(waiting)
        await self._claim_suspect()

    async def _claim_suspect(self) -> None:
        await self._wake_moved_lanes()
        if not self.has_suspect:
            await self._claim(1, suspects=True)

    async def _wake_moved_lanes(self) -> None:
        moved, self._moved = self._moved, set()
        await claims.wake(self._database, moved)

    async def _unpark_resumed(self) -> None:
        now = time.monotonic()
        self._parked |= dict.fromkeys(self.types.stopped, now)
        resumed = self._parked.keys() - self.types.stopped
        if resumed and not await claims.unpark_some(self._database, resumed):
            self._parked = {name: at for name, at in self._parked.items() if now < at + UNPARK_SECONDS}

    async def _claim(self, limit: int, *, suspects: bool) -> bool:
        own_tokens = {claim.token for claim in self.in_hand}
        of_others = self.types.live - self.types.own
        if due := await claims.find_due(self._database, limit, own_tokens, of_others, suspects=suspects):
            await self._store_and_claim([], due)
            self.changed.set()
        return bool(due)

    async def _store_and_claim(self, deliveries: Sequence[Message], due: dict[str, Lane]) -> list[Message]:
        """One transaction: lock the lanes, drop duplicates, and store the rest, with a lease on what can run now."""
        async with self._claiming:
            async with self._database.session(LimitedSession) as session, session.begin():
                snapshot = await store.lock(session, deliveries, due, skip_locked=True)
                new, duplicates = snapshot.admit(deliveries)
                types = {message.envelope.type for lane in snapshot.lanes.values() for message in lane.unfinished}
                if types - self.types.own:
                    # A newer release may have started a moment ago. What it handles must not be ignored here.
                    await self.types.read(session)
                token = str(new_id())
                leased = [found for lane in snapshot.lanes.values() if (found := self._lease(lane, due, token))]
                changed = await store.save(session, snapshot, new)
            for work, claimed in self._calls(leased):
                self._bytes_in_hand += _size_of(claimed)
                self.start(work, claimed)
        if moved := snapshot.moved_lanes():
            self._moved.update(moved)
            self.changed.set()
        _report_stored([message for message in new + changed if message.lease_token != token], duplicates)
        return [message for message in deliveries if message.lane not in snapshot.lanes]

    def _lease(self, lane: LockedLane, due: Collection[str], token: str) -> list[MessageClaim]:
        """Leases the lane's next message. For a batch handler, those behind it that the handler takes go with it."""
        live = self.types.live
        if not (
            runnable := lane.runnable(due, lambda each: each.envelope.type in live or bool(self._handler_of(each)))
        ):
            return []
        first, handler = runnable[0], self._handler_of(runnable[0])
        if first.envelope.type in self.types.stopped:
            self._parked[first.envelope.type] = time.monotonic()
            first.become("waiting", first.last_error, PARK_SECONDS)
            return []
        is_suspect = first.open_runs >= SUSPECT
        # It is left due for a later claim if only another release handles it, at a shutdown, if its body did not fit
        # in this batch, or if it is a suspect and this is not `_claim_suspect`, which takes them one at a time.
        if not handler or self._is_stopping or first.body is None or (is_suspect and first.id not in due):
            if first.due_in is None:
                first.due_in, first.lease_token = 0, None
            return []

        def goes_with_it(message: Message) -> bool:
            about = message.envelope
            is_alike = self._handler_of(message) is handler and about.origin.baggage == first.envelope.origin.baggage
            return (
                is_alike and about.type not in self.types.stopped and bool(message.body) and message.open_runs < SUSPECT
            )

        most = int(self._work[handler].portion) if handler.takes_batch and not is_suspect else 1
        followers = takewhile(goes_with_it, runnable[1:most])
        claimed, position = [], lane.position
        for message in (first, *followers):
            # A follower needs no time of its own, as nobody can claim it before the first is finished.
            message.lease_token, message.due_in = token, LEASE_SECONDS if message is first else None
            message.open_runs += 1
            position = copy(position)
            position.move_to(message)
            content = ClaimedMessage(message, position)
            claimed.append(
                Claim(message.id, token, message.lane, content, message.attempts, message.open_runs, message.setbacks)
            )
        return claimed

    def _calls(self, leased: list[list[MessageClaim]]) -> list[tuple[WorkType[ClaimedMessage], list[MessageClaim]]]:
        """One call for each lane, except that the lanes of a batch handler are joined into lists."""
        calls, filling = [], dict[tuple[Registration, object], list[MessageClaim]]()
        for claimed in leased:
            handler = self._handler_of(claimed[0].content.message)
            assert handler
            work, alike = self._work[handler], (handler, handler.takes_batch and claimed[0].baggage)
            if alike in filling and len(filling[alike]) + len(claimed) <= min(work.portion, BATCH_SIZE):
                filling[alike] += claimed
                continue
            calls.append((work, claimed))
            if handler.takes_batch:
                filling[alike] = claimed
        return calls

    def _handler_of(self, message: Message) -> Registration | None:
        """None also for another version of a type of ours, if another release has a handler for that very one."""
        name = message.envelope.type
        return None if name in self.types.live and name not in self.types.own else self._inbox.registration_for(name)

    def _record_of(self, done: Sequence[MessageClaim]) -> Record:
        positions = {claim.content.message.lane: claim.content.position for claim in done}
        moves = sorted((*lane, position.applied, position.fingerprints) for lane, position in positions.items())
        return super()._record_of(done)._replace(details=moves)

    def _let_go(self, claimed: Sequence[MessageClaim]) -> None:
        super()._let_go(claimed)
        self._moved.update(claim.content.message.lane for claim in claimed)
        self._bytes_in_hand -= _size_of(claimed)
        if self._suspect_has_ended or not self._is_busy():
            self._ready.set()

    async def _drain(self) -> None:
        async with self._claiming:
            self._is_stopping = True
        await super()._drain()
        await self._wake_moved_lanes()

    def _origin_of(self, claim: MessageClaim) -> Origin:
        about = claim.content.message.envelope
        return about.origin.while_running(about.id, about.subject)

    def _span_of(self, claim: MessageClaim) -> Span:
        about = claim.content.message.envelope
        return tracing.start("process", EXCHANGE, about.id, about.type, about.traceparent, self._service.queue)

    def _log_fields(self, claim: MessageClaim) -> dict[str, object]:
        return _fields(claim.content.message)

    def _report_done(self, done: Sequence[MessageClaim]) -> None:
        metrics.PROCESSED.inc(len(done))
        log.info("event processed", for_each=[self._log_fields(claim) for claim in done])
        self._inbox.announce_applied([claim.content.message.lane.name for claim in done])


def _prepare(
    registration: Registration, session: AsyncSession, claimed: Sequence[MessageClaim], origins: Sequence[Origin]
) -> object:
    pairs = zip(claimed, origins, strict=True)
    return registration.prepare(
        session, [(claim.content.message.envelope, claim.span, origin) for claim, origin in pairs]
    )


def _size_of(claimed: Sequence[MessageClaim]) -> int:
    return sum(len(claim.content.message.body or "") for claim in claimed)


def _fields(message: Message) -> dict[str, object]:
    about = message.envelope
    return log_fields(about.id, about.type, about.subject, about.traceparent, about.origin.fields())


def _report_stored(unclaimed: list[Message], duplicates: list[Message]) -> None:
    metrics.DUPLICATES.inc(len(duplicates))
    log.info("event duplicate", for_each=list(map(_fields, duplicates)))
    for message in unclaimed:
        if message.last_error and message.state != "ignored":
            log.warning(f"event {message.state}", error=message.last_error, **_fields(message))
        else:
            log.info(f"event {message.state}", **_fields(message))
