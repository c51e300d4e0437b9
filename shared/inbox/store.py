"""Storing a batch of deliveries, each once, in a fixed number of statements."""

from collections.abc import Sequence
from copy import copy
from operator import add
from typing import NamedTuple

from sqlalchemy.exc import DBAPIError
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, as_array, as_json, execute, write_rows
from ..database.engine import LimitedSession
from ..database.errors import is_contention
from .messages import Lane, Message
from .ordering import Position

# The most messages that one transaction stores.
BATCH_SIZE = 1000

# A locked lane is skipped. One that another transaction is adding must be waited for, but only briefly.
_WAIT_BRIEFLY = "SET LOCAL lock_timeout = '100ms'"

# New positions are added in sorted order, so that two transactions can never wait on each other. The last column says
# whether there may be rows to load.
_LOCK_POSITIONS = """
WITH wanted AS (
    SELECT (each ->> 0) COLLATE "C" AS lane, (each ->> 1) COLLATE "C" AS source
    FROM jsonb_array_elements(%(lanes)s::jsonb) AS each
), added AS (
    -- ON CONFLICT alone would wait for a transaction that has moved a known position.
    INSERT INTO inbox_positions (lane, source) SELECT * FROM wanted
    WHERE (SELECT true FROM inbox_positions WHERE lane = wanted.lane AND source = wanted.source) IS NULL
    ON CONFLICT DO NOTHING RETURNING lane, source
)
SELECT lane, source, 0, 0, '', EXISTS (SELECT FROM inbox_messages WHERE id = ANY (%(ids)s::uuid[])) FROM added
UNION ALL
SELECT known.*, true FROM (TABLE wanted EXCEPT TABLE added) AS old, LATERAL (
    SELECT lane, source, applied, skipped_through, fingerprints FROM inbox_positions
    WHERE lane = old.lane AND source = old.source FOR UPDATE SKIP LOCKED) AS known
"""

# A later statement than the lock, so that it sees all that the lock's last holder committed.
_LOAD = """
SELECT replace(id::text, '-', ''), left(event_id, 255), subject, source, sequence, finished_at IS NULL
FROM inbox_messages WHERE id = ANY (%(ids)s::uuid[] || ARRAY (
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
            WHERE subject = lane.subject AND source = lane.source AND state IN ('waiting', 'retrying', 'failed')
            ORDER BY sequence, created_at LIMIT 1)
    ) AS related))
ORDER BY sequence, created_at
"""

_INSERT = """
INSERT INTO inbox_messages (
    id, source, event_id, type, subject, sequence, waits_for, body, state, last_error, next_attempt_at, finished_at)
SELECT id, source, event_id, type, subject, sequence, waits_for, body, state, last_error,
    CASE WHEN is_due THEN clock_timestamp() END, CASE WHEN state IN ('ignored', 'discarded') THEN now() END
FROM json_to_recordset(%(rows)s::json) AS new (
    id uuid, source text, event_id text, type text, subject text, sequence bigint, waits_for bigint, body text,
    state text, last_error text, is_due boolean)
"""

# An upsert of rows that are known to exist: unlike a join, it can only be planned as index lookups.
_MOVE_POSITIONS = """
INSERT INTO inbox_positions (lane, source, applied, fingerprints)
SELECT moved ->> 0, moved ->> 1, (moved ->> 2)::bigint, moved ->> 3 FROM jsonb_array_elements(%(rows)s::jsonb) AS moved
ON CONFLICT (lane, source) DO UPDATE SET applied = excluded.applied, fingerprints = excluded.fingerprints
"""


class Stored(NamedTuple):
    """What has become of some deliveries."""

    new: list[Message]
    duplicates: list[Message]
    # These are not stored, as another transaction holds their lane.
    held: list[Message]


async def store(database: Database, deliveries: Sequence[Message]) -> Stored:
    try:
        async with database.session(LimitedSession) as session, session.begin():
            return await _store(session, deliveries)
    except DBAPIError as error:
        if not is_contention(error):
            raise
    # A lane that another transaction is adding cannot be skipped, so it is found by halving.
    if half := len(deliveries) // 2:
        return Stored(*map(add, await store(database, deliveries[:half]), await store(database, deliveries[half:])))
    return Stored([], [], list(deliveries))


async def _store(session: AsyncSession, deliveries: Sequence[Message]) -> Stored:
    lanes, known_ids = await _lock(session, deliveries)
    stored = Stored([], [], [message for message in deliveries if message.lane not in lanes])
    # Copies, so that a rollback leaves the caller's deliveries as they were.
    for message in (copy(each) for each in deliveries if each.lane in lanes):
        is_new = message.id not in known_ids and lanes[message.lane].admit(message)
        (stored.new if is_new else stored.duplicates).append(message)
        known_ids.add(message.id)
    await write_rows(session, _INSERT, list(map(_as_row, stored.new)))
    moved = {message.lane: lanes[message.lane] for message in stored.new if message.state == "ignored"}
    await write_rows(session, _MOVE_POSITIONS, [(*lane, at.applied, at.fingerprints) for lane, at in moved.items()])
    return stored


async def _lock(session: AsyncSession, deliveries: Sequence[Message]) -> tuple[dict[Lane, Position], set[str]]:
    """Returns the lanes of the deliveries that it could lock, and the ids of the rows that it found."""
    sequences: dict[Lane, set[int]] = {}
    for message in deliveries:
        sequences.setdefault(message.lane, set()).add(message.sequence)
    lanes, seen, known_ids = {}, [], set()
    await execute(session, _WAIT_BRIEFLY)
    ids = as_array(message.id for message in deliveries)
    for name, source, applied, skipped, fingerprints, has_rows in await execute(
        session, _LOCK_POSITIONS, lanes=as_json(sorted(sequences)), ids=ids
    ):
        lanes[lane := Lane(name, source)] = Position(applied, skipped, fingerprints)
        if has_rows:
            seen.append({"subject": name, "source": source, "applied": applied, "sequences": sequences[lane]})
    for row_id, event_id, subject, source, sequence, is_unfinished in (
        await execute(session, _LOAD, ids=ids, seen=as_json(seen)) if seen else ()
    ):
        known_ids.add(row_id)
        if sequence is not None and (owner := lanes.get(Lane(subject, source))):
            owner.event_id_at.setdefault(sequence, event_id)
            if is_unfinished:
                owner.first_unfinished = owner.first_unfinished or sequence
    return lanes, known_ids


def _as_row(message: Message) -> dict[str, object]:
    return {
        "id": message.id,
        "source": message.envelope.source,
        "event_id": message.envelope.id,
        "type": message.envelope.type,
        "subject": message.envelope.subject,
        "sequence": message.envelope.aggregateseq,
        "waits_for": None if message.waits_for == message.sequence - 1 else message.waits_for,
        "body": message.body,
        "state": message.state,
        "last_error": message.last_error,
        "is_due": message.is_due,
    }
