"""Messages and jobs as an operator sees them, oldest first."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import from_json
from sqlalchemy import ColumnElement, Text, case, cast, func, literal, literal_column, null, text, type_coerce
from sqlmodel import SQLModel, col
from sqlmodel.ext.asyncio.session import AsyncSession
from sqlmodel.sql.expression import Select

from ..events.envelope import MAX_EVENT_BYTES, Envelope
from ..inbox.models import InboxMessage
from ..jobs.models import StoredJob
from ..origin import Origin
from ..outbox.models import OutboxMessage
from ..runner.choice import CAUSE, IS_FAILING
from ..values import Moment, spellings
from ..web.paging import Keyset, Page, PageRequest
from .schemas import InboxEntry, JobEntry, OriginEntry, OutboxEntry
from .status import FIRST_JOBS

SHOWN_OF_LARGE_PAYLOAD = 10_000

_BEHIND = """
CASE WHEN {table}.state IN {unfinished} THEN (
    SELECT json_build_object('id', id, 'type', type, 'sequence', sequence, 'state', state) FROM {table} AS earlier
    WHERE {same_aggregate} AND state IN {unfinished} AND sequence < {table}.sequence ORDER BY sequence LIMIT 1
) END
"""
_BEHIND_IN_OUTBOX = _BEHIND.format(
    table="outbox_messages", unfinished="('pending', 'failed')", same_aggregate="lane = outbox_messages.lane"
)
_BEHIND_IN_INBOX = _BEHIND.format(
    table="inbox_messages",
    unfinished="('waiting', 'retrying', 'failed')",
    same_aggregate="subject = inbox_messages.subject AND source = inbox_messages.source",
)
# Naming the types lets the index of due jobs serve, which begins with the type.
_OVERDUE = f"""(
    state IN ('scheduled', 'retrying') AND run_at <= worker_now()
    AND type = ANY (ARRAY({FIRST_JOBS} SELECT type FROM first_jobs WHERE run_at <= worker_now()))
    OR state = 'running' AND leased_until < now()
)"""

# True of every row. It shows the planner that a rare type can be found through the partial indexes.
_IN_ANY_STATE: dict[type[SQLModel], str] = {
    InboxMessage: "(state IN ('processed', 'ignored', 'discarded') OR state IN ('waiting', 'retrying', 'failed'))",
    StoredJob: "(state IN ('done', 'cancelled', 'discarded') OR state IN ('scheduled', 'retrying')"
    " OR state IN ('running', 'failed'))",
}
_UNFINISHED = ("pending", "waiting", "scheduled", "running", "retrying", "failed")


def _query(
    table: type[SQLModel], entry: type[BaseModel], filters: dict[str, Any], **computed: ColumnElement[Any]
) -> Select[Any]:
    """Selects the entry's fields: from `computed`, or else from the table's column of that name."""
    computed["cause"] = literal_column(CAUSE)
    plain = [getattr(table, name) for name in entry.model_fields if name not in computed and hasattr(table, name)]
    query = Select[Any](*plain, *(value.label(name) for name, value in computed.items()))
    for name, value in filters.items():
        if name == "cause" and value:
            query = query.where(computed[name] == literal(value))
        elif value is not None:
            query = query.where(getattr(table, name).in_(spellings(value) if name == "subject" else [value]))
    if filters.get("cause") and not filters.get("state"):
        return query.where(text(IS_FAILING["jobs" if table is StoredJob else "inbox"]))
    return query.where(text(_IN_ANY_STATE[table])) if filters.get("type") and not filters.get("state") else query


def _by_age(table: Any, filters: dict[str, Any]) -> Keyset:
    """Unfinished rows, and those of one subject, are found first and then sorted.

    The planner would walk the index by age for them, past every finished row. It cannot if the order is a sum.
    """
    is_few = filters.get("state") in _UNFINISHED or any(filters.get(name) for name in ("subject", "cause", "due"))
    created_at = type_coerce(table.created_at + literal_column("interval '0'"), table.created_at.type)
    return Keyset((created_at.label("created_at") if is_few else table.created_at, Moment), (table.id, UUID))


def _entry_of(origin: Origin) -> OriginEntry | None:
    return OriginEntry.model_validate(fields) if (fields := origin.fields()) else None


def _parsed(row: Any) -> dict[str, Any]:
    fields = {**row._asdict(), "origin": _entry_of(Origin.from_stored(row.origin))}
    # PostgreSQL stores deeper nesting than this parser reads. Such a payload is shown as its text.
    with suppress(ValueError):
        fields["payload"] = from_json(row.payload or "null")
    return fields


async def outbox(
    session: AsyncSession, request: PageRequest, payload_limit: int = MAX_EVENT_BYTES, **filters: object
) -> Page[OutboxEntry]:
    fits, payload = col(OutboxMessage.payload_bytes) <= payload_limit, cast(OutboxMessage.payload, Text)
    query = _query(
        OutboxMessage,
        OutboxEntry,
        filters,
        payload=case((fits, payload)),
        payload_start=case((~fits, func.left(payload, SHOWN_OF_LARGE_PAYLOAD))) if filters.get("id") else null(),
        published_at=func.coalesce(OutboxMessage.first_published_at, OutboxMessage.published_at),
        behind=literal_column(_BEHIND_IN_OUTBOX),
    )
    return await _by_age(OutboxMessage, filters).page(session, query, request, lambda row: OutboxEntry(**_parsed(row)))


async def inbox(
    session: AsyncSession, request: PageRequest, payload_limit: int = MAX_EVENT_BYTES, **filters: object
) -> Page[InboxEntry]:
    def entry(row: Any) -> InboxEntry:
        if row.body is None:
            return InboxEntry(**row._asdict(), payload=None, time=None, origin=None)
        envelope = Envelope.parse(row.body)
        return InboxEntry(**row._asdict(), payload=envelope.data, time=envelope.time, origin=_entry_of(envelope.origin))

    size = func.octet_length(InboxMessage.body)
    query = _query(
        InboxMessage,
        InboxEntry,
        filters,
        body=case((size <= payload_limit, InboxMessage.body)),
        payload_bytes=size,
        waits_for=literal_column("CASE WHEN state = 'waiting' THEN nullif(coalesce(waits_for, sequence - 1), 0) END"),
        behind=literal_column(_BEHIND_IN_INBOX),
    )
    return await _by_age(InboxMessage, filters).page(session, query, request, entry)


async def jobs(
    session: AsyncSession,
    request: PageRequest,
    payload_limit: int = MAX_EVENT_BYTES,
    due: bool = False,
    **filters: object,
) -> Page[JobEntry]:
    payload = cast(StoredJob.payload, Text)
    size = func.octet_length(payload)
    query = _query(StoredJob, JobEntry, filters, payload=case((size <= payload_limit, payload)), payload_bytes=size)
    if due:
        query = query.where(text(_OVERDUE))
    order = _by_age(StoredJob, filters | {"due": due})
    return await order.page(session, query, request, lambda row: JobEntry(**_parsed(row)))
