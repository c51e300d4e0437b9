"""The inbox's transaction: record, skip duplicates, run handlers, commit. And what to do when it fails."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import structlog

from shared.database import CLIENT_CHECK_SECONDS, Database, is_contention, is_outage
from shared.errors import describe
from shared.inbox import store
from shared.inbox.handlers import CannotHandle, Inbox, Received
from shared.inbox.messages import Lane, Message
from shared.tasks import wait_for
from shared.telemetry import metrics, tracing
from shared.topology import Service

log = structlog.get_logger()

MAX_ATTEMPTS = 5
EVENTS_PER_AGGREGATE = 100
BATCH_LOCK_WAIT_SECONDS = 1.0
# Short, because every aggregate behind this one waits as long. Once they have waited for as long as a whole
# batch may, the rest hardly wait at all.
ALONE_LOCK_WAIT_SECONDS = 0.05
LEAST_LOCK_WAIT_SECONDS = 0.001
PARK_SECONDS = 0.5
PARK_AFTER_OUTAGE_SECONDS = 10
RETRY_POLL_SECONDS = 0.5
RETRY_BATCH_SIZE = 100


@dataclass
class _HandlingFailed(Exception):
    message_id: str
    error: Exception


class Processor:
    def __init__(self, service: Service, inbox: Inbox, database: Database) -> None:
        self.retry_wanted = asyncio.Event()
        self._service = service
        self._inbox = inbox
        self._database = database

    async def process(self, messages: Sequence[Message], *, delivered: bool = True) -> list[Message]:
        """Stores the messages and applies those whose turn has come. Raises if the database is away.

        Returns those that could not be stored, because another process holds their aggregate.
        """
        lock_wait = BATCH_LOCK_WAIT_SECONDS if delivered else ALONE_LOCK_WAIT_SECONDS
        with suppress(Exception):
            await self._transact(messages, EVENTS_PER_AGGREGATE, lock_wait, delivered)
            return []

        # Nobody is blamed for a batch. Each aggregate runs alone, one event at a time, to find the culprit.
        # That holds for what looks like an outage too: a real one fails the first of these, and is raised.
        lanes: dict[Lane, list[Message]] = {}
        for message in messages:
            lanes.setdefault(message.lane, []).append(message)
        held: list[Message] = []
        patient_until = time.monotonic() + BATCH_LOCK_WAIT_SECONDS
        for lane in lanes.values():
            lock_wait = ALONE_LOCK_WAIT_SECONDS if time.monotonic() < patient_until else LEAST_LOCK_WAIT_SECONDS
            try:
                try:
                    await self._transact(lane, 1, lock_wait, delivered)
                except _HandlingFailed as failure:
                    await self._transact(lane, 0, lock_wait, delivered, failure)
            except Exception as error:
                if not is_contention(error):
                    raise
                held += lane
        return held

    async def retry_due(self) -> int:
        """Runs stored messages whose back-off has passed or whose turn has come. Returns how many."""
        due = await store.due(self._database, RETRY_BATCH_SIZE)
        return len(due) - len(await self.process(due, delivered=False)) if due else 0

    async def run_retries(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            self.retry_wanted.clear()
            if not await self.retry_due():
                await wait_for(self.retry_wanted, RETRY_POLL_SECONDS)

    async def _transact(
        self,
        messages: Sequence[Message],
        limit: int,
        lock_wait: float,
        delivered: bool,
        failure: _HandlingFailed | None = None,
    ) -> None:
        async with self._database.session(lock_wait) as session:
            await session.begin()
            snapshot = await store.lock(session, messages, window=limit + 1)
            new, duplicates = [], []
            for message in messages if delivered else ():
                # A copy, so that a rollback leaves the caller's message as it was delivered.
                message = replace(message)
                if message.id not in snapshot.known_ids and snapshot.aggregates[message.lane].admit(message):
                    new.append(message)
                else:
                    duplicates.append(message)
                snapshot.known_ids.add(message.id)

            runnable = []
            for aggregate in snapshot.aggregates.values():
                for message in aggregate.unfinished:
                    if failure and message.id == failure.message_id:
                        _record_failure(message, failure.error)
                runnable += aggregate.advance(self._inbox.decode, limit)

            batch = [Received(event, message.envelope) for message, event in runnable]
            for received in batch if tracing.is_on() else ():
                about = received.envelope
                received.span = tracing.start("process", self._service.queue, about.id, about.type, about.traceparent)
            try:
                with tracing.ending([received.span for received in batch]):
                    await self._inbox.handle(session, batch)
                    changed = await store.save(session, snapshot, new)
                    await session.commit()
            except Exception as error:
                if not runnable:
                    raise
                if is_outage(error):
                    # Until the server notices that the connection has gone, it keeps the aggregates locked.
                    await asyncio.sleep(1.5 * CLIENT_CHECK_SECONDS)
                raise _HandlingFailed(runnable[0][0].id, error) from error

        _report(new + changed, duplicates)
        if any(message.is_due for message in new + changed):
            self.retry_wanted.set()


def _record_failure(message: Message, error: Exception) -> None:
    if is_contention(error) or is_outage(error):
        message.become("retrying", describe(error), PARK_AFTER_OUTAGE_SECONDS if is_outage(error) else PARK_SECONDS)
        return
    message.attempts += 1
    metrics.HANDLER_FAILURES.inc()
    if isinstance(error, CannotHandle) or message.attempts >= MAX_ATTEMPTS:
        message.become("failed", describe(error))
    else:
        message.become("retrying", describe(error), 2 ** (message.attempts - 1))


def _report(written: list[Message], duplicates: list[Message]) -> None:
    metrics.PROCESSED.inc(sum(message.state == "processed" for message in written))
    metrics.DUPLICATES.inc(len(duplicates))
    for outcome, message in [(each.state, each) for each in written] + [("duplicate", each) for each in duplicates]:
        about = message.envelope
        fields = {
            "event_id": about.id,
            "type": about.type,
            "subject": about.subject,
            "traceparent": about.traceparent,
        }
        if message.last_error:
            log.warning(f"event {outcome}", attempts=message.attempts, error=message.last_error, **fields)
        else:
            log.info(f"event {outcome}", **fields)
