"""Dead letters as an operator sees them."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Annotated

from aio_pika.abc import AbstractIncomingMessage
from pydantic import Field, TypeAdapter

from ..broker import dead_letters, queues
from ..broker.connection import BrokerConnection, connect
from ..database.engine import REPAIR_LIMITS
from ..inbox import consumer
from ..runtime.process import Runtime
from ..telemetry.errors import describe
from ..web.paging import PAGE_BYTES, PageRequest, cursor_for
from .schemas import DeadLetter, DeadLetters

# A look or a requeue waits this long for the one before it.
DEAD_LETTERS_WAIT_SECONDS = 20
SHOWN_BODY_BYTES = 10_000
# A look goes once round a queue of up to this many, which keeps its order. A longer one moves on by a page.
MAX_ROUND = 500

_OFFSET = TypeAdapter[int](Annotated[int, Field(ge=0, le=10**9)])
_LOCK = f"""
SET LOCAL lock_timeout = '{DEAD_LETTERS_WAIT_SECONDS}s';
SET LOCAL idle_in_transaction_session_timeout = '{REPAIR_LIMITS.statement}s';
SELECT pg_advisory_xact_lock(hashtextextended('orderflow dead letters', 0))
"""


@asynccontextmanager
async def _alone(runtime: Runtime) -> AsyncIterator[BrokerConnection]:
    """Two at once, on any replicas, would each see a part of the queue."""
    async with runtime.database.long_transaction() as connection:
        await connection.execute(_LOCK)
        async with connect(runtime.settings.broker_urls, f"{runtime.service.name} dead letters") as broker:
            yield broker


def _error(letter: AbstractIncomingMessage) -> str:
    try:
        consumer.read(letter)
    except ValueError as cause:
        return describe(cause)
    return "It can be stored now, so requeue it."


def _dead_at(letter: AbstractIncomingMessage) -> datetime | None:
    match letter.headers:
        case {"x-death": [{"time": datetime() as moment}, *_]}:
            return moment
    return None


def _entry(letter: AbstractIncomingMessage, with_body: bool) -> DeadLetter:
    return DeadLetter(
        message_id=letter.message_id,
        dead_at=_dead_at(letter),
        body=letter.body[:SHOWN_BODY_BYTES].decode(errors="backslashreplace") if with_body else None,
        body_bytes=len(letter.body),
        body_is_cut=len(letter.body) > SHOWN_BODY_BYTES,
        error=_error(letter) if with_body else _error(letter).partition(":")[0],
    )


async def look(runtime: Runtime, request: PageRequest, *, with_bodies: bool) -> DeadLetters:
    """A queue can only be read from its head, so the cursor is the number of letters already shown."""
    service, shown = runtime.service, request.after(_OFFSET) or 0
    if not service.has_queue:
        return DeadLetters(items=[], next_cursor=None, total=0)
    limit = min(request.limit, PAGE_BYTES // SHOWN_BODY_BYTES)
    async with _alone(runtime) as broker:
        total = await queues.depth(broker, service.dead_letter_queue)
        skip, count = (shown, total) if total <= MAX_ROUND else (0, min(limit, total - shown))
        marked = range(skip, skip + limit) if with_bodies else ()
        entries = [_entry(each, with_bodies) async for each in dead_letters.rotate(broker, service, count, marked)]
    items = entries[skip : skip + limit]
    shown += len(items)
    return DeadLetters(items=items, next_cursor=cursor_for(shown) if shown < total else None, total=total)


async def requeue(runtime: Runtime) -> int:
    if not runtime.service.has_queue:
        return 0
    async with _alone(runtime) as broker:
        return await dead_letters.requeue(broker, runtime.service)


async def discard(runtime: Runtime, message_ids: Collection[str] | None) -> int:
    if not runtime.service.has_queue:
        return 0
    async with _alone(runtime) as broker:
        return await dead_letters.discard_shown(
            broker, runtime.service, None if message_ids is None else set(message_ids)
        )
