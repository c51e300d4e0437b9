"""A service's connection pool, with a bound on every wait."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, cast

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from pydantic_core import from_json, to_json
from sqlalchemy import Connection, Row, event
from sqlalchemy import exc as sqlalchemy_errors
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import SessionTransaction
from sqlmodel import Session
from sqlmodel.ext.asyncio.session import AsyncSession

from shared.connection import PooledConnection

# Each limit is longer than the one before, so the error that arrives names the real cause.
# The connection's own limit on silence lies between the last two.
LOCK_WAIT_SECONDS = 2.0
STATEMENT_SECONDS = 5
IDLE_IN_TRANSACTION_SECONDS = 10
# With the silence limit, these keep an HTTP request's 503 within ten seconds.
POOL_WAIT_SECONDS = 3
CONNECT_SECONDS = 3
CLIENT_CHECK_SECONDS = 1

# In a session's info: it only reads, so each statement runs by itself, with no transaction to end.
FOR_READING = "database.for_reading"

Rows = Sequence[Row[*tuple[Any, ...]]]


def connection_string(url: str) -> str:
    """The URL, with a connection timeout unless it sets its own."""
    return make_conninfo(url, connect_timeout=conninfo_to_dict(url).get("connect_timeout", CONNECT_SECONDS))


class ServiceSession(Session):
    """The session class that the transaction hooks listen on."""


@event.listens_for(ServiceSession, "after_begin")
def _begin(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    # Connections are in autocommit mode so that BEGIN is ours to send, with the limits and the first statement.
    # SET LOCAL, unlike a connection option, passes through PgBouncer.
    if not transaction.nested and not session.info.get(FOR_READING):
        defer(
            connection,
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = '{session.info['lock_wait']}s';"
            f"SET LOCAL statement_timeout = '{STATEMENT_SECONDS}s';"
            f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_IN_TRANSACTION_SECONDS}s'",
        )


@event.listens_for(ServiceSession, "before_flush")
@event.listens_for(ServiceSession, "before_commit")
def _refuse_write_without_transaction(session: Session, *_: object) -> None:
    if session.info.get(FOR_READING):
        raise RuntimeError("the session of a GET route only reads; to write, open runtime.database.session()")


class Database:
    def __init__(self, url: str, pool_size: int) -> None:
        self.connection_string = connection_string(url)
        # Copied into the `info` of every session.
        self.session_info: dict[str, Any] = {}
        self._engine = create_async_engine(
            "postgresql+psycopg://",
            async_creator=self._connect,
            isolation_level="AUTOCOMMIT",
            pool_size=pool_size,
            max_overflow=0,
            pool_timeout=POOL_WAIT_SECONDS,
            hide_parameters=True,
            use_native_hstore=False,
            json_serializer=to_json,
            json_deserializer=from_json,
        )

    async def _connect(self) -> PooledConnection:
        connection = await PooledConnection.connect(self.connection_string, autocommit=True, client_encoding="utf8")
        # The server gives up a statement, and its locks, when this process dies or stops reading.
        await connection.execute(
            f"SET client_connection_check_interval = '{CLIENT_CHECK_SECONDS}s';"
            f"SET tcp_user_timeout = '{IDLE_IN_TRANSACTION_SECONDS}s'"
        )
        return connection

    def session(self, lock_wait: float = LOCK_WAIT_SECONDS, *, for_reading: bool = False) -> AsyncSession:
        return AsyncSession(
            self._engine,
            sync_session_class=ServiceSession,
            expire_on_commit=False,
            info={**self.session_info, "lock_wait": lock_wait, FOR_READING: for_reading},
        )

    async def query(self, statement: str, **parameters: object) -> Rows:
        """Runs one statement that commits by itself, so no lock outlives it."""
        async with self._engine.connect() as connection:
            result = await connection.exec_driver_sql(statement, parameters)
            return result.all() if result.returns_rows else []

    @asynccontextmanager
    async def long_transaction(self) -> AsyncIterator[psycopg.AsyncConnection[Any]]:
        """A connection outside the pool and its limits, for repairs that may touch millions of rows."""
        async with await psycopg.AsyncConnection.connect(self.connection_string) as connection:
            await connection.execute(
                "SET LOCAL lock_timeout = '5s'; SET LOCAL statement_timeout = '10min';"
                f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_IN_TRANSACTION_SECONDS}s'"
            )
            yield connection

    async def close(self) -> None:
        await self._engine.dispose()


async def execute(session: AsyncSession, statement: str, **parameters: object) -> Rows:
    """Runs plain SQL, with %(name)s parameters, in the session's transaction."""
    connection = await session.connection()
    result = await connection.exec_driver_sql(statement, parameters)
    return result.all() if result.returns_rows else []


def defer(connection: Connection, statement: str, **parameters: object) -> None:
    """Runs the statement ahead of the transaction's next one, or of its commit, which is where an error shows."""
    cast(PooledConnection, connection.connection.driver_connection).defer(statement, parameters or None)


async def write_rows(session: AsyncSession, statement: str, rows: Sequence[object]) -> None:
    """Defers a statement that takes its rows as %(rows)s. With no rows there is nothing to do."""
    if rows and (connection := (await session.connection()).sync_connection):
        defer(connection, statement, rows=as_json(rows))


def as_json(rows: object) -> str:
    """Many rows as one parameter, which is far cheaper than a parameter for each value."""
    return to_json(rows).decode()


def _driver_error(error: BaseException) -> psycopg.Error | None:
    cause = error.orig if isinstance(error, sqlalchemy_errors.DBAPIError) else error
    return cause if isinstance(cause, psycopg.Error) else None


def sqlstate(error: BaseException) -> str | None:
    cause = _driver_error(error)
    return cause.sqlstate if cause else None


def is_contention(error: BaseException) -> bool:
    """A lock wait that timed out, a deadlock or a serialization failure."""
    return sqlstate(error) in ("55P03", "40P01", "40001")


def is_outage(error: BaseException) -> bool:
    """The database is unreachable, out of resources, shutting down or read-only."""
    if state := sqlstate(error):
        return state.startswith(("08", "53", "57P", "58", "25P03", "25006"))
    return isinstance(error, sqlalchemy_errors.TimeoutError) or isinstance(
        _driver_error(error), psycopg.OperationalError | psycopg.InterfaceError
    )
