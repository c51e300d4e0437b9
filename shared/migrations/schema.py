"""Checks and migrates a database. It has the history of the machinery's tables, and then a service's own, if any."""

import time
from dataclasses import replace
from functools import cache, partial

import psycopg
from psycopg import sql
from sqlalchemy import Connection, NullPool, create_engine

from ..database import Database
from ..database.engine import check_version, connection_string, driver_of
from ..database.errors import is_contention
from ..refusals import Unavailable
from ..topology import Service
from . import traffic
from .history import SHARED, History, histories_of, history_of, is_behind
from .revisions import run_pending

__all__ = ["SHARED", "History", "check", "connect", "history_of", "migrate", "migrate_shared"]

_MIGRATION_LOCK = 0x6F72_6465_7266
# The lock lasts however long the migration takes, but not for hours after its machine has vanished.
_WHILE_IDLE = """
    SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5; SET LOCAL tcp_keepalives_count = 3
"""
# A role's time limits are meant for requests, and would end a long index build. A pooler makes up the process id that
# it gives to its client. Behind one this sets nothing, as it would land on another client's connection.
_NO_TIME_LIMITS = """SELECT set_config(name, '0', false) FROM pg_settings
    WHERE name ~ '^(statement|lock|transaction|idle_session)_timeout$' AND pg_backend_pid() = %s"""

_read_once = cache(History.read)


def _owner_sql(service: Service) -> str:
    """Every history has a 0001, and every database an outbox. So a comment on a version table names the owner."""
    tables = [history.version_table for history in reversed(histories_of(service))]
    return "coalesce({})".format(", ".join(f"obj_description(to_regclass('{each}'), 'pg_class')" for each in tables))


def _check_owner(service: Service, owner: str | None) -> None:
    if owner not in (None, service.name):
        rename = f"COMMENT ON TABLE {histories_of(service)[-1].version_table} IS '{service.name}'"
        detail = f"The URL names the database of {owner}. Each service needs its own. After a rename, run: {rename}"
        raise Unavailable("wrong-database", detail)


async def check(service: Service, database: Database) -> None:
    """Raises unless the database answers, is this service's, and has this schema or a newer one."""
    histories = histories_of(service)
    tables = ", ".join(f"to_regclass('{history.version_table}')" for history in histories)
    [(owner, *present)] = await database.query(f"SELECT {_owner_sql(service)}, {tables}")
    _check_owner(service, owner)
    for history, table in zip(histories, present, strict=True):
        if not table or is_behind(_read_once(history), *(await database.query(history.standing_sql))[0]):
            cure = f"Run `orderflow migrate {service.name}`." if service.package else "Call `runtime.migrate()`."
            raise Unavailable("not-migrated", cure)


def migrate(service: Service, url: str, report: traffic.Report = lambda _: None, *, again: bool = False) -> str:
    """Upgrades each history, leaves a newer schema alone, and returns the revision of the last.

    With `again`, a revision that is half done runs from its first line even if it is not `repeatable`.
    """
    with connect(url) as holder:
        check_version(driver_of(holder))
        # This keeps other migrations off. It is a transaction's lock, so that it also holds behind PgBouncer.
        # A concurrent index build waits for the end of any transaction that it has seen at work. So each try has a
        # transaction of its own, and the one that gets the lock stays idle until all revisions have run.
        while not holder.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})").scalar():
            holder.rollback()
            time.sleep(traffic.LOOK_EVERY_SECONDS)
        holder.exec_driver_sql(_WHILE_IDLE)
        _check_owner(service, holder.exec_driver_sql(f"SELECT {_owner_sql(service)}").scalar())
        for history in histories_of(service):
            _upgrade(history, url, report, {} if again else None)
        for history in histories_of(service):
            holder.exec_driver_sql(f"COMMENT ON TABLE {history.version_table} IS {sql.quote(service.name)}")
        holder.commit()
        return ", ".join(holder.exec_driver_sql(history.standing_sql).scalar_one())


def migrate_shared(service: Service, url: str) -> None:
    """Makes or upgrades only the machinery's tables. It neither reads nor writes `alembic_version`."""
    migrate(replace(service, package="", migrations=None), url)


def _upgrade(history: History, url: str, report: traffic.Report, accepted: dict[str, int] | None) -> None:
    """Replicas may be at work on the tables, so this gives way to them and tries again."""
    hold_ups = 0
    for _ in traffic.tries(report):
        try:
            with connect(url) as lookout, connect(url) as connection, traffic.watched(connection, lookout):
                run_pending(history, connection, report, accepted)
                return
        except traffic.HeldUpTraffic:
            if (hold_ups := hold_ups + 1) == traffic.MAX_HOLD_UPS:
                raise
        except Exception as error:
            if not is_contention(error):
                raise


def connect(url: str) -> Connection:
    connection = create_engine(
        "postgresql+psycopg://",
        creator=partial(psycopg.connect, connection_string(url), prepare_threshold=None),
        poolclass=NullPool,
        use_native_hstore=False,
        # Whatever the server's default: one that has waited for the lock must see what its holder committed.
        isolation_level="READ COMMITTED",
    ).connect()
    with connection.begin():
        connection.exec_driver_sql(_NO_TIME_LIMITS, (driver_of(connection).info.backend_pid,))
    return connection
