"""Reading and writing the inbox for a batch, in a fixed number of statements."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row
from sqlmodel.ext.asyncio.session import AsyncSession

from shared.database import Database, as_json, execute, write_rows
from shared.events import MAX_BATCH_BYTES, Envelope
from shared.inbox.messages import Lane, Message, Position
from shared.inbox.models import UNFINISHED
from shared.inbox.ordering import Aggregate

# Locked in sorted order, so two batches can never wait on each other. xmax is 0 in a row just inserted.
_LOCK_POSITIONS = """
INSERT INTO inbox_positions AS position (lane, source)
SELECT wanted ->> 0, wanted ->> 1 FROM jsonb_array_elements(%(lanes)s::jsonb) AS wanted
ON CONFLICT (lane, source) DO UPDATE SET applied = position.applied
RETURNING lane, source, applied, skipped_through, xmax = 0
"""

_COLUMNS = """
replace(id::text, '-', '') AS id, left(event_id, 255) AS event_id, source, type, subject, sequence,
state, attempts, last_error, extract(epoch FROM next_attempt_at - clock_timestamp())::float8 AS due_in
"""

# A later statement than the lock, so that it sees all that the lock's last holder committed.
# Only unfinished rows bring their bodies, earliest first, and no more of them than fit in a batch.
_LOAD = """
SELECT {columns}, CASE WHEN finished_at IS NULL
    AND sum(octet_length(body)) FILTER (WHERE finished_at IS NULL) OVER so_far <= %(max_bytes)s THEN body END AS body
FROM inbox_messages WHERE id = ANY (%(ids)s::uuid[] {related})
WINDOW so_far AS (ORDER BY sequence, created_at ROWS UNBOUNDED PRECEDING) ORDER BY sequence, created_at
"""
# Only an aggregate that has been seen before can have other rows.
_RELATED = """
|| ARRAY (
    SELECT related.id
    FROM jsonb_to_recordset(%(seen)s::jsonb) AS lane (subject text, source text, applied bigint, sequences bigint[]),
    LATERAL (
        -- One row that already has each arriving sequence. A stray that was discarded does not count.
        SELECT used.id FROM unnest(lane.sequences) AS arriving, LATERAL (
            SELECT id FROM inbox_messages
            WHERE subject = lane.subject AND source = lane.source AND sequence = arriving
              AND (state <> 'discarded' OR sequence <= lane.applied) LIMIT 1) AS used
        UNION ALL (
            SELECT id FROM inbox_messages
            WHERE subject = lane.subject AND source = lane.source AND sequence IS NOT NULL
              AND state IN ('waiting', 'retrying', 'failed')
            ORDER BY sequence, created_at LIMIT %(window)s)
    ) AS related)
"""

_INSERT = """
INSERT INTO inbox_messages
    (id, source, event_id, type, subject, sequence, body, state, attempts, last_error, next_attempt_at, finished_at)
SELECT id, source, event_id, type, subject, sequence, body, state, attempts, last_error,
    now() + make_interval(secs => due_in),
    CASE WHEN state IN ('processed', 'ignored', 'discarded') THEN clock_timestamp() END
FROM json_to_recordset(%(rows)s::json) AS message (
    id uuid, source text, event_id text, type text, subject text, sequence bigint, body text,
    state text, attempts int, last_error text, due_in float8)
"""

_UPDATE = """
UPDATE inbox_messages
SET state = new.state, attempts = new.attempts, last_error = new.last_error,
    next_attempt_at = now() + make_interval(secs => new.due_in),
    finished_at = CASE WHEN new.state IN ('processed', 'ignored', 'discarded') THEN clock_timestamp() END
