"""Claim, publish, mark: the loop that moves committed events to the broker."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

from ..broker import queues
from ..broker.connection import BrokerConnection, BrokerError, connect
from ..broker.publishing import NO_QUEUE, Outgoing, publish
from ..database import Database
from ..events.envelope import MAX_BATCH_BYTES, MAX_EVENT_BYTES, log_fields
from ..ids import new_id
from ..runner.waiting import wait_for
from ..settings import RelaySettings
from ..telemetry import metrics, tracing
from ..telemetry.logs import log
from ..topology import EXCHANGE, Service
from . import claims, predecessors, wire
from .backlog import Backlog
from .claims import Claimed

BATCH_SIZE = 500
# With a backlog, one batch is claimed while another is at the broker and a third is marked.
MAX_BATCHES_IN_FLIGHT = 3
# At a shutdown, the wait for confirms. It leaves as long again to hand back the leases of what was not confirmed.
DRAIN_SECONDS = 2


class Relay:
    """Sends every committed event to its subscribers' queues at least once, in order within its lane.

    A row is claimed under a lease and marked only after the broker's confirm, so any number of relays may run, and
    a crash at any point causes at worst a duplicate. An event that the broker refuses backs off and is tried for
    ever. One that no broker could take becomes `failed`. Either holds up its own lane alone.
    """

    def __init__(self, service: Service, settings: RelaySettings, database: Database) -> None:
        self.backlog = Backlog(database)
        self._service = service
        self._settings = settings
        self._database = database
        self._max_event_bytes = MAX_EVENT_BYTES
        self._in_flight: set[str] = set()
        self._declared: set[Service] = set()

    async def run(self, stop: asyncio.Event) -> None:
        """Works for the life of one broker connection. While there is none, nothing is claimed."""
        try:
            async with connect(self._settings.broker_urls, f"{self._service.name} relay") as broker:
                await queues.declare_exchange(broker)
                self._declared.clear()
                await self._ensure_routes(broker, [event.type for event in self._service.publishes])
                await self._dispatch(broker, stop)
        except BrokerError as error:
            metrics.PUBLISH_FAILURES.inc()
            # A broker set to a smaller size limit names its limit but not the culprit.
            if limit := re.search(r"larger than configured max size (\d+)", str(error)):
                self._max_event_bytes = min(self._max_event_bytes, int(limit[1]))
            raise

    async def _dispatch(self, broker: BrokerConnection, stop: asyncio.Event) -> None:
        backlog = self.backlog
        batches: set[asyncio.Task[None]] = set()
        stopping = asyncio.ensure_future(stop.wait())
        for ending in (stopping, broker.lost):
            ending.add_done_callback(lambda _: backlog.changed.set())
        backlog.sweep_within(0)
        try:
            while not stop.is_set():
                backlog.changed.clear()
                for finished in [batch for batch in batches if batch.done()]:
                    batches.remove(finished)
                    finished.result()
                broker.check()
                # Only full batches overlap. Under a light load, events gather while one batch is out.
                while len(batches) < (MAX_BATCHES_IN_FLIGHT if len(backlog) >= BATCH_SIZE else 1) and (
                    lanes := backlog.take(BATCH_SIZE, self._in_flight)
                ):
                    self._in_flight.update(lanes)
                    batch = asyncio.create_task(self._relay_batch(broker, lanes))
                    batch.add_done_callback(lambda _: backlog.changed.set())
                    batches.add(batch)
                if pause := backlog.seconds_until_sweep():
                    await wait_for(backlog.changed, pause)
                else:
                    await backlog.sweep_step()
        finally:
            stopping.cancel()
            await self._drain(broker, batches)

    async def _drain(self, broker: BrokerConnection, batches: set[asyncio.Task[None]]) -> None:
        """Gives the confirms a moment. Aborting the connection then makes each batch hand its leases back."""
        if batches and (await asyncio.wait(batches, timeout=DRAIN_SECONDS))[1]:
            broker.abort("the relay stopped before the broker confirmed")
        await asyncio.gather(*batches, return_exceptions=True)

    async def _relay_batch(self, broker: BrokerConnection, lanes: list[str]) -> None:
        try:
            token = new_id()
            rows = await claims.claim(self._database, lanes, token, self._settings.relay_lease_seconds)
            claimed_at = time.monotonic()
            if sum(row.payload_bytes for row in rows) > MAX_BATCH_BYTES - MAX_EVENT_BYTES:
                # The batch was full, so the lanes left out may well have events.
                claimed = {row.lane for row in rows}
                self.backlog.hint(lane for lane in lanes if lane not in claimed)
            elif len(rows) < len(lanes):
                self.backlog.missed()
            metrics.LEASE_TAKEOVERS.inc(sum(row.taken_over for row in rows))
            rows, messages = await self._encode(rows, token)
            if not rows:
                return
            errors = await self._publish(broker, rows, messages)
            # An event that no listed subscriber waits for is done with, even if no queue has taken it.
            optional = (each.message_id for each in messages if not each.mandatory)
            untaken = {event_id for event_id in optional if errors.get(event_id) == NO_QUEUE}
            errors = {event_id: error for event_id, error in errors.items() if event_id not in untaken}
            if confirmed := [row for row in rows if row.id not in errors]:
                self.backlog.hint(await claims.mark_published(self._database, confirmed))
                _report_published(confirmed, untaken, time.monotonic() - claimed_at)
            if errors:
                metrics.PUBLISH_FAILURES.inc(len(errors))
                await claims.give_back(self._database, token, errors, refused=not broker.lost.done())
                self.backlog.missed()
        finally:
            self._in_flight.difference_update(lanes)

    async def _encode(self, rows: list[Claimed], token: UUID) -> tuple[list[Claimed], list[Outgoing]]:
        """Returns the rows that can be sent, with their messages, and fails the others."""
        sendable, messages, errors = [], [], {}
        after = await predecessors.find(self._database, rows)
        for row in rows:
            try:
                messages.append(wire.encode(row, self._service, self._max_event_bytes, after.get(row.id)))
                sendable.append(row)
            except wire.Unsendable as error:
                errors[row.id] = str(error)
                log.error("event cannot be sent", error, event_id=row.id, subject=row.subject)
        if errors:
            metrics.PUBLISH_FAILURES.inc(len(errors))
            await claims.fail(self._database, token, errors)
        return sendable, messages

    async def _publish(self, broker: BrokerConnection, rows: list[Claimed], messages: list[Outgoing]) -> dict[str, str]:
        spans = {
            row.id: tracing.start("send", EXCHANGE, row.id, row.type, row.traceparent)
            for row in rows
            if row.traceparent
        }
        # If this fails the connection is lost, and `publish` reports that for every message.
        with suppress(BrokerError):
            await self._ensure_routes(broker, [row.type for row in rows])
        errors = await publish(broker, EXCHANGE, messages)
        for event_id, span in spans.items():
            if event_id in errors:
                tracing.fail(span, "unconfirmed")
            span.end()
        return errors

    async def _ensure_routes(self, broker: BrokerConnection, event_types: Sequence[str]) -> None:
        """Binds before every batch, because a confirm only says that some queue took the message."""
        for subscriber in {each for kind in set(event_types) for each in self._service.topology.subscribers(kind)}:
            if subscriber in self._declared:
                await queues.bind_again(broker, subscriber)
            else:
                await queues.declare(broker, subscriber)
                self._declared.add(subscriber)


def _report_published(rows: list[Claimed], untaken: set[str], seconds_since_claim: float) -> None:
    metrics.PUBLISHED.inc(len(rows))
    for row in rows:
        if not row.replays:
            metrics.PUBLISH_DELAY.observe(max(0, row.age_seconds) + seconds_since_claim)
    log.info("event published", for_each=(_fields(row) for row in rows if row.id not in untaken))
    log.warning("nobody took the event", for_each=(_fields(row) for row in rows if row.id in untaken))


def _fields(row: Claimed) -> dict[str, object]:
    return log_fields(row.id, row.type, row.subject, row.traceparent, row.origin.fields())
