"""Checks and migrates a database. Each has two histories: that of `shared`, then the service's own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psycopg
from alembic import command
from alembic.script import ScriptDirectory
from psycopg import sql
from sqlalchemy import Connection, NullPool, create_engine, inspect

from ..database import Database
from ..database.engine import check_version, connection_string
from ..database.errors import is_contention
from ..refusals import Unavailable
from ..topology import Service
from . import traffic
from .history import SHARED, History, history_of, is_behind, lineage
from .progress import Progress

__all__ = ["SHARED", "History", "check", "connect", "history_of", "migrate", "only_migration", "upgrade"]

# How long it goes on trying for a lock: past a long report, or a vacuum.
PATIENCE_SECONDS = 600
# Between two tries, so that the queries that queued behind one have caught up before the next.
PAUSE_SECONDS = 1
# A revision that has held up traffic this often is slow by its nature, and not by bad luck.
MAX_HOLD_UPS = 3

_MIGRATION_LOCK = 0x6F72_6465_7266
# Every history has a 0001, and every database an outbox. So a comment on Alembic's table names the owner.
_OWNER = "obj_description(to_regclass('alembic_version'), 'pg_class')"
# The lock lasts however long the migration takes, but not for hours after its machine has vanished.
_WHILE_IDLE = """
    SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5; SET LOCAL tcp_keepalives_count = 3
"""

Report = Callable[[str], object]

_read_once = cache(History.read)


def _say_nothing(_: str) -> None:
    pass


def _check_owner(service: Service, owner: str | None) -> None:
    if owner not in (None, service.name):
        detail = f"{service.env_prefix}DATABASE_URL names the database of {owner}. Each service needs its own."
        raise Unavailable("wrong-database", detail)


async def check(service: Service, database: Database) -> None:
    """Raises unless the database answers, is this service's, and has this schema or a newer one."""
    histories = (SHARED, history_of(service))
    tables = ", ".join(f"to_regclass('{history.version_table}')" for history in histories)
    [(owner, *present)] = await database.query(f"SELECT {_OWNER}, {tables}")
    _check_owner(service, owner)
    for history, table in zip(histories, present, strict=True):
        if not table or is_behind(_read_once(history), *(await database.query(history.standing_sql))[0]):
            raise Unavailable("not-migrated", f"Run `orderflow migrate {service.name}`.")


def migrate(service: Service, url: str, report: Report = _say_nothing) -> str:
    """Upgrades both histories, leaves a newer schema alone, and returns the service's revision."""
    own = history_of(service)
    with only_migration(service, url) as holder:
        for history in (SHARED, own):
            upgrade(history, url, report)
        holder.exec_driver_sql(f"COMMENT ON TABLE alembic_version IS '{service.name}'")
        return ", ".join(holder.exec_driver_sql(own.standing_sql).scalar_one())


@contextmanager
def only_migration(service: Service, url: str) -> Iterator[Connection]:
    """Keeps other migrations off the database, which is this service's or nobody's.

    Leave its connection idle meanwhile. A concurrent index build that meets a running statement waits for the end of
    that statement's transaction, and this one ends only after the build.
    """
    with connect(url) as connection:
        # A transaction's lock, not a session's, so that it also holds behind PgBouncer. Each try has a transaction of
        # its own, for the sake of an index that the holder may be building.
        while not connection.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})").scalar():
            connection.rollback()
            time.sleep(traffic.LOOK_EVERY_SECONDS)
        connection.exec_driver_sql(_WHILE_IDLE)
        _check_owner(service, connection.exec_driver_sql(f"SELECT {_OWNER}").scalar())
        yield connection
        connection.commit()


def upgrade(history: History, url: str, report: Report) -> None:
    """Replicas may be at work on the tables, so this gives way to them and tries again."""
    scripts = history.read()
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    hold_ups, has_reported = 0, False
    while True:
        try:
            with connect(url) as lookout, traffic.watched(lookout), connect(url) as connection:
                return _try_upgrade(history, scripts, connection, _say_nothing if has_reported or hold_ups else report)
        except traffic.HeldUpTraffic:
            if (hold_ups := hold_ups + 1) == MAX_HOLD_UPS:
                raise
            report("A revision kept queries waiting, and was stopped. Trying again.")
        except Exception as error:
            if not is_contention(error) or time.monotonic() > give_up_at:
                raise
            if not has_reported:
                report(f"Another transaction holds a lock that it needs. Trying for {PATIENCE_SECONDS // 60} minutes.")
            has_reported = True
        time.sleep(PAUSE_SECONDS)


def _try_upgrade(history: History, scripts: ScriptDirectory, connection: Connection, report: Report) -> None:
    table = history.version_table
    is_new = not inspect(connection).has_table(table)
    if not is_new and not is_behind(scripts, *connection.exec_driver_sql(history.standing_sql).one()):
        return
    # Alembic begins and commits the transactions only if it finds none open.
    connection.rollback()
    progress = Progress(connection, f"{table}_progress", report)

    def end_revision(heads: set[str], **_: object) -> None:
        applied = sql.quote(" ".join(sorted(lineage(scripts, heads))))
        connection.exec_driver_sql(f"COMMENT ON COLUMN {table}.version_num IS {applied}")
        progress.end_revision()

    config = history.config()
    config.attributes.update(version_table=table, connection=connection, on_version_apply=end_revision)
    command.upgrade(config, "heads")
    progress.end_history()


def connect(url: str) -> Connection:
    engine = create_engine(
        "postgresql+psycopg://",
        creator=lambda: _connect(url),
        poolclass=NullPool,
        use_native_hstore=False,
        # Whatever the server's default: one that has waited for the lock must see what its holder committed.
        isolation_level="READ COMMITTED",
    )
    return engine.connect()


def _connect(url: str) -> psycopg.Connection[Any]:
    connection = psycopg.connect(connection_string(url), prepare_threshold=None)
    try:
        check_version(connection)
    except psycopg.OperationalError:
        connection.close()
        raise
    return connection
