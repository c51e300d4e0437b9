"""How a migration gives way to the service's own queries, which fail once they have waited 2 s for a lock."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection

from ..database.watchdog import hang_up

# Every query queues behind a migration that waits for its table. Under PostgreSQL's deadlock_timeout of a second,
# so that it is the migration that gives way and not a handler.
LOCK_WAIT_SECONDS = 0.5
# Between two tries, so that the queries that queued behind one have caught up before the next.
PAUSE_SECONDS = 1
# These take ten minutes, which outlasts a long report or a vacuum.
MAX_TRIES = 400
# A migration that has its lock, and keeps a query waiting for this long, is rolled back.
HOLD_UP_SECONDS = 1.2
# One that has done so this often is slow by its nature, and not by bad luck.
MAX_HOLD_UPS = 3
LOOK_EVERY_SECONDS = 0.1

_AT_WORK_LOCK = 0x6D69_6772

START_OF_TRANSACTION = f"""
    SET LOCAL lock_timeout = {round(LOCK_WAIT_SECONDS * 1000)}; SET LOCAL statement_timeout = 0;
    -- The server ends the transaction of a `migrate` that is frozen or cut off, and so frees its locks.
    SET LOCAL idle_in_transaction_session_timeout = '60s';
    -- So that the statement of a `migrate` that was killed ends too. Other systems may refuse this setting.
    SELECT set_config('client_connection_check_interval', '500ms', true) WHERE version() ~ 'linux';
    -- This marks the server process, which behind PgBouncer may be another for each transaction.
    SELECT pg_advisory_xact_lock({_AT_WORK_LOCK})
"""

# Whatever waits for a ShareUpdateExclusiveLock is upkeep, such as a vacuum, and can go on waiting.
_HELD_UP = f"""
    SELECT FROM pg_locks AS migration, pg_locks AS query, pg_database
    WHERE (migration.locktype, migration.classid, migration.objid) = ('advisory', 0, {_AT_WORK_LOCK})
        AND migration.granted AND migration.database = pg_database.oid AND datname = current_database()
        AND query.waitstart < clock_timestamp() - interval '{HOLD_UP_SECONDS} s'
        AND query.mode <> 'ShareUpdateExclusiveLock' AND migration.pid = ANY(pg_blocking_pids(query.pid))
"""

Report = Callable[[str], object]


class Stopped(Exception):
    """The migration cannot go on safely. The text is for the operator."""


class HeldUpTraffic(Stopped):
    """A revision has worked for too long with a lock that a query needs."""


def tries(report: Report) -> Iterator[None]:
    """A loop over this has a turn for each try at a lock. It raises if the loop is not left in time."""
    yield
    report("Another transaction holds a lock that it needs, or waits for it. Giving way, for up to 10 minutes.")
    for _ in range(MAX_TRIES):
        time.sleep(PAUSE_SECONDS)
        yield
    raise Stopped("Another transaction has held a lock that it needs for 10 minutes.")


@contextmanager
def watched(migration: Connection, lookout: Connection) -> Iterator[None]:
    """Ends the connection `migration` if it is in a query's way for too long, or if `lookout` can no longer tell."""
    is_over = threading.Event()
    driver: Any = migration.connection.driver_connection
    # An index that is built concurrently waits for the end of any transaction that it has seen at work.
    lookout.execution_options(isolation_level="AUTOCOMMIT")

    def watch() -> None:
        try:
            while not is_over.wait(LOOK_EVERY_SECONDS):
                if lookout.exec_driver_sql(_HELD_UP).rowcount:
                    raise HeldUpTraffic("A revision keeps queries waiting. Write it in steps, or stop the replicas.")
        except Exception:
            # Unlike pg_terminate_backend, these need no privilege. One ends a statement, the other an idle transaction.
            with suppress(Exception):
                driver.cancel_safe(timeout=1)
            hang_up(driver)
            raise

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            is_over.set()
            # The lookout's error takes the place of the one that it has caused.
            watching.result()
