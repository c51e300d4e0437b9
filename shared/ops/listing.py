"""Messages as an operator sees them, oldest first."""

from typing import Annotated, Any
from uuid import UUID

from aiormq.abc import DeliveredMessage
from pydantic import Field, TypeAdapter
from pydantic_core import from_json
from sqlalchemy import Text, case, cast
from sqlmodel import SQLModel, col, select
from sqlmodel.ext.asyncio.session import AsyncSession
from sqlmodel.sql.expression import Select

from shared.broker import dead_letters
from shared.broker.link import connect
from shared.errors import describe
from shared.events import MAX_EVENT_BYTES
from shared.inbox.consumer import read
from shared.inbox.models import InboxMessage
from shared.ops.schemas import DeadLetter, InboxEntry, OutboxEntry
from shared.outbox.models import OutboxMessage
from shared.runtime import Runtime
from shared.values import Moment, spellings
from shared.web.paging import Keyset, Page, PageRequest, cursor_for

SHOWN_BODY_BYTES = 10_000

_OUTBOX_ORDER = Keyset((OutboxMessage.created_at, Moment), (OutboxMessage.id, UUID))
_INBOX_ORDER = Keyset((InboxMessage.created_at, Moment), (InboxMessage.id, UUID))
_OFFSET = TypeAdapter[int](Annotated[int, Field(ge=0, le=10**9)])


def _outbox_entry(row: Any) -> OutboxEntry:
    try:
        payload = from_json(row.payload or "null")
    except ValueError:
        # PostgreSQL stores deeper nesting than this parser reads.
        payload = row.payload
    return OutboxEntry.model_validate({**row._asdict(), "payload": payload})


def _inbox_entry(row: InboxMessage) -> InboxEntry:
    return InboxEntry.model_validate({**row.model_dump(), "payload": from_json(row.body).get("data")})


async def outbox(session: AsyncSession, request: PageRequest, **filters: object) -> Page[OutboxEntry]:
    fits = col(OutboxMessage.payload_bytes) <= MAX_EVENT_BYTES
    columns = [getattr(OutboxMessage, name) for name in OutboxEntry.model_fields if name != "payload"]
    query = Select[Any](*columns, case((fits, cast(OutboxMessage.payload, Text))).label("payload"))
    return await _OUTBOX_ORDER.page(session, query.where(*_matching(OutboxMessage, filters)), request, _outbox_entry)


async def inbox(session: AsyncSession, request: PageRequest, **filters: object) -> Page[InboxEntry]:
    query = select(InboxMessage).where(*_matching(InboxMessage, filters))
    return await _INBOX_ORDER.page(session, query, request, _inbox_entry)


def _matching(table: type[SQLModel], filters: dict[str, Any]) -> list[Any]:
    return [
        getattr(table, name).in_(spellings(value) if name == "subject" else [value])
        for name, value in filters.items()
        if value is not None
    ]


def _dead_letter(message: DeliveredMessage) -> DeadLetter:
    try:
        read(message)
        error = "None now: requeue it."
    except ValueError as cause:
        error = describe(cause)
    return DeadLetter(
        message_id=message.header.properties.message_id,
        body=message.body[:SHOWN_BODY_BYTES].decode(errors="backslashreplace"),
        body_bytes=len(message.body),
        error=error,
    )


async def dead(runtime: Runtime, request: PageRequest) -> Page[DeadLetter]:
    """A queue can only be read from its head, so this cursor is an offset."""
    start = request.after(_OFFSET) or 0
    end = start + request.limit
    async with connect(runtime.settings.broker_urls, f"{runtime.service.name} dead letters") as link:
        letters = [_dead_letter(each) async for each in dead_letters.take(link, runtime.service, end + 1)]
    return Page(items=letters[start:end], next_cursor=cursor_for(end) if len(letters) > end else None)
