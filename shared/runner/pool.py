"""The one pool of all calls, and the hooks that tie SQLAlchemy's events to the call that is running."""

from typing import Any

from psycopg import Error as DriverError
from sqlalchemy import Connection, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import AsyncAdaptedQueuePool, ConnectionPoolEntry, PoolProxiedConnection

from ..database import Database
from ..database.engine import Driver
from ..database.errors import DISK_FULL, is_contention, sqlstate
from .call import Call, FirstSettings, current
from .guard import IS_CLEAN, Guard
from .session import CallSession
from .turns import Turns

_FIRST_SETTINGS = """
SELECT pronamespace::regnamespace::text, (
    SELECT json_agg(json_build_array(name, setting, false)) FROM (
        SELECT name, setting FROM pg_settings WHERE source = 'session' AND NOT starts_with(name, 'transaction_')
        UNION ALL SELECT 'role', current_setting('role')) AS first)
FROM pg_proc WHERE oid = to_regproc('end_call')
"""


class _TakingTurns(AsyncAdaptedQueuePool):
    # SQLAlchemy names a pool's logger for its module, and this one's lines belong with those of any other pool.
    __module__ = AsyncAdaptedQueuePool.__module__

    def connect(self) -> PoolProxiedConnection:
        call = current.get(None)
        return call.connect(super().connect) if call else super().connect()


class WorkPool(Database):
    """The turns bound it. It may overflow, for a second connection that the code opens for itself."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size, max_overflow=-1, poolclass=_TakingTurns)
        self.turns = Turns(size)
        engine = self.engine.sync_engine
        event.listen(engine, "before_cursor_execute", _check_statement, retval=True)
        event.listen(engine, "commit", _record_before_commit)
        event.listen(engine, "rollback", _clean_before_rollback)
        event.listen(engine, "checkin", _close_unless_clean)
        event.listen(engine, "handle_error", _note_error)

    async def _set_up(self, driver: Driver, info: dict[Any, Any]) -> None:
        await super()._set_up(driver, info)
        [row] = await (await driver.execute(_FIRST_SETTINGS)).fetchall()
        await driver.commit()
        info[FirstSettings] = FirstSettings._make(row)


def _guard_of(connection: Connection) -> Guard | None:
    """None for a second connection that the code has opened, which is its own affair."""
    call = current.get(None)
    return call.guard if call and call.guard and call.guard.connection is connection else None


# Ahead of the hook that sets the time limits, as the server may go silent during that statement too.
@event.listens_for(CallSession, "after_begin", insert=True)
def _begin(session: CallSession, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.parent is None:
        session.info[Call].begin(connection)


@event.listens_for(CallSession, "after_transaction_end")
def _note_rollback(session: CallSession, transaction: SessionTransaction) -> None:
    """The call commits last of all, so whatever has ended its transaction before that was a rollback."""
    session.has_rolled_back |= transaction.parent is None


@event.listens_for(CallSession, "after_commit")
def _note_commit(session: Session) -> None:
    if not session.in_nested_transaction():
        session.info[Call].note_commit()


def _record_before_commit(connection: Connection) -> None:
    if guard := _guard_of(connection):
        current.get().record(guard)


def _clean_before_rollback(connection: Connection) -> None:
    if guard := _guard_of(connection):
        guard.roll_back()


def _close_unless_clean(_: object, entry: ConnectionPoolEntry) -> None:
    if not entry.info.pop(IS_CLEAN, False) and entry.driver_connection:
        entry.driver_connection.pgconn.finish()


def _check_statement(connection: Connection, _: object, statement: str, parameters: object, *__: object) -> object:
    guard = _guard_of(connection)
    return guard.check(statement, bool(parameters) and "%" in statement) if guard else statement, parameters


def _note_error(context: ExceptionContext) -> None:
    if not (call := current.get(None)):
        return
    # The SQLSTATE alone does not tell an outage, as a statement can run out of memory by its own fault.
    # So it is one if connecting has failed, the disk is full, or the connection is gone, even while being cancelled.
    error = context.original_exception
    is_lost = isinstance(error, DriverError) and (context.connection is None or context.is_disconnect)
    if is_lost or sqlstate(error) == DISK_FULL or (call.guard and call.guard.driver.broken):
        call.outage = call.outage or error
    elif is_contention(error):
        call.contention = error
