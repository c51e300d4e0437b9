"""The statements on which the relay's guarantees rest. Each commits by itself, so none keeps a lock."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from ..database import Database, as_array, as_json
from ..events.envelope import MAX_BATCH_BYTES, MAX_EVENT_BYTES
from ..origin import Origin

# Between tries of an event that the broker refuses.
RELAY_MAX_BACKOFF_SECONDS = 8


class Claimed(NamedTuple):
    id: str
    type: str
    subject: str
    sequence: int | None
    payload: str | None  # None when too large to send
    payload_bytes: int
    traceparent: str | None
    created_at: datetime
    replays: int
    lane: str
    taken_over: bool
    replay_to: list[str] | None
    # At the claim, by the database's clock, which is also that of `created_at`.
    age_seconds: float
    origin: Origin


# Where a row is found by its id, these statements test the timestamps rather than `state`. Otherwise a
# planner that last saw an empty backlog would scan the whole backlog's index instead of the primary key.

_CLAIM = """
WITH head AS (
    -- Only the first unpublished row of a lane may go. That keeps an aggregate in order with any number
    -- of relays, and makes a failed row hold up its own lane alone.
    SELECT first.id FROM json_array_elements_text(%(lanes)s::json) AS wanted (lane),
    LATERAL (
        SELECT id FROM outbox_messages
        WHERE lane = wanted.lane AND state IN ('pending', 'failed') ORDER BY sequence LIMIT 1
    ) AS first
), free AS (
    -- Leave what is leased, backing off, or being claimed by another relay at this moment.
    SELECT id, lease_token IS NOT NULL AS taken_over, least(payload_bytes, %(max_event)s) AS bytes
    FROM outbox_messages
    WHERE id = ANY (ARRAY (SELECT id FROM head)) AND available_at <= now()
      AND published_at IS NULL AND failed_at IS NULL AND discarded_at IS NULL
    FOR UPDATE SKIP LOCKED
), fitting AS (
    SELECT id FROM (SELECT id, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM free) AS sized
    WHERE total <= %(max_batch)s
)
UPDATE outbox_messages
SET lease_token = %(token)s, available_at = now() + make_interval(secs => %(lease)s)
WHERE id = ANY (ARRAY (SELECT id FROM fitting))
RETURNING id::text, type, subject, sequence, CASE WHEN payload_bytes <= %(max_event)s THEN payload::text END,
    payload_bytes, traceparent, created_at, replays, lane, id IN (SELECT id FROM free WHERE taken_over),
    replay_to, extract(epoch FROM clock_timestamp() - created_at)::float8, origin
"""

# No lease token here: a confirm is true whoever holds the lease now. Demanding the token would make two
# relays on a slow broker take rows from each other for ever.
_MARK = """
WITH marked AS (
    UPDATE outbox_messages
    SET published_at = now(), lease_token = NULL, last_error = NULL, failed_at = NULL
    WHERE id = ANY (%(ids)s::uuid[]) AND replays = coalesce((%(replays)s::jsonb ->> id::text)::int, 0)
      AND published_at IS NULL AND discarded_at IS NULL
    RETURNING lane, sequence
)
SELECT marked.lane FROM marked,
LATERAL (
    SELECT FROM outbox_messages
    WHERE lane = marked.lane AND sequence > marked.sequence AND state IN ('pending', 'failed')
    ORDER BY sequence LIMIT 1
) AS follower
"""

_GIVE_BACK = """
UPDATE outbox_messages
SET lease_token = NULL,
    last_error = %(errors)s::jsonb ->> id::text,
    attempts = attempts + %(refused)s::int,
    available_at = now() + %(refused)s::int * (1 + random()) / 2
        * make_interval(secs => least(2 ^ least(attempts, 10) / 4, %(max_backoff)s))
WHERE id = ANY (%(ids)s::uuid[]) AND lease_token = %(token)s
"""

_FAIL = """
UPDATE outbox_messages
SET lease_token = NULL, last_error = %(errors)s::jsonb ->> id::text, attempts = attempts + 1, failed_at = now()
WHERE id = ANY (%(ids)s::uuid[]) AND lease_token = %(token)s
"""


async def claim(database: Database, lanes: Sequence[str], token: UUID, lease: float) -> list[Claimed]:
    rows = await database.query(
        _CLAIM,
        lanes=as_json(lanes),
        token=token,
        lease=lease,
        max_event=MAX_EVENT_BYTES,
        max_batch=MAX_BATCH_BYTES,
    )
    return [Claimed._make((*columns, Origin.from_stored(origin))) for *columns, origin in rows]


async def mark_published(database: Database, confirmed: Sequence[Claimed]) -> list[str]:
    """Returns the lanes in which another event can now go."""
    replays = {row.id: row.replays for row in confirmed if row.replays}
    rows = await database.query(_MARK, ids=as_array(row.id for row in confirmed), replays=as_json(replays))
    return [lane for (lane,) in rows]


async def give_back(database: Database, token: UUID, errors: dict[str, str], *, refused: bool) -> None:
    """Leaves the rows pending. If the broker was there and refused them, they back off first."""
    await database.query(
        _GIVE_BACK,
        ids=as_array(errors),
        errors=as_json(errors),
        token=token,
        refused=refused,
        max_backoff=RELAY_MAX_BACKOFF_SECONDS,
    )


async def fail(database: Database, token: UUID, errors: dict[str, str]) -> None:
    """For events that can never be sent as they are."""
    await database.query(_FAIL, ids=as_array(errors), errors=as_json(errors), token=token)
