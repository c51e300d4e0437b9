"""The statements that find, wake and finish inbox messages. store.py has those that lock their lanes and lease them."""

from collections.abc import Collection, Iterable

from ..database import Database, as_array, as_json
from ..runner.claims import SUSPECT, Table
from .messages import Lane

SWEEP_WINDOW = 2000

MESSAGES = Table(
    name="inbox_messages",
    waiting="waiting",
    lease_end="next_attempt_at",
    reschedule="next_attempt_at = CASE WHEN new.state <> 'failed' THEN now() + make_interval(secs => new.pause) END",
    finish="""
        WITH moved AS (
            -- An upsert of rows that are known to exist: unlike a join, it can only be planned as index lookups.
            INSERT INTO inbox_positions AS known (lane, source, applied, fingerprints)
            SELECT new ->> 0, new ->> 1, (new ->> 2)::bigint, new ->> 3 FROM jsonb_array_elements($3::jsonb) AS new
            ON CONFLICT (lane, source) DO UPDATE
            SET applied = greatest(known.applied, excluded.applied), fingerprints = excluded.fingerprints
            RETURNING 1
        )
        -- It finishes at the start of its transaction, so that it stands before the events that its handler added.
        UPDATE inbox_messages
        SET state = 'processed', finished_at = now(), next_attempt_at = NULL, lease_token = NULL,
            open_runs = 0, setbacks = 0, last_error = NULL
        WHERE id = ANY ($1) AND lease_token = $2 AND finished_at IS NULL
          -- This makes it lock the positions before the messages, as every other writer does.
          AND (SELECT count(*) FROM moved) > 0
    """,
)

# A message is due when its pause is over, or its lease has run out. One whose lane is locked now is left for later.
_DUE = """
SELECT replace(id::text, '-', ''), free.lane, source FROM inbox_messages AS message, LATERAL (
    SELECT lane FROM inbox_positions WHERE source = message.source
      AND lane = CASE WHEN sequence IS NULL THEN E'\\n' || replace(id::text, '-', '') ELSE subject END
    FOR UPDATE SKIP LOCKED) AS free
WHERE next_attempt_at <= now() AND (open_runs >= %(suspect)s) = %(suspects)s
  AND (lease_token IS NULL OR lease_token <> ALL (%(own_tokens)s::uuid[])) AND type <> ALL (%(of_others)s::text[])
ORDER BY next_attempt_at LIMIT %(limit)s FOR UPDATE OF message SKIP LOCKED
"""

# Makes the first unfinished message of each lane due, if all that it was waiting for has been applied.
_WAKE = """
UPDATE inbox_messages SET next_attempt_at = now(), lease_token = NULL
WHERE id = ANY (ARRAY (
    SELECT free.id FROM jsonb_array_elements(%(lanes)s::jsonb) AS wanted, LATERAL (
        SELECT id FROM inbox_messages
        WHERE subject = wanted ->> 0 AND source = wanted ->> 1 AND state IN ('waiting', 'retrying', 'failed')
        ORDER BY sequence, created_at LIMIT 1
    ) AS first, LATERAL (
        SELECT id FROM inbox_messages AS message
        WHERE id = first.id AND next_attempt_at IS NULL AND state = 'waiting' AND (
            SELECT coalesce(waits_for, sequence - 1) <= applied OR sequence <= skipped_through
            FROM inbox_positions WHERE lane = message.subject AND source = message.source)
        FOR UPDATE SKIP LOCKED
    ) AS free))
"""

# Messages of a paused type wait with a time that is far ahead, where no claim has to pass over them.
_UNPARK = """
UPDATE inbox_messages SET next_attempt_at = now() WHERE id = ANY (ARRAY (
    SELECT id FROM inbox_messages
    WHERE next_attempt_at > now() AND state = 'waiting' AND lease_token IS NULL AND type = ANY (%(types)s::text[])
    ORDER BY next_attempt_at LIMIT %(window)s FOR UPDATE SKIP LOCKED))
RETURNING 1
"""

# Each step reads one window of the index, so its cost never depends on how many messages wait.
_SWEEP_STEP = """
SELECT subject, source, bool_or(next_attempt_at IS NULL AND state = 'waiting') FROM (
    SELECT subject, source, state, next_attempt_at FROM inbox_messages
    WHERE state IN ('waiting', 'retrying', 'failed') AND (subject, source) > (%(subject)s, %(source)s)
    ORDER BY subject, source LIMIT %(window)s
) AS window_rows
GROUP BY subject, source ORDER BY subject, source
"""


async def find_due(
    database: Database, limit: int, own_tokens: Iterable[str], of_others: Iterable[str], *, suspects: bool
) -> dict[str, Lane]:
    """The lane of each due message, by its id. A lease that this process holds never counts as run out.

    `of_others` are the types that only other replicas handle.
    """
    rows = await database.query(
        _DUE,
        limit=limit,
        own_tokens=as_array(own_tokens),
        of_others=list(of_others),
        suspect=SUSPECT,
        suspects=suspects,
    )
    return {row_id: Lane(lane, source) for row_id, lane, source in rows}


async def wake(database: Database, lanes: Collection[Lane]) -> None:
    if lanes:
        await database.query(_WAKE, lanes=as_json(list(lanes)))


async def unpark_some(database: Database, types: Iterable[str]) -> bool:
    """Returns whether there were any."""
    return bool(await database.query(_UNPARK, types=list(types), window=SWEEP_WINDOW))


async def sweep_step(database: Database, after: Lane | None) -> tuple[list[Lane], Lane | None]:
    """Returns some lanes in which a message waits, and where to go on. None is the beginning."""
    subject, source = after or ("", "")
    rows = await database.query(_SWEEP_STEP, subject=subject, source=source, window=SWEEP_WINDOW)
    return [Lane(name, source) for name, source, waits in rows if waits], Lane(*rows[-1][:2]) if rows else None
