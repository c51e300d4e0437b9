"""A pool of connections to a service's database: a stock SQLAlchemy engine, with a limit on every wait."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus
from pydantic_core import from_json, to_json
from sqlalchemy import Connection, event, orm
from sqlalchemy.engine import AdaptedConnection, ExceptionContext
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio
from sqlalchemy.orm import SessionTransaction
from sqlalchemy.pool import ConnectionPoolEntry
from sqlmodel import Session
from sqlmodel.ext.asyncio.session import AsyncSession

from ..telemetry import metrics
from .errors import DISK_FULL, READ_ONLY, sqlstate
from .limits import TimeLimits
from .sql import Rows, rows_of
from .watchdog import Watchdog

LEAST_VERSION = 14
# Either of these, and then the limit on silence, leave a request its 503 within ten seconds.
POOL_WAIT_SECONDS = 3
CONNECT_SECONDS = 3
# For repairs, which may touch millions of rows.
REPAIR_LIMITS = TimeLimits(lock_wait=5, statement=600)

# A URL may set its own. With the keepalives, a server that has vanished is noticed within half a minute.
_URL_DEFAULTS = {
    "connect_timeout": CONNECT_SECONDS,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}

_DISK_FULL_ERRORS = metrics.counter("database_disk_full_errors", "Statements that met a full disk in the database")

Driver = psycopg.AsyncConnection[Any]


def connection_string(url: str) -> str:
    return make_conninfo(**_URL_DEFAULTS | conninfo_to_dict(url))  # type: ignore[arg-type]


def check_version(connection: psycopg.BaseConnection[Any]) -> None:
    if (found := connection.info.server_version // 10_000) < LEAST_VERSION:
        raise psycopg.OperationalError(f"PostgreSQL {LEAST_VERSION} or later is needed, and this is {found}")


def driver_of(connection: Connection) -> Driver:
    driver: Driver = connection.connection.driver_connection  # type: ignore[assignment]
    return driver


@dataclass
class ConnectionState:
    """Kept in the `info` of each pooled connection, under this class."""

    watchdog: Watchdog
    server_is_linux: bool
    # Behind a pooler such as PgBouncer nothing can be set for longer than a transaction, as it would land on another
    # client's connection.
    is_direct: bool
    other_settings: dict[str, str]
    # The limits that hold on it from one transaction to the next.
    kept: TimeLimits | None = None

    def settings(self, limits: TimeLimits) -> dict[str, str]:
        return limits.as_settings(server_is_linux=self.server_is_linux) | self.other_settings

    def keep(self, limits: TimeLimits) -> None:
        self.kept = limits if self.is_direct else None

    def limit_transaction(self, connection: Connection, limits: TimeLimits) -> None:
        self.watchdog.seconds = limits.silence
        if limits != self.kept:
            connection.exec_driver_sql(_set("LOCAL", self.settings(limits)))


class LimitedSession(Session):
    """A session under the `TimeLimits` in its info. The inbox stores with this class, which a service's hooks miss."""

    # SQLModel warns of each use of SQLAlchemy's `execute` and `scalars`, which are all that plain models have.
    execute = orm.Session.execute


class PlainAsyncSession(AsyncSession):
    """The same for the async session around it."""

    execute = sqlalchemy_asyncio.AsyncSession.execute


class ServiceSession(LimitedSession):
    """The session of every route, handler and job, and so the class for a service's own hooks."""


def connections_in_use(session: orm.Session) -> list[Connection]:
    """Those that a LimitedSession's transaction has taken. `session.connection()` would take one if it has none."""
    return [connection for connection in session.info.get(Connection, ()) if not connection.closed]


