"""The inbox as the scheduler sees it: a message is due when all before it in its lane are finished."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opentelemetry.trace import Span
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, as_array, as_json
from ..events.envelope import MAX_BATCH_BYTES, Envelope, log_fields
from ..ids import new_id
from ..origin import Origin
from ..runner.claims import Claim, suspicion
from ..runner.queue import Queue
from ..runner.verdicts import CannotHandle
from ..runner.work import WorkType, read_payload
from ..settings import RuntimeSettings
from ..telemetry import metrics, tracing
from ..telemetry.logs import log
from ..topology import EXCHANGE, Service
from . import claims, store
from .handlers import Inbox, Received
from .joining import Subscription
from .messages import Lane, Message

# A handler's claims may hold this much, and one message more.
MAX_BYTES_IN_FLIGHT = 2 * MAX_BATCH_BYTES


class Claimed(NamedTuple):
    lane: Lane
    envelope: Envelope
    size: int


class InboxQueue(Queue[Claimed]):
    """A call that has ended names its lanes, whose next messages are then woken.

    A sweep of the table finds the lanes that a process did not live to name.
    """

    table, kind, noun, success = claims.MESSAGES, "inbox", "event", "event processed"
    successes, failures, durations = metrics.PROCESSED, metrics.HANDLER_FAILURES, metrics.HANDLER_DURATION
    # So a bad release heals within a minute of its rollback.
    back_off = 2, 60

    def __init__(self, service: Service, inbox: Inbox, settings: RuntimeSettings, database: Database) -> None:
        seconds, attempts = settings.handler_seconds, settings.handler_attempts
        work = [
            WorkType(contracts, handler, own_seconds or seconds, own_attempts or attempts, concurrency, size)
            for contracts, handler, own_seconds, own_attempts, concurrency, size in inbox.registrations
        ]
        super().__init__(database, work)
        self._by_unversioned_type = {_unversioned(name): each for name, each in self.work.items()}
        self.subscription = Subscription(service)
        self._service, self._inbox = service, inbox
        self._moved: set[Lane] = set()
        self._swept_to: Lane | None = None
        # Types of which a message has lately been seen to be due. Some may have no handler here.
        self._seen: set[str] = set()

    async def store(self, deliveries: Sequence[Message]) -> list[Message]:
        """Returns the deliveries that it could not store, because another transaction holds their lane."""
        for message in deliveries:
            self.subscription.place(message)
        stored = await store.store(self.database, deliveries)
        metrics.DUPLICATES.inc(len(stored.duplicates))
        log.info("event duplicate", for_each=(_fields(message.envelope) for message in stored.duplicates))
        for message in stored.new:
            if message.is_due:
                self._seen.add(message.envelope.type)
            elif message.state in ("waiting", "ignored"):
                log.info(f"event {message.state}", **_fields(message.envelope))
            else:
                log.warning(f"event {message.state}", error=message.last_error, **_fields(message.envelope))
        self._moved.update(message.lane for message in stored.new if message.state == "ignored")
        # A message that is stored behind another is woken when that one ends.
        if any(message.is_due or message.state == "ignored" for message in stored.new):
            self.look_within()
        return stored.held

    async def claim(self, room: Mapping[WorkType, int], *, suspects: bool) -> list[Claim[Claimed]]:
        if not suspects and self._seen - self.types.live:
            # A newer release may have started a moment ago. What it handles must not be ignored here.
            await self.types.read()
        unhandled = set() if suspects else self._seen - self.types.live
        if not (wanted := self._wanted(room, unhandled)):
            return []
        token, own_tokens = str(new_id()), as_array({claim.token for claim in self.in_flight})
        claimed, ignored, statement = [], {}, claims.CLAIM.format(suspicion=suspicion(suspects))
        for row_id, name, source, event_type, *counts, body in await self.database.query(
            statement, wanted=as_json(wanted), unhandled=list(unhandled), token=token, own_tokens=own_tokens
        ):
            lane, about = Lane(name, source), _read(body, row_id, source, event_type)
            if body is not None and (work := self._work_for(event_type)):
                facts = event_type, about.id, about.subject, about.traceparent, about.origin
                claimed.append(Claim(row_id, token, work, Claimed(lane, about, len(body)), *facts, *counts))
                continue
            # It has no handler or, with no body, was put back. Either way its lane has another message next.
            if body is not None:
                ignored[row_id] = about
            self._moved.add(lane)
            self.look_within()
        if ignored:
            await self.database.query(claims.IGNORE, ids=as_array(ignored), token=token)
            log.info("event ignored", for_each=map(_fields, ignored.values()))
        return claimed

    def _work_for(self, event_type: str) -> WorkType | None:
        """Another version of a type goes to that type's handler, which refuses it. None is for a type to ignore."""
        return self.work.get(event_type) or self._by_unversioned_type.get(_unversioned(event_type))

    def _wanted(self, room: Mapping[WorkType, int], unhandled: set[str]) -> list[dict[str, object]]:
        types, held = defaultdict[WorkType | None, list[str]](list), Counter[WorkType | None]()
        for name in self.types.own - self.types.stopped | unhandled:
            types[self._work_for(name)].append(name)
        for claim in self.in_flight:
            held[claim.work] += claim.content.size
        return [
            {"types": types[work], "room": count, "bytes": MAX_BYTES_IN_FLIGHT - held[work]}
            for work, count in (*room.items(), (None, store.BATCH_SIZE))
            if types[work]
        ]

    def release(self, claimed: Sequence[Claim[Claimed]]) -> None:
        super().release(claimed)
        self._moved.update(claim.content.lane for claim in claimed)

    async def follow_up(self) -> None:
        moved, self._moved = self._moved, set()
        self._seen |= await claims.wake(self.database, moved)

    async def keep_up(self) -> None:
        waiting, self._swept_to = await claims.sweep_step(self.database, self._swept_to)
        self._moved.update(waiting)
        await self.database.query(claims.UNPARK, types=list(self.types.own - self.types.stopped))
        self._seen = {row.type for row in await self.database.query(claims.DUE_TYPES)}

    def prepare(self, session: AsyncSession, claimed: Sequence[Claim[Claimed]], origins: Sequence[Origin]) -> object:
        work, batch = claimed[0].work, []
        for claim, origin in zip(claimed, origins, strict=True):
            if claim.type not in work.contracts:
                raise CannotHandle(f"no handler for this version: {claim.type}; upgrade, then retry")
            event = read_payload(work.contracts[claim.type], claim.type, claim.content.envelope.data)
            batch.append(Received(event, claim.content.envelope, claim.span, origin))
        if work.size:
            return batch
        session.info[Envelope] = batch[0].envelope
        return batch[0].event

    def span_of(self, claim: Claim[Claimed]) -> Span:
        return tracing.start("process", EXCHANGE, claim.own_id, claim.type, claim.traceparent, self._service.queue)

    def report_done(self, done: Sequence[Claim[Claimed]]) -> None:
        super().report_done(done)
        for listener in self._inbox.listeners:
            listener([claim.content.lane.name for claim in done])


def _unversioned(event_type: str) -> str:
    return re.sub(r"\.v\d+$", "", event_type)


def _read(body: str | None, row_id: str, source: str, event_type: str) -> Envelope:
    """A row that was spoilt by hand has no data, so it breaks its contract and holds up no other."""
    try:
        return Envelope.parse(body or "")
    except ValueError:
        return Envelope.model_construct(id=row_id, source=source, type=event_type)


def _fields(about: Envelope) -> dict[str, object]:
    return log_fields(about.id, about.type, about.subject, about.traceparent, about.origin.fields())
