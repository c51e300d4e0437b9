"""Removes finished outbox, inbox and job rows once they are old enough."""

import asyncio
import time

from ..database import Database
from ..runner.waiting import wait_for
from ..telemetry import metrics

# Between sweeps for rows that retention may remove.
MAX_RETENTION_PAUSE_SECONDS = 30
BATCH_SIZE = 2000

# SKIP LOCKED lets replicas share the work, and keeps the sweep from waiting on the business.
_PURGE = """
WITH removed AS (
    DELETE FROM {table} WHERE ctid = ANY (ARRAY (
        SELECT ctid FROM {table}
        WHERE {indexed} < now() - make_interval(secs => %(seconds)s)
          AND {finished_at} < now() - make_interval(secs => %(seconds)s)
        ORDER BY {indexed} LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
    RETURNING {columns}){also}
SELECT count(*) FROM removed
"""

# The relay goes on naming an event's predecessors after their rows are gone.
# Written in key order, so that two replicas can never wait on each other.
_KEEP_POSITIONS = """, kept AS (
    INSERT INTO outbox_positions AS known (subject, topic, sequence, created_at)
    SELECT DISTINCT ON (1, 2) subject, split_part(type, '.', 1), sequence, created_at
    FROM removed WHERE sequence IS NOT NULL ORDER BY 1, 2, sequence DESC
    ON CONFLICT (subject, topic) DO UPDATE SET sequence = excluded.sequence, created_at = excluded.created_at
    WHERE excluded.sequence > known.sequence)
"""


def _purge(table: str, indexed: str, finished_at: str, columns: str = "1", also: str = "") -> tuple[str, str]:
    return table, _PURGE.format(table=table, indexed=indexed, finished_at=finished_at, columns=columns, also=also)


_PURGES = (
    _purge(
        "outbox_messages",
        "created_at",
        "coalesce(published_at, discarded_at)",
        "subject, type, sequence, created_at",
        _KEEP_POSITIONS,
    ),
    _purge("inbox_messages", "created_at", "finished_at"),
    _purge("worker_jobs", "finished_at", "finished_at"),
)


async def purge_batch(database: Database, seconds: float) -> bool:
    """Returns whether there may be more to remove."""
    more = False
    for table, statement in _PURGES:
        [(removed,)] = await database.query(statement, seconds=seconds, limit=BATCH_SIZE)
        metrics.RETENTION_REMOVED.labels(table).inc(removed)
        more |= removed == BATCH_SIZE
    return more


async def run(database: Database, seconds: float, stop: asyncio.Event) -> None:
    while not stop.is_set():
        started = time.monotonic()
        if await purge_batch(database, seconds):
            # Resting three times as long as it worked leaves the database to the business.
            await wait_for(stop, 3 * (time.monotonic() - started))
        else:
            await wait_for(stop, min(max(seconds / 2, 1), MAX_RETENTION_PAUSE_SECONDS))
