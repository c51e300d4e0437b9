"""`outbox.add`: an event becomes part of the session's transaction."""

from functools import partial
from typing import Protocol
from uuid import UUID

from sqlalchemy import Connection, Engine, inspect, text
from sqlalchemy import event as sqlalchemy_event
from sqlalchemy.engine import ExceptionContext

from ..database import as_json, staging, wakeups
from ..database.staging import CannotStore
from ..events import Event, payloads
from ..events.envelope import log_fields
from ..ids import new_id
from ..origin import Origin, inherited
from ..telemetry import tracing
from ..telemetry.logs import log
from ..topology import EXCHANGE
from .models import lane_of

# A sequence that retention has removed becomes 0, which the table refuses just like one that it still holds.
# PostgreSQL logs the row that it refuses, so that row is given no payload.
_INSERT = text("""
INSERT INTO outbox_messages (id, type, subject, sequence, payload, traceparent, origin)
SELECT id, type, subject, CASE WHEN is_used THEN 0 ELSE sequence END,
    CASE WHEN is_used OR payload IS NULL THEN 'null' ELSE payload END, traceparent, origin
FROM jsonb_to_recordset(CAST(:rows AS text)::jsonb)
    AS event (id uuid, type text, subject text, sequence bigint, payload jsonb, traceparent text, origin jsonb),
LATERAL (SELECT event.sequence <= max(sequence) AS is_used FROM outbox_positions WHERE subject = event.subject) AS known
""")
_SEQUENCE_RULES = ("outbox_by_subject", "outbox_sequence_starts_at_one")


class Aggregate(Protocol):
    """The row that an event is about. It must be new or locked, as its counter numbers the events."""

    event_count: int

    @property
    def subject(self) -> str: ...


def add(
    session: staging.AnySession,
    aggregate: Aggregate | str | int | UUID,
    event: Event,
    *,
    traceparent: str | None = None,
    origin: Origin | None = None,
) -> None:
    """Stores the event if, and only if, the session's transaction commits. What cannot be stored raises.

    With a plain subject in place of the aggregate, the event has no sequence: it needs no lock, and has no order.
    The event joins the current trace, and takes the session's origin. Code that works on a list can give the
    `traceparent` and the `origin` of one member.
    """
    if isinstance(aggregate, str | int | UUID):
        staging.add(session, _EVENTS, _row(session, aggregate, None, event, traceparent, origin))
        return
    if staging.has_just_committed(session):
        raise RuntimeError("an event needs the transaction that makes the change, and this session has committed it")
    # A column's default is applied only when its row is inserted.
    count = aggregate.event_count or 0
    row = _row(session, aggregate.subject, count + 1, event, traceparent, origin)
    staging.add(session, _EVENTS, row, undo=partial(_count_again_from, aggregate, count))
    aggregate.event_count = count + 1


def _row(
    session: staging.AnySession,
    about: object,
    sequence: int | None,
    event: Event,
    traceparent: str | None,
    origin: Origin | None,
) -> staging.Row:
    event_id, subject, payload = str(new_id()), payloads.subject_text(about), payloads.dump(event)
    row = {"id": event_id, "type": event.type, "subject": subject, "sequence": sequence, "payload": payload}
    row["origin"] = (origin or inherited(session, payload, subject)).to_store()
    span = tracing.start("create", EXCHANGE, event_id, event.type, traceparent)
    span.end()
    return row | {"traceparent": tracing.traceparent_of(span)}


def _count_again_from(aggregate: Aggregate, count: int) -> None:
    # A rollback expires the session's own rows, but not a new one, nor a plain object.
    state = inspect(aggregate, raiseerr=False)
    if state is None or "event_count" not in state.unloaded:
        aggregate.event_count = count


def _store(connection: Connection, rows: list[staging.Row]) -> None:
    connection.execute(_INSERT, {"rows": as_json(rows)})


def _announce(rows: list[staging.Row]) -> None:
    wakeups.NEW_EVENTS.send([lane_of(row["id"], row["subject"], row["sequence"]) for row in rows])
    log.info(
        "event committed",
        for_each=(
            log_fields(row["id"], row["type"], row["subject"], row["traceparent"], row["origin"]) for row in rows
        ),
    )


_EVENTS = staging.Kind(_store, _announce)


@sqlalchemy_event.listens_for(Engine, "handle_error")
def _explain_reused_sequence(context: ExceptionContext) -> CannotStore | None:
    """Not an IntegrityError, which callers catch to mean that their own row is there already."""
    # psycopg has the name in `diag`, and asyncpg in the error that SQLAlchemy has wrapped.
    details = getattr(context.original_exception, "diag", context.original_exception.__cause__)
    if getattr(details, "constraint_name", None) in _SEQUENCE_RULES:
        return CannotStore(
            "an event's subject has already used its sequence. Either the aggregate was deleted and made again under"
            " the same subject (give it a new one, or carry its event_count over), or its row was not locked or saved"
        )
    return None
