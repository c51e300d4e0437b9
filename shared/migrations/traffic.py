"""How a migration gives way to the service's own queries, which fail once they have waited 2 s for a lock."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sqlalchemy import Connection

# Every query queues behind a migration that waits for its table. Under PostgreSQL's deadlock_timeout of a second,
# so that it is the migration that gives way and not a handler.
LOCK_WAIT_SECONDS = 0.5
# A migration that has its lock, and keeps a query waiting for this long, is rolled back.
HOLD_UP_SECONDS = 1.2
LOOK_EVERY_SECONDS = 0.1
# The server then ends the transaction of a `migrate` that is frozen or cut off, and so frees its locks.
IDLE_SECONDS = 60

_AT_WORK_LOCK = 0x6D69_6772

# The advisory lock marks the server process, which behind PgBouncer may be another for each transaction.
START_OF_TRANSACTION = f"""
    SET LOCAL lock_timeout = {round(LOCK_WAIT_SECONDS * 1000)};
    SET LOCAL idle_in_transaction_session_timeout = '{IDLE_SECONDS}s';
    -- So that the statement of a `migrate` that was killed ends too. Other systems may refuse this setting.
    SELECT set_config('client_connection_check_interval', '500ms', true) WHERE version() ~ 'linux';
    SELECT pg_advisory_xact_lock({_AT_WORK_LOCK})
"""

# Whatever waits for a ShareUpdateExclusiveLock is upkeep, such as a vacuum, and can go on waiting.
_END_IF_IN_THE_WAY = f"""
    SELECT pg_terminate_backend(migration.pid) FROM pg_locks AS migration
    WHERE locktype = 'advisory' AND (classid, objid) = (0, {_AT_WORK_LOCK}) AND granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND EXISTS (
            SELECT FROM pg_locks
            WHERE waitstart < clock_timestamp() - interval '{HOLD_UP_SECONDS} s' AND mode <> 'ShareUpdateExclusiveLock'
                AND migration.pid = ANY(pg_blocking_pids(pid)))
"""


class HeldUpTraffic(Exception):
    pass


@contextmanager
def watched(lookout: Connection) -> Iterator[None]:
    """Ends the migration's transaction, from the connection `lookout`, if it is in a query's way for too long."""
    is_over = threading.Event()

    def watch() -> bool:
        has_ended_it = False
        while not is_over.wait(LOOK_EVERY_SECONDS):
            has_ended_it |= bool(lookout.exec_driver_sql(_END_IF_IN_THE_WAY).scalar())
            # An index that is built concurrently waits for the end of any transaction that it has seen at work.
            lookout.rollback()
        return has_ended_it

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        except Exception as error:
            is_over.set()
            if watching.result():
                raise HeldUpTraffic from error
            raise
        finally:
            is_over.set()
