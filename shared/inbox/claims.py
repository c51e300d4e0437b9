"""The statements that claim, wake and finish inbox messages.

A message has a time, `next_attempt_at`, only while it is the next of its lane. It is due when that time has come,
which is also how a lease runs out. A lane has one claimed message at most.
"""

from collections.abc import Collection

from ..database import Database, as_json
from ..runner.claims import LEASE_SECONDS, Table
from .messages import Lane
from .ordering import FINGERPRINT_LENGTH, FINGERPRINTED_EVENTS

SWEEP_WINDOW = 2000

LANE = r"CASE WHEN sequence IS NULL THEN E'\n' || replace(id::text, '-', '') ELSE subject END"
_UNFINISHED_OF = "subject = {}.subject AND source = {}.source AND state IN ('waiting', 'retrying', 'failed')"
_IN_ITS_LANE = f"FROM inbox_messages WHERE {_UNFINISHED_OF.format('message', 'message')} AND sequence IS NOT NULL"

# These conditions are about a row that the statement calls `message`.
FIRST_OF_LANE = f"""CASE WHEN message.sequence IS NULL THEN message.id
    ELSE (SELECT id {_IN_ITS_LANE} ORDER BY sequence, created_at LIMIT 1) END"""
_POSITION = "FROM inbox_positions WHERE lane = message.subject AND source = message.source"
HAS_NO_GAP = f"""(message.sequence IS NULL OR (
    SELECT coalesce(message.waits_for, message.sequence - 1) <= applied OR message.sequence <= skipped_through
    {_POSITION}))"""
# An operator can bring back a message that its lane has passed. That one waits for a later one that is running.
_MAY_RUN = f"""(message.id = {FIRST_OF_LANE} AND {HAS_NO_GAP} AND (message.sequence IS NULL OR (
    SELECT message.sequence > applied OR (
        SELECT true {_IN_ITS_LANE} AND lease_token IS NOT NULL AND next_attempt_at > now() LIMIT 1) IS NULL
    {_POSITION})))"""

# Finishes the `{chosen}` messages, at most one of each lane, and moves their lanes past them.
FINISH = f"""
WITH moved AS (
    -- An upsert of rows that are known to exist: unlike a join, it can only be planned as index lookups.
    INSERT INTO inbox_positions AS known (lane, source, applied, fingerprints)
    SELECT {LANE} AS lane, source, coalesce(sequence, 1), left(id::text, {FINGERPRINT_LENGTH})
    FROM inbox_messages WHERE {{chosen}} ORDER BY lane, source
    ON CONFLICT (lane, source) DO UPDATE SET applied = greatest(known.applied, excluded.applied),
        fingerprints = CASE WHEN excluded.applied > known.applied AND excluded.applied <= {FINGERPRINTED_EVENTS}
            THEN rpad(known.fingerprints, (excluded.applied::int - 1) * {FINGERPRINT_LENGTH}) || excluded.fingerprints
            ELSE known.fingerprints END
    RETURNING 1
)
-- It finishes at the start of its transaction, so that it stands before the events that its handler added.
UPDATE inbox_messages
SET {{outcome}}, finished_at = now(), next_attempt_at = NULL, lease_token = NULL, open_runs = 0, setbacks = 0
-- The count makes it lock the positions before the messages, as every other writer does.
WHERE {{chosen}} AND (SELECT count(*) FROM moved) > 0
"""
_LEASED = "id = ANY ({}) AND lease_token = {} AND finished_at IS NULL"
IGNORE = FINISH.format(
    chosen=_LEASED.format("%(ids)s::uuid[]", "%(token)s"), outcome="state = 'ignored', last_error = NULL"
)

MESSAGES = Table(
    name="inbox_messages",
    waiting="waiting",
    lease_end="next_attempt_at",
    reschedule="""
        next_attempt_at = CASE WHEN new.state <> 'failed' THEN now() + make_interval(secs => coalesce(new.pause, 0)) END
    """,
    finish=FINISH.format(chosen=_LEASED.format("$1", "$2"), outcome="state = 'processed', last_error = NULL"),
)

