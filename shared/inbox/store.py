"""Locking, reading and writing many lanes of the inbox, in a fixed number of statements."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Row
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import as_array, as_json, execute, write_rows
from ..events.envelope import MAX_BATCH_BYTES, Envelope
from .messages import Lane, Message, Position
from .models import UNFINISHED
from .ordering import LockedLane

# How many of a lane's unfinished messages are read at once.
EVENTS_PER_LANE = 100
# Whoever skips locked lanes must still wait for one that another transaction is adding, but only briefly.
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
    WHERE lane = old.lane AND source = old.source FOR UPDATE {skip_locked}) AS known
"""

# A later statement than the lock, so that it sees all that the lock's last holder committed.
# Only unfinished rows bring their bodies, earliest first, and no more of them than fit in a batch.
_LOAD = """
SELECT replace(id::text, '-', '') AS id, left(event_id, 255) AS event_id, source, type, subject, sequence, waits_for,
    state, attempts, open_runs, setbacks, last_error, lease_token::text,
    extract(epoch FROM next_attempt_at - clock_timestamp())::float8 AS due_in,
    CASE WHEN finished_at IS NULL
        AND sum(octet_length(body)) FILTER (WHERE finished_at IS NULL) OVER so_far <= %(max_bytes)s
        THEN body END AS body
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
            WHERE subject = lane.subject AND source = lane.source AND sequence IS NOT NULL
              AND state IN ('waiting', 'retrying', 'failed')
            ORDER BY sequence, created_at LIMIT %(window)s)
    ) AS related))
WINDOW so_far AS (ORDER BY sequence, created_at ROWS UNBOUNDED PRECEDING) ORDER BY sequence, created_at
"""

_PROGRESS_COLUMNS = "state, open_runs, last_error, lease_token, next_attempt_at, finished_at"
_PROGRESS_TYPES = "id uuid, state text, open_runs int, last_error text, lease_token uuid, due_in float8"
_PROGRESS = """
new.state, new.open_runs, new.last_error, new.lease_token, clock_timestamp() + make_interval(secs => new.due_in),
CASE WHEN new.state IN ('ignored', 'discarded') THEN now() END
"""

_INSERT = f"""
INSERT INTO inbox_messages (id, source, event_id, type, subject, sequence, waits_for, body, {_PROGRESS_COLUMNS})
SELECT id, source, event_id, type, subject, sequence, waits_for, body, {_PROGRESS}
FROM json_to_recordset(%(rows)s::json) AS new (
    {_PROGRESS_TYPES},
    source text, event_id text, type text, subject text, sequence bigint, waits_for bigint, body text)
"""

_UPDATE = f"""
UPDATE inbox_messages SET ({_PROGRESS_COLUMNS}) = ({_PROGRESS})
FROM json_to_recordset(%(rows)s::json) AS new ({_PROGRESS_TYPES})
WHERE inbox_messages.id = ANY (%(ids)s::uuid[]) AND inbox_messages.id = new.id
"""

# An upsert of rows that are known to exist: unlike a join, it can only be planned as index lookups.
_MOVE_POSITIONS = """
INSERT INTO inbox_positions (lane, source, applied, fingerprints)
SELECT moved ->> 0, moved ->> 1, (moved ->> 2)::bigint, moved ->> 3 FROM jsonb_array_elements(%(rows)s::jsonb) AS moved
ON CONFLICT (lane, source) DO UPDATE SET applied = excluded.applied, fingerprints = excluded.fingerprints
"""


