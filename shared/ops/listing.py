"""Messages and jobs as an operator sees them, oldest first."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

from pydantic import TypeAdapter
from pydantic_core import from_json
from sqlalchemy import ColumnElement, Text, case, cast, func, literal, literal_column, null, tuple_
from sqlmodel import col, select
from sqlmodel.ext.asyncio.session import AsyncSession
from sqlmodel.sql.expression import Select

from ..database import execute
from ..events.envelope import MAX_EVENT_BYTES, Envelope
from ..inbox.models import InboxMessage
from ..jobs.models import StoredJob
from ..origin import Origin
from ..outbox.models import OutboxMessage
from ..runner.choice import CAUSE
from ..values import Moment, spellings
from ..web.paging import Item, Keyset, Page, PageRequest
from .reasons import FIRST_BEFORE, IS_FAILING, JOB_TYPES, REASON, until
from .schemas import Box, InboxEntry, JobEntry, OriginEntry, OutboxEntry

SHOWN_OF_LARGE_PAYLOAD = 10_000

_KEY = TypeAdapter(tuple[Moment, UUID])
_KINDS: dict[Box, tuple[Any, Any]] = {
    "outbox": (OutboxMessage, OutboxEntry),
    "inbox": (InboxMessage, InboxEntry),
    "jobs": (StoredJob, JobEntry),
}
# These conditions are written as those of the partial indexes are, so that the planner finds rare rows through them.
_UNFINISHED = {
    "outbox": "state IN ('pending', 'failed')",
    "inbox": "state IN ('waiting', 'retrying', 'failed')",
    "jobs": "(state IN ('scheduled', 'retrying') OR state IN ('running', 'failed'))",
}
_FINISHED = {
    "outbox": "true",
    "inbox": "state IN ('processed', 'ignored', 'discarded')",
    "jobs": "state IN ('done', 'cancelled', 'discarded')",
}
# Naming the types lets the index of due jobs serve, which begins with the type.
_NOT_FOR_LATER = f"""(state IN ('running', 'retrying', 'failed')
    OR state = 'scheduled' AND run_at <= worker_now() AND type = ANY (ARRAY({JOB_TYPES})))"""
_BLOCKER = "json_build_object('id', id, 'type', type, 'sequence', sequence, 'state', state)"


def _sql(expression: str) -> ColumnElement[Any]:
    return literal_column(f"({expression})")


def _conditions(box: Box, filters: dict[str, Any]) -> list[ColumnElement[Any]]:
    table, worked_out = _KINDS[box][0], {"cause": CAUSE, "digest": "md5(last_error)", "reason": REASON[box]}
    conditions = [
        _sql(worked_out[name]) == literal(value)
        if name in worked_out
        else getattr(table, name).in_(spellings(value) if name == "subject" else [value])
        for name, value in filters.items()
        if name != "failing"
    ]
    if "failing" in filters or (filters.keys() & {"cause", "digest"} and "state" not in filters):
        conditions.append(_sql(IS_FAILING[box]))
    if "reason" in filters:
        may_have_it = _NOT_FOR_LATER if box == "jobs" and filters["reason"] != "scheduled" else _UNFINISHED[box]
        conditions.append(_sql(may_have_it))
    elif filters.keys() == {"type"}:
        conditions.append(_sql(f"{_FINISHED[box]} OR {_UNFINISHED[box]}"))
    return conditions


async def _ids(session: AsyncSession, box: Box, request: PageRequest, filters: dict[str, Any]) -> list[UUID]:
    """Those of the page, and one more. Finding them first means that the rest is worked out for these rows alone."""
    table = _KINDS[box][0]
    # Unfinished rows, and those of one subject, are found first and then sorted. The planner would walk the index by
    # age for them, past every finished row. It cannot if the order is a sum.
    is_unfinished = f"'{filters.get('state')}'" in _UNFINISHED[box]
    is_few = is_unfinished or filters.keys() & {"subject", "cause", "digest", "reason", "failing"}
    key = (_sql("created_at + interval '0'") if is_few else table.created_at, table.id)
    query = select(table.id).where(*_conditions(box, filters)).order_by(*key).limit(request.limit + 1)
    if after := request.after(_KEY):
        query = query.where(tuple_(*key) > tuple_(literal(after[0], table.created_at.type), literal(after[1])))
    return list(await session.exec(query))


async def _page(
    session: AsyncSession,
    box: Box,
    request: PageRequest,
    filters: dict[str, Any],
    present: Callable[[Any], Item],
    **computed: ColumnElement[Any],
) -> Page[Item]:
    """Selects the entry's fields: from `computed`, or else from the table's column of that name."""
    (table, entry), reason = _KINDS[box], f"CASE WHEN {_UNFINISHED[box]} THEN {REASON[box]} END"
    computed |= {"cause": _sql(CAUSE), "is_failing": _sql(IS_FAILING[box]), "reason": _sql(reason)}
    computed["until"] = _sql(f"SELECT {until(box)} FROM (SELECT {reason} AS reason OFFSET 0) AS why")
    if box in FIRST_BEFORE:
        computed["behind"] = _sql(f"CASE WHEN {_UNFINISHED[box]} THEN (SELECT {_BLOCKER} {FIRST_BEFORE[box]}) END")
    plain = [getattr(table, name) for name in entry.model_fields if name not in computed and hasattr(table, name)]
    await execute(session, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    ids = await _ids(session, box, request, {name: value for name, value in filters.items() if value})
    query = Select[Any](*plain, *(value.label(name) for name, value in computed.items())).where(table.id.in_(ids))
    return await Keyset((table.created_at, Moment), (table.id, UUID)).page(session, query, request, present)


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
    computed = {
        "payload": case((fits, payload)),
        "payload_start": case((~fits, func.left(payload, SHOWN_OF_LARGE_PAYLOAD))) if filters.get("id") else null(),
        "published_at": func.coalesce(OutboxMessage.first_published_at, OutboxMessage.published_at),
    }
    return await _page(session, "outbox", request, filters, lambda row: OutboxEntry(**_parsed(row)), **computed)


async def inbox(
    session: AsyncSession, request: PageRequest, payload_limit: int = MAX_EVENT_BYTES, **filters: object
) -> Page[InboxEntry]:
    def entry(row: Any) -> InboxEntry:
        if row.body is None:
            return InboxEntry(**row._asdict(), payload=None, time=None, origin=None)
        envelope = Envelope.parse(row.body)
        return InboxEntry(**row._asdict(), payload=envelope.data, time=envelope.time, origin=_entry_of(envelope.origin))

    size = func.octet_length(InboxMessage.body)
    body = case((size <= payload_limit, InboxMessage.body))
    waits_for = _sql("CASE WHEN state = 'waiting' THEN nullif(coalesce(waits_for, sequence - 1), 0) END")
    return await _page(session, "inbox", request, filters, entry, body=body, payload_bytes=size, waits_for=waits_for)


async def jobs(
    session: AsyncSession, request: PageRequest, payload_limit: int = MAX_EVENT_BYTES, **filters: object
) -> Page[JobEntry]:
    size = func.octet_length(payload := cast(StoredJob.payload, Text))
    computed = {"payload": case((size <= payload_limit, payload)), "payload_bytes": size}
    return await _page(session, "jobs", request, filters, lambda row: JobEntry(**_parsed(row)), **computed)