# For each handler, the due messages of its types, the oldest first, as far as it has room in rows and in bytes.
# One that is due and may not run, as after a repair, loses its time and so waits for its lane again.
CLAIM = f"""
WITH due AS MATERIALIZED (
    SELECT oldest.id, oldest.may_run
    FROM json_to_recordset(%(wanted)s::json) AS wanted (types text[], room int, bytes int), LATERAL (
        SELECT id, may_run, sum(bytes) OVER (ORDER BY next_attempt_at, id) - bytes AS bytes_before
        FROM unnest(wanted.types) AS wanted_type, LATERAL (
            SELECT id, next_attempt_at, octet_length(body) AS bytes, {_MAY_RUN} AS may_run
            FROM inbox_messages AS message
            -- Written so, only the index by type has the order, and another type's backlog is never read.
            WHERE type = ANY (ARRAY[wanted_type]) AND next_attempt_at <= now()
              AND ({{suspicion}} OR type = ANY (%(unhandled)s::text[]))
              -- A lease that this process holds never counts as run out.
              AND (lease_token IS NULL OR lease_token <> ALL (%(own_tokens)s::uuid[]))
            ORDER BY type, next_attempt_at LIMIT wanted.room FOR UPDATE SKIP LOCKED) AS of_type
        ORDER BY next_attempt_at, id LIMIT wanted.room) AS oldest
    WHERE bytes_before < wanted.bytes
), put_back AS (
    UPDATE inbox_messages SET state = 'waiting', next_attempt_at = NULL, lease_token = NULL
    WHERE id = ANY (ARRAY (SELECT id FROM due WHERE NOT may_run)) RETURNING *
), leased AS (
    UPDATE inbox_messages
    SET lease_token = %(token)s, next_attempt_at = now() + '{LEASE_SECONDS} s', open_runs = open_runs + 1
    WHERE id = ANY (ARRAY (SELECT id FROM due WHERE may_run)) RETURNING *
)
SELECT id::text, {LANE}, source, type, attempts, open_runs, setbacks, CASE WHEN lease_token IS NOT NULL THEN body END
FROM (TABLE put_back UNION ALL TABLE leased) AS taken ORDER BY created_at
"""

# Makes the next message of each lane due. It runs after the commit that moved the lane, and so sees any message that
# was stored before that. One that is stored later is given its time as it is stored.
WAKE = f"""
UPDATE inbox_messages SET next_attempt_at = now(), lease_token = NULL
WHERE id = ANY (ARRAY (
    SELECT free.id FROM json_to_recordset(%(lanes)s::json) AS wanted (subject text, source text), LATERAL (
        SELECT id FROM inbox_messages WHERE {_UNFINISHED_OF.format("wanted", "wanted")}
        ORDER BY sequence, created_at LIMIT 1
    ) AS first, LATERAL (
        SELECT id FROM inbox_messages AS message
        -- Asking for the state 'waiting' would tempt the planner to read the whole index of unfinished rows.
        WHERE id = first.id AND next_attempt_at IS NULL AND finished_at IS NULL AND state <> 'failed' AND {_MAY_RUN}
        FOR UPDATE SKIP LOCKED
    ) AS free))
RETURNING type
"""

# The last release gives the messages of a paused type a time ten minutes ahead.
UNPARK = f"""
UPDATE inbox_messages SET next_attempt_at = now() WHERE id = ANY (ARRAY (
    SELECT id FROM inbox_messages
    WHERE type = ANY (%(types)s::text[]) AND next_attempt_at > now() + '1 minute' AND state = 'waiting'
    LIMIT {SWEEP_WINDOW} FOR UPDATE SKIP LOCKED))
"""

# It jumps from one type to the next in the index.
DUE_TYPES = f"""
WITH RECURSIVE walk (type) AS (
    SELECT ''::text
    UNION ALL
    SELECT (SELECT type FROM inbox_messages WHERE type > walk.type AND next_attempt_at <= now() ORDER BY type LIMIT 1)
    FROM walk WHERE type IS NOT NULL)
SELECT type FROM walk WHERE type > '' LIMIT {SWEEP_WINDOW}
"""

_SWEEP_STEP = """
SELECT subject, source, bool_or(next_attempt_at IS NULL AND state = 'waiting') FROM (
    SELECT subject, source, state, next_attempt_at FROM inbox_messages
    WHERE state IN ('waiting', 'retrying', 'failed') AND (subject, source) > (%(subject)s, %(source)s)
    ORDER BY subject, source LIMIT %(window)s
) AS window_rows
GROUP BY subject, source ORDER BY subject, source
"""


async def wake(database: Database, lanes: Collection[Lane]) -> set[str]:
    """Returns the types of the messages that it has made due."""
    wanted = [{"subject": subject, "source": source} for subject, source in lanes if not subject.startswith("\n")]
    return {row.type for row in await database.query(WAKE, lanes=as_json(wanted))} if wanted else set()


async def sweep_step(database: Database, after: Lane | None) -> tuple[list[Lane], Lane | None]:
    """Returns some lanes in which a message waits, and where to go on. None is the beginning."""
    subject, source = after or ("", "")
    rows = await database.query(_SWEEP_STEP, subject=subject, source=source, window=SWEEP_WINDOW)
    return [Lane(name, source) for name, source, waits in rows if waits], Lane(*rows[-1][:2]) if rows else None