@dataclass
class Snapshot:
    """The lanes that a transaction has locked, and what they looked like when they were read."""

    lanes: dict[Lane, LockedLane] = field(default_factory=dict)
    known_ids: set[str] = field(default_factory=set)
    loaded: list[tuple[Message, dict[str, object]]] = field(default_factory=list)
    applied: dict[Lane, int] = field(default_factory=dict)

    def admit(self, deliveries: Iterable[Message]) -> tuple[list[Message], list[Message]]:
        """Returns the new messages and the duplicates, of the deliveries whose lanes are locked."""
        new, duplicates = list[Message](), list[Message]()
        for delivered in deliveries:
            if lane := self.lanes.get(delivered.lane):
                # A copy, so that a rollback leaves the caller's delivery as it was.
                message = copy(delivered)
                is_new = message.id not in self.known_ids and lane.admit(message)
                (new if is_new else duplicates).append(message)
                self.known_ids.add(message.id)
        return new, duplicates

    def moved_lanes(self) -> list[Lane]:
        return [lane for lane, locked in self.lanes.items() if locked.position.applied != self.applied[lane]]


async def lock(
    session: AsyncSession, deliveries: Sequence[Message], stored: Mapping[str, Lane], *, skip_locked: bool
) -> Snapshot:
    """Locks the lanes of the deliveries and of the `stored` ids, and reads the first unfinished rows of each."""
    sequences: dict[Lane, set[int]] = {lane: set() for lane in stored.values()}
    for message in deliveries:
        sequences.setdefault(message.lane, set()).add(message.sequence)
    snapshot, locked, seen = Snapshot(), {}, []
    statement = _LOCK_POSITIONS.format(skip_locked="SKIP LOCKED" if skip_locked else "")
    if skip_locked:
        await execute(session, _WAIT_BRIEFLY)
    ids = as_array([*stored, *(message.id for message in deliveries)])
    for name, source, applied, skipped, fingerprints, has_rows in await execute(
        session, statement, lanes=as_json(sorted(sequences)), ids=ids
    ):
        lane = Lane(name, source)
        locked[lane], snapshot.applied[lane] = LockedLane(Position(applied, skipped, fingerprints)), applied
        if has_rows:
            seen.append({"subject": name, "source": source, "applied": applied, "sequences": sequences[lane]})
    snapshot.lanes = {lane: locked[lane] for lane in sequences if lane in locked}
    if not seen:
        return snapshot

    for row in await execute(
        session, _LOAD, ids=ids, seen=as_json(seen), window=EVENTS_PER_LANE, max_bytes=MAX_BATCH_BYTES
    ):
        snapshot.known_ids.add(row.id)
        if row.sequence is not None and (owner := locked.get(Lane(row.subject, row.source))):
            owner.event_id_at.setdefault(row.sequence, row.event_id)
        if row.state in UNFINISHED and (message := _stored(row)).lane in locked:
            locked[message.lane].unfinished.append(message)
            snapshot.loaded.append((message, _progress(message)))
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
            "waits_for": None if message.waits_for == message.sequence - 1 else message.waits_for,
            "body": message.body,
        }
        for message in new
    ]
    await write_rows(session, _INSERT, inserts)
    if changed := [message for message, before in snapshot.loaded if _progress(message) != before]:
        ids = as_array(message.id for message in changed)
        await execute(session, _UPDATE, rows=as_json(list(map(_progress, changed))), ids=ids)
    positions = {lane: snapshot.lanes[lane].position for lane in snapshot.moved_lanes()}
    await write_rows(session, _MOVE_POSITIONS, [(*lane, at.applied, at.fingerprints) for lane, at in positions.items()])
    return changed


def _stored(row: Row[*tuple[Any, ...]]) -> Message:
    envelope = (
        Envelope.parse(row.body)
        if row.body
        else Envelope(id=row.event_id, source=row.source, type=row.type, subject=row.subject, aggregateseq=row.sequence)
    )
    message = Message.of(row.id, envelope, row.body)
    message.become(row.state, row.last_error, row.due_in)
    message.attempts, message.open_runs, message.setbacks = row.attempts, row.open_runs, row.setbacks
    message.lease_token = row.lease_token
    if row.waits_for is not None:
        message.waits_for = row.waits_for
    return message


def _progress(message: Message) -> dict[str, object]:
    return {
        "id": message.id,
        "state": message.state,
        "open_runs": message.open_runs,
        "last_error": message.last_error,
        "lease_token": message.lease_token,
        "due_in": message.due_in,
    }
