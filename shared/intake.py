"""`inbox.add`: an event that came by some other way than the broker becomes part of the session's transaction."""

from uuid import UUID

from sqlalchemy import Connection, text

from .database import as_json, staging, wakeups
from .events import Event, arriving, payloads
from .events.envelope import row_id_of, solitary_lane
from .origin import Origin, inherited
from .telemetry import tracing
from .telemetry.errors import describe
from .topology import EXCHANGE

# The event's position outlives its row, so only one whose position is new is stored. A repeat that comes at the same
# moment waits on that position until the first has committed. They are added in order, so two lists cannot deadlock.
_INSERT = text("""
WITH new AS (
    SELECT * FROM json_to_recordset(CAST(:rows AS text)::json)
        AS event (id uuid, lane text, source text, event_id text, type text, body text)
), first_seen AS (
    INSERT INTO inbox_positions (lane, source) SELECT lane, source FROM new ORDER BY lane
    ON CONFLICT DO NOTHING RETURNING lane
)
INSERT INTO inbox_messages (id, source, event_id, type, body, state, next_attempt_at)
SELECT id, source, event_id, type, body, 'waiting', now() FROM new WHERE lane IN (TABLE first_seen)
ON CONFLICT DO NOTHING
""")


def add(session: staging.AnySession, event: Event, source: str, event_id: str | int | UUID) -> None:
    data = payloads.dump(event)
    span = tracing.start("create", EXCHANGE, str(event_id), event.type, None)
    span.end()
    attributes = {
        "specversion": "1.0",
        # Anything else is refused below. A missing id must never become the text "None".
        "id": str(event_id) if isinstance(event_id, int | UUID) else event_id,
        "source": source,
        "type": event.type,
        "traceparent": tracing.traceparent_of(span),
        **Origin.from_stored(inherited(session, data, None).to_store()).attributes(),
        "data": data,
    }
    try:
        about, body = arriving.structured(as_json(attributes).encode())
    except ValueError as error:
        raise staging.CannotStore(f"the inbox cannot keep this {event.type}: {describe(error)}") from None
    row_id = row_id_of(about.source, about.id)
    row = {"id": row_id, "lane": solitary_lane(row_id), "source": source, "event_id": about.id, "type": event.type}
    staging.add(session, _MESSAGES, row | {"body": body})


def _store(connection: Connection, rows: list[staging.Row]) -> None:
    connection.execute(_INSERT, {"rows": as_json(rows)})


def _announce(_: list[staging.Row]) -> None:
    wakeups.NEW_WORK.send()


_MESSAGES = staging.Kind(_store, _announce)
