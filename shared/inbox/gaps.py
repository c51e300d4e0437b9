"""Giving up on events that will never arrive."""

from typing import Any, NamedTuple
from uuid import UUID

from ..database import Database
from ..values import spellings

_WAITING_SUBJECTS = """
SELECT subject FROM inbox_messages
WHERE state = 'waiting' AND source = %(source)s AND (%(subjects)s::text[] IS NULL OR subject = ANY (%(subjects)s))
"""

_LOCK_WAITING = f"""
SELECT lane FROM inbox_positions WHERE source = %(source)s AND lane IN ({_WAITING_SUBJECTS}) ORDER BY lane FOR UPDATE
"""

_CHOSEN_GAPS = f"""
WITH unfinished AS (
    SELECT DISTINCT ON (subject, sequence) id, type, subject, sequence, coalesce(waits_for, sequence - 1) AS awaited
    FROM inbox_messages
    WHERE source = %(source)s AND subject IN ({_WAITING_SUBJECTS}) AND sequence IS NOT NULL
      AND state IN ('waiting', 'retrying', 'failed')
    ORDER BY subject, sequence, created_at
), in_line AS (
    -- `reached` is the last sequence before this message that is here, applied or not.
    SELECT unfinished.*, skipped_through,
        greatest(applied, lag(sequence) OVER (PARTITION BY subject ORDER BY sequence)) AS reached
    FROM unfinished JOIN inbox_positions ON lane = subject AND source = %(source)s
), gaps AS (
    -- A jump in the numbers is no gap by itself: the events between may be on topics that never come here.
    SELECT *, row_number() OVER in_order AS number, lead(sequence) OVER in_order AS next_held
    FROM in_line WHERE awaited > reached AND sequence > skipped_through
    WINDOW in_order AS (PARTITION BY subject ORDER BY sequence)
), chosen AS (
    SELECT * FROM gaps WHERE CASE WHEN %(through)s::bigint IS NULL THEN number = 1 ELSE awaited <= %(through)s END
)
"""

_LIST = f"""{_CHOSEN_GAPS}
SELECT subject, reached + 1, awaited, id, type, sequence FROM chosen
WHERE (subject, sequence) > (%(after_subject)s::text, %(after_sequence)s::bigint)
ORDER BY subject, sequence LIMIT %(limit)s
"""

_SKIP = f"""{_CHOSEN_GAPS}, skipped AS (
    UPDATE inbox_positions SET skipped_through = last.sequence
    FROM (SELECT subject, max(sequence) AS sequence FROM chosen GROUP BY subject) AS last
    WHERE lane = last.subject AND source = %(source)s
), woken AS (
    -- Only an aggregate's first message: the others follow it. One that has a time is already due, or is running.
    UPDATE inbox_messages SET next_attempt_at = now()
    WHERE state = 'waiting' AND next_attempt_at IS NULL AND id IN (
        SELECT DISTINCT ON (subject) id FROM unfinished WHERE subject IN (SELECT subject FROM chosen)
        ORDER BY subject, sequence)
)
SELECT count(*) FROM chosen JOIN inbox_messages AS message USING (subject)
WHERE source = %(source)s AND state = 'waiting'
  AND message.sequence >= chosen.sequence AND (next_held IS NULL OR message.sequence < next_held)
"""


class Gap(NamedTuple):
    """The sequences from `first` to `last` are missing, and hold up the message that the other fields describe."""

    subject: str
    first: int
    last: int
    message_id: UUID
    message_type: str
    message_sequence: int


def _choice(source: str, subject: str | None, through: int | None) -> dict[str, Any]:
    return {"source": source, "subjects": subject and spellings(subject), "through": through}


async def list_gaps(
    database: Database, source: str, subject: str | None, through: int | None, *, after: tuple[str, int], limit: int
) -> list[Gap]:
    """What `skip_gaps` would give up. `after` is the subject and `message_sequence` of the previous page's last."""
    page = {"after_subject": after[0], "after_sequence": after[1], "limit": limit}
    async with database.long_transaction() as connection:
        cursor = await connection.execute(_LIST, _choice(source, subject, through) | page)
        return [Gap._make(row) async for row in cursor]


async def skip_gaps(database: Database, source: str, subject: str | None, through: int | None) -> int:
    """Skips each aggregate's first gap or, with `through`, each gap that ends at or before that sequence.

    Returns how many waiting messages those gaps held up, leaving out the ones that a later gap still holds up.
    """
    choice = _choice(source, subject, through)
    async with database.long_transaction() as connection:
        locked = [lane async for (lane,) in await connection.execute(_LOCK_WAITING, choice)]
        # A later statement than the lock, so that it sees all that the lock's last holder committed.
        cursor = await connection.execute(_SKIP, choice | {"subjects": locked})
        [(count,)] = await cursor.fetchall()
    return int(count)