@event.listens_for(LimitedSession, "after_begin")
def _limit_transaction(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    session.info[Connection] = {*connections_in_use(session), connection}
    if transaction.parent is None:
        connection.info[ConnectionState].limit_transaction(connection, session.info.get(TimeLimits) or TimeLimits())


@event.listens_for(LimitedSession, "before_commit")
def _refuse_to_commit_after_an_error(session: Session) -> None:
    """If the code has swallowed a database error, PostgreSQL would answer the COMMIT by rolling back in silence."""
    for connection in connections_in_use(session):
        if driver_of(connection).info.transaction_status == TransactionStatus.INERROR:
            # Any statement now raises the server's own explanation.
            connection.exec_driver_sql("SELECT")


def _set(scope: str, settings: dict[str, str]) -> str:
    return "; ".join(f"SET {scope} {name} = '{value}'" for name, value in settings.items())


class Database:
    """Connects on first use. Once one connection is found dead or read-only, all are made anew."""

    def __init__(self, url: str, pool_size: int, limits: TimeLimits | None = None, **pool: Any) -> None:
        self.connection_string = connection_string(url)
        self.limits = limits or TimeLimits()
        # Copied into the `info` of every session.
        self.session_info: dict[str, Any] = {}
        # When one of its statements was last seen to have waited for seconds.
        self.stalled_at = 0.0
        self.engine = sqlalchemy_asyncio.create_async_engine(
            "postgresql+psycopg://",
            # Nothing is prepared: an older PgBouncer cannot pass such a statement on, a migration can make it fail,
            # and a plan that was made for an empty queue table would later meet a full one.
            connect_args={**conninfo_to_dict(self.connection_string), "prepare_threshold": None},
            client_encoding="utf8",
            isolation_level="READ COMMITTED",
            pool_size=pool_size,
            pool_timeout=POOL_WAIT_SECONDS,
            pool_use_lifo=True,
            hide_parameters=True,
            use_native_hstore=False,
            json_serializer=to_json,
            json_deserializer=from_json,
            **{"max_overflow": 0, **pool},
        )
        engine = self.engine.sync_engine
        event.listen(engine, "connect", self._on_connect, insert=True)
        event.listen(engine, "before_cursor_execute", _on_statement)
        event.listen(engine, "checkout", _on_checkout)
        event.listen(engine, "checkin", _on_checkin)
        event.listen(engine, "handle_error", _leave_read_only_server)
        event.listen(engine, "handle_error", _count_full_disk)

    def _on_connect(self, connection: AdaptedConnection, entry: ConnectionPoolEntry) -> None:
        try:
            connection.run_async(lambda driver: self._set_up(driver, entry.info))
        except BaseException:
            connection.run_async(lambda driver: driver.close())
            raise

    async def _set_up(self, driver: Driver, info: dict[Any, Any]) -> None:
        watchdog = Watchdog(driver, self.limits.silence, self._note_stall)
        check_version(driver)
        facts = await driver.execute("SELECT pg_backend_pid(), version(), current_setting('synchronous_commit')")
        [(server_pid, version, synchronous_commit)] = await facts.fetchall()
        # Our own statements rely on it. Those that commit by themselves have no BEGIN that could say so.
        settings = {"default_transaction_isolation": "read committed"}
        # The planner overrates a claim from a backlog, and compiling it would take far longer than running it.
        settings["jit"] = "off"
        if synchronous_commit == "off":
            # A crash would lose commits for which a 201 or an ack has already gone out.
            settings["synchronous_commit"] = "on"
        # A pooler makes up the process id that it gives to its client.
        state = ConnectionState(watchdog, "linux" in version, server_pid == driver.info.backend_pid, settings)
        if state.is_direct:
            await driver.execute(_set("SESSION", state.settings(self.limits)))
        # psycopg reads times in no other style. PgBouncer keeps this setting for each of its clients.
        if not (driver.info.parameter_status("DateStyle") or "ISO").startswith("ISO"):
            await driver.execute("SET DateStyle = ISO")
        await driver.commit()
        state.keep(self.limits)
        info[ConnectionState] = state

    def _note_stall(self) -> None:
        self.stalled_at = time.monotonic()

    def session(self, kind: type[Session] = ServiceSession) -> AsyncSession:
        info: dict[Any, Any] = {**self.session_info, TimeLimits: self.limits}
        return PlainAsyncSession(self.engine, sync_session_class=kind, expire_on_commit=False, info=info)

    async def query(self, statement: str, **parameters: object) -> Rows:
        """Runs one statement and commits it. On a direct connection that is one round trip, and no lock outlives it."""

        def run(connection: Connection) -> Rows:
            if (state := connection.info[ConnectionState]).is_direct:
                connection.execution_options(isolation_level="AUTOCOMMIT")
            state.limit_transaction(connection, self.limits)
            rows = rows_of(connection, statement, parameters)
            connection.commit()
            return rows

        async with self.engine.connect() as connection:
            return await connection.run_sync(run)

    @asynccontextmanager
    async def long_transaction(self) -> AsyncIterator[Driver]:
        """A connection outside the pool and its limits, for repairs."""
        settings = REPAIR_LIMITS.as_settings(server_is_linux=False)
        settings["idle_in_transaction_session_timeout"] = f"{self.limits.idle_in_transaction}s"
        async with await psycopg.AsyncConnection.connect(self.connection_string) as connection:
            await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
            await connection.execute(_set("LOCAL", settings))
            yield connection

    async def close(self) -> None:
        await self.engine.dispose()


def _on_statement(connection: Connection, _: object, __: str, ___: object, context: Any, ____: bool) -> None:
    is_stream = bool(context and context.execution_options.get("stream_results"))
    connection.info[ConnectionState].watchdog.start_again(is_stream=is_stream)


def _on_checkout(connection: AdaptedConnection, entry: ConnectionPoolEntry, _: object) -> None:
    if connection.driver_connection.closed:
        # The pool then opens another, and the caller notices nothing.
        raise DisconnectionError("it was closed for being idle")
    entry.info[ConnectionState].watchdog.idle = None


def _on_checkin(_: object, entry: ConnectionPoolEntry) -> None:
    if state := entry.info.get(ConnectionState):
        state.watchdog.end_of_use()


def _leave_read_only_server(context: ExceptionContext) -> None:
    """After a failover the address leads to the new writer, but only for new connections."""
    if context.connection and sqlstate(context.original_exception) == READ_ONLY:
        status = driver_of(context.connection).info.parameter_status
        # Otherwise it is the transaction that asked to be read-only, and the server is fine.
        if "on" in (status("in_hot_standby"), status("default_transaction_read_only")):
            context.is_disconnect = True


def _count_full_disk(context: ExceptionContext) -> None:
    """No probe can see this: the server still reads, and takes any write that fits into a page that it has."""
    if sqlstate(context.original_exception) == DISK_FULL:
        _DISK_FULL_ERRORS.inc()
