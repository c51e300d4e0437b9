"""CDC mode: the transaction log tells the relay which lanes have new events, in place of polling."""

import asyncio
from contextlib import suppress
from typing import Any, Literal

import psycopg
from psycopg.conninfo import make_conninfo

from ..database import Database
from ..database.limits import CLIENT_CHECK_SECONDS
from ..database.watchdog import Watchdog
from ..runner.waiting import wait_for
from ..telemetry.logs import log
from .backlog import Backlog
from .models import lane_of
from .replication import STREAM_SILENCE_SECONDS, ReplicationStream, inserted_columns

# How soon a standby takes over the stream.
STREAM_STANDBY_SECONDS = 1
# The reader may be cut off from the broker, and then only a standby can publish.
STREAM_STANDBY_SWEEP_SECONDS = 10
# How soon a corrected server setting is noticed.
STREAM_MISCONFIGURED_SECONDS = 10
LEAST_POSTGRESQL = 15
MAX_NAMED_INSERTS = 100

StreamState = Literal["connecting", "streaming", "standby", "misconfigured"]

# Slot names are shared by every database of a server.
_SLOT_NAME = "'outbox_' || (SELECT oid FROM pg_database WHERE datname = current_database())"
_CREATE_PUBLICATION = (
    "CREATE PUBLICATION outbox FOR TABLE outbox_messages (id, subject, sequence) WITH (publish = 'insert')"
)
_READINESS = f"""
SELECT {_SLOT_NAME}, current_setting('server_version_num')::int / 10000, current_setting('wal_level'),
    quote_ident(current_user), EXISTS (SELECT FROM pg_publication WHERE pubname = 'outbox'),
    EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {_SLOT_NAME})
"""
_LAG = f"""
SELECT pg_wal_lsn_diff(pg_current_wal_lsn(), confirmed_flush_lsn)::bigint
FROM pg_replication_slots WHERE slot_name = {_SLOT_NAME}
"""


class Misconfigured(Exception):
    """The message says what to change."""


async def lag_bytes(database: Database) -> int | None:
    """How far the reader, on whichever replica, is behind the log. None while nobody streams."""
    rows = await database.query(_LAG)
    return rows[0][0] if rows else None


class ChangeStream:
    """Hints the backlog of each insert. No guarantee rests on it: while it cannot stream, the relay polls.

    The slot is temporary, so it cannot outlive its reader, and its name elects the one reader.
    """

    def __init__(self, database: Database, backlog: Backlog) -> None:
        self.state: StreamState = "connecting"
        self.advice: str | None = None
        self._database = database
        self._backlog = backlog

    async def run(self, stop: asyncio.Event) -> None:
        try:
            await self._stream_or_stand_by(stop)
        except Misconfigured as error:
            if str(error) != self.advice:
                log.error(f"CDC cannot start, so the relay polls. {error}", error)
            self._enter("misconfigured", str(error))
            await wait_for(stop, STREAM_MISCONFIGURED_SECONDS)
        except Exception:
            self._enter("connecting")
            raise

    def _enter(self, state: StreamState, advice: str | None = None) -> None:
        if state != self.state:
            log.info("change stream", state=state)
            # Whatever committed while nobody streamed is only in the table.
            self._backlog.sweep_within(0)
        self.state, self.advice = state, advice
        self._backlog.streamed = state in ("streaming", "standby")

    async def _stream_or_stand_by(self, stop: asyncio.Event) -> None:
        [(slot, version, wal_level, role, published, taken)] = await self._database.query(_READINESS)
        if version < LEAST_POSTGRESQL:
            raise Misconfigured(f"It needs PostgreSQL {LEAST_POSTGRESQL} or later, and this is {version}.")
        if wal_level != "logical":
            raise Misconfigured(f"Set wal_level = logical (it is {wal_level}) and restart PostgreSQL.")
        if taken:
            self._enter("standby")
            self._backlog.sweep_within(STREAM_STANDBY_SWEEP_SECONDS)
            await wait_for(stop, STREAM_STANDBY_SECONDS)
            return
        if self.state != "misconfigured":
            self._enter("connecting")
        async with await self._connect(role) as connection:
            watchdog = Watchdog(connection, self._database.limits.silence)
            with suppress(psycopg.errors.DuplicateObject, psycopg.errors.UniqueViolation):
                if not published:
                    await self._create_publication(connection)
                await self._create_slot(connection, slot)
                # The stream has its own limit on silence.
                watchdog.start_again(is_stream=True)
                await self._follow(connection, slot, stop)

    async def _connect(self, role: str) -> psycopg.AsyncConnection[Any]:
        options = make_conninfo(self._database.connection_string, replication="database")
        try:
            return await psycopg.AsyncConnection.connect(
                options, autocommit=True, prepare_threshold=None, client_encoding="utf8"
            )
        except psycopg.OperationalError as error:
            # An error while connecting carries no SQLSTATE.
            if "replication" in str(error).lower().partition("fatal")[2]:
                raise Misconfigured(
                    f"The role may not replicate. Run ALTER ROLE {role} REPLICATION, allow it in pg_hba.conf,"
                    " and connect to PostgreSQL directly rather than through a pooler."
                ) from None
            if "max_wal_senders" in str(error):
                raise Misconfigured("Raise max_wal_senders: none is free.") from None
            raise

    async def _create_publication(self, connection: psycopg.AsyncConnection[Any]) -> None:
        try:
            await connection.execute(_CREATE_PUBLICATION)
        except psycopg.errors.InsufficientPrivilege:
            raise Misconfigured(f"As the owner of the database, run: {_CREATE_PUBLICATION}") from None

    async def _create_slot(self, connection: psycopg.AsyncConnection[Any], slot: str) -> None:
        # The server drops a frozen reader, and with it the slot, so that a standby can take over.
        # This connection is never pooled, so a SET stays with it.
        await connection.execute(f"SET wal_sender_timeout = '{STREAM_SILENCE_SECONDS}s'")
        with suppress(psycopg.errors.InvalidParameterValue):  # A server on Windows cannot check.
            await connection.execute(f"SET client_connection_check_interval = '{CLIENT_CHECK_SECONDS}s'")
        try:
            await connection.execute(f"CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'nothing')")
        except psycopg.errors.ConfigurationLimitExceeded:
            raise Misconfigured("Raise max_replication_slots: none is free.") from None

    async def _follow(self, connection: psycopg.AsyncConnection[Any], slot: str, stop: asyncio.Event) -> None:
        command = (
            f"START_REPLICATION SLOT {slot} LOGICAL 0/0"
            " (proto_version '1', publication_names 'outbox', messages 'true')"
        )
        try:
            async for messages in ReplicationStream(connection).follow(command):
                if stop.is_set():
                    return
                self._enter("streaming")
                inserts = [message for message in messages if message.startswith(b"I")]
                if len(inserts) > MAX_NAMED_INSERTS:
                    # A sweep finds this many for less. It is repeated, in case they are not visible yet.
                    self._backlog.missed()
                    self._backlog.sweep_within(0)
                elif inserts:
                    rows = map(inserted_columns, inserts)
                    self._backlog.hint(lane_of(id_, subject or "", number) for id_, subject, number in rows)
                if any(message.startswith(b"M") and b"outbox\0" in message for message in messages):
                    self._backlog.sweep_within(0)
        finally:
            # Leaving the connection's own block would send a COMMIT or ROLLBACK, which a stream cannot take.
            await connection.close()