FROM json_to_recordset(%(rows)s::json) AS new (id uuid, state text, attempts int, last_error text, due_in float8)
WHERE inbox_messages.id = new.id
"""

# An upsert of rows known to exist: unlike a join, it can only be planned as index lookups.
_MOVE_POSITIONS = """
INSERT INTO inbox_positions (lane, source, applied)
SELECT moved ->> 0, moved ->> 1, (moved ->> 2)::bigint FROM jsonb_array_elements(%(rows)s::jsonb) AS moved
ON CONFLICT (lane, source) DO UPDATE SET applied = excluded.applied
"""

_DUE = f"SELECT {_COLUMNS} FROM inbox_messages WHERE next_attempt_at <= now() ORDER BY next_attempt_at LIMIT %(limit)s"


def _stored(row: Row[*tuple[Any, ...]], body: str | None = None) -> Message:
    envelope = (
        Envelope.model_validate_json(body)
        if body
        else Envelope(id=row.event_id, source=row.source, type=row.type, subject=row.subject, aggregateseq=row.sequence)
    )
    message = Message.of(row.id, envelope, body)
    message.become(row.state, row.last_error, row.due_in)
    message.attempts = row.attempts
    return message


def _progress(message: Message) -> dict[str, object]:
    return {
        "id": message.id,
        "state": message.state,
        "attempts": message.attempts,
        "last_error": message.last_error,
        "due_in": message.due_in,
    }


@dataclass
class Snapshot:
    """The locked aggregates of a batch, and what they looked like when they were read."""

    aggregates: dict[Lane, Aggregate]
    known_ids: set[str]
    loaded: list[tuple[Message, dict[str, object]]]
    applied: dict[Lane, int]


async def lock(session: AsyncSession, messages: Sequence[Message], window: int) -> Snapshot:
    """Locks the messages' aggregates, and reads the first `window` unfinished rows of each."""
    sequences: dict[Lane, set[int]] = {}
    for message in messages:
        sequences.setdefault(message.lane, set()).add(message.sequence)
    aggregates = dict.fromkeys(sequences, Aggregate(Position()))
    snapshot = Snapshot(aggregates, set(), [], {})
    seen = []
    for name, source, applied, skipped, is_new in await execute(
        session, _LOCK_POSITIONS, lanes=as_json(sorted(sequences))
    ):
        lane = Lane(name, source)
        aggregates[lane], snapshot.applied[lane] = Aggregate(Position(applied, skipped)), applied
        if not is_new:
            seen.append({"subject": name, "source": source, "applied": applied, "sequences": sequences[lane]})

    ids = "{" + ",".join(message.id for message in messages) + "}"
    load = _LOAD.format(columns=_COLUMNS, related=_RELATED if seen else "")
    for row in await execute(session, load, ids=ids, seen=as_json(seen), window=window, max_bytes=MAX_BATCH_BYTES):
        snapshot.known_ids.add(row.id)
        if row.sequence is not None and (aggregate := aggregates.get(Lane(row.subject, row.source))):
            aggregate.event_id_at.setdefault(row.sequence, row.event_id)
        if row.state in UNFINISHED and (stored := _stored(row, row.body)).lane in aggregates:
            aggregates[stored.lane].unfinished.append(stored)
            snapshot.loaded.append((stored, _progress(stored)))
    return snapshot


async def save(session: AsyncSession, snapshot: Snapshot, new: Iterable[Message]) -> list[Message]:
    """Writes whatever changed, and returns the stored messages that did."""
    inserts = [
        {
            **_progress(message),
            "source": message.envelope.source,
            "event_id": message.envelope.id,
            "type": message.envelope.type,
            "subject": message.envelope.subject,
            "sequence": message.envelope.aggregateseq,
            "body": message.body,
        }
        for message in new
    ]
    changed = [message for message, before in snapshot.loaded if _progress(message) != before]
    moves = [
        (*lane, aggregate.position.applied)
        for lane, aggregate in snapshot.aggregates.items()
        if aggregate.position.applied != snapshot.applied[lane]
    ]
    await write_rows(session, _INSERT, inserts)
    await write_rows(session, _UPDATE, list(map(_progress, changed)))
    await write_rows(session, _MOVE_POSITIONS, moves)
    return changed


async def due(database: Database, limit: int) -> list[Message]:
    return [_stored(row) for row in await database.query(_DUE, limit=limit)]
