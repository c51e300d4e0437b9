"""Removes finished outbox and inbox rows once they are old enough."""

import asyncio
import time

from shared.database import Database
from shared.tasks import wait_for
from shared.telemetry import metrics

BATCH_SIZE = 2000
MAX_PAUSE_SECONDS = 30

_FINISHED_AT = {"outbox_messages": "coalesce(published_at, discarded_at)", "inbox_messages": "finished_at"}

# SKIP LOCKED lets replicas share the work, and keeps the sweep from ever waiting on a lock.
_PURGE = """
WITH removed AS (
    DELETE FROM {table} WHERE ctid = ANY (ARRAY (
        SELECT ctid FROM {table}
        WHERE created_at < now() - make_interval(secs => %(seconds)s)
          AND {finished_at} < now() - make_interval(secs => %(seconds)s)
        ORDER BY created_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
    RETURNING 1)
SELECT count(*) FROM removed
"""


async def purge_batch(database: Database, seconds: float) -> bool:
    """Returns whether there may be more to remove."""
    more = False
    for table, finished_at in _FINISHED_AT.items():
        statement = _PURGE.format(table=table, finished_at=finished_at)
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
            await wait_for(stop, min(max(seconds / 2, 1), MAX_PAUSE_SECONDS))
