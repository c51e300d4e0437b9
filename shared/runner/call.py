"""One call of a handler or job, in one real transaction that also holds the record that the work is done.

BEGIN  ->  the code  ->  end_call: clean up, and record  ->  COMMIT

`end_call` is a function in the database, from migration 0005. The hooks at the end of this file tie SQLAlchemy's
events to the call.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, cast

from psycopg import Error as DriverError
from psycopg import IsolationLevel
from sqlalchemy import Connection, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import InvalidRequestError, PendingRollbackError
from sqlalchemy.orm import Session, SessionTransaction
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, as_array, as_json
from ..database.engine import ConnectionState, Driver
from ..database.errors import DISK_FULL, TRANSACTION_ABORTED, is_contention, sqlstate
from ..database.limits import TimeLimits
from ..database.watchdog import Watchdog, hang_up, is_waiting
from ..telemetry.logs import log
from .claims import Claim, Record, Table
from .guard import Guard, refusal
from .places import MustGiveWay
from .session import CallSession
from .stack import traceback_of_waiting
from .verdicts import CannotHandle, Failure, LeaseLost, Paused, RetryLater
from .work_types import KnownTypes

# How often the time of a call is checked.
WATCH_SECONDS = 0.25
# A server that has not ended a cancelled statement by then is silent, which is not the code's fault.
CANCEL_SECONDS = 2

# `end_call` resets every setting, and then restores these: our time limits, and whatever a pooler has set.
_FIRST_SETTINGS = """
SELECT name, setting, false FROM pg_settings WHERE source = 'session' AND NOT starts_with(name, 'transaction_')
UNION ALL SELECT 'role', current_setting('role'), false
"""
_SCHEMA = "SELECT pronamespace::regnamespace::text FROM pg_proc WHERE oid = to_regproc('end_call')"
_END = "SELECT {schema}.end_call(%(is_guarded)s, %(settings)s, %(statement)s, %(ids)s, %(token)s, %(details)s)"
# In a connection's info: that statement with its schema filled in, and the settings that it restores.
_END_CALL = "call.end"

Around = Callable[[AsyncSession, "Call"], AbstractAsyncContextManager[object]]

# Tasks inherit it, so the engine's hooks find the call from any task that its code has started.
_current: ContextVar["Call"] = ContextVar("call")


class CallDatabase(Database):
    """A pool for calls alone. It may overflow, so that code which ignores being cancelled holds up no other call."""

    def __init__(self, url: str, pool_size: int, limits: TimeLimits) -> None:
        # A lock must be given up before the call's time is, or it would use an attempt.
        limits = replace(limits, lock_wait=min(limits.lock_wait, limits.statement / 4))
        super().__init__(url, pool_size, limits, overflow=-1)
        engine = self.engine.sync_engine
        event.listen(engine, "before_cursor_execute", _check_statement, retval=True)
        event.listen(engine, "commit", _record_before_commit)
        event.listen(engine, "rollback", _roll_back_by_closing)
        event.listen(engine, "handle_error", _note_error)

    async def _set_up(self, driver: Driver, info: dict[Any, Any]) -> None:
        await super()._set_up(driver, info)
        settings = await (await driver.execute(_FIRST_SETTINGS)).fetchall()
        settings += [(name, value, True) for name, value in info[ConnectionState].transaction_settings.items()]
        [(schema,)] = await (await driver.execute(_SCHEMA)).fetchall()
        await driver.commit()
        info[_END_CALL] = _END.format(schema=schema), as_json(settings)


class Surroundings(NamedTuple):
    """What all calls of one executor have in common."""

    # For looking at a call from outside.
    observer: Database
    types: KnownTypes
    around: Around | None


class Call:
    """The code's writes commit with the `record`, or nothing of them stays. A connection is taken on first use.

    A service's `around` is given it, and may read `type` and `attempt`. For a list they are its first member's.
    """

    def __init__(
        self,
        claim: Claim[Any],
        record: Record,
        database: CallDatabase,
        short_lock_wait: float | None,
        surroundings: Surroundings,
    ) -> None:
        self.type: str = claim.content.type
        self.attempt = claim.attempts + 1
        self._claim: Claim[Any] | None = claim
        self.session = AsyncSession(
            database.engine,
            sync_session_class=CallSession,
            expire_on_commit=False,
            close_resets_only=False,
            info={**database.session_info, Call: self},
        )
        # What the connection has met. The code may have caught these errors, or raised others in their place.
        self.outage: BaseException | None = None
        self.contention: BaseException | None = None
        self.is_ending = self.is_committed = self._is_discarded = False
        self._database, self._record, self._short_lock_wait = database, record, short_lock_wait
        self._observer, self._types, self._around = surroundings
        self._entered = AsyncExitStack()
        # Set while a checkpoint commits.
        self._checkpoint: Record | None = None
        self._checkpoint_error: BaseException | None = None
        # Of its time limit.
        self._spent = 0.0
        self._look: asyncio.Task[Exception | None] | None = None
        self._was_blocked = False
        self._watchdog: Watchdog | None = None

    @property
    def guard(self) -> Guard | None:
        """The guard of the present transaction, once there is one."""
        return cast(CallSession, self.session.sync_session).guard

    async def make(
        self, code: Callable[[], Awaitable[None]], seconds: float, must_give_way: MustGiveWay
    ) -> Failure | None:
        """Returns the verdict: None if the call has committed."""
        # In a task of its own, so that code which cancels itself is not taken for a shutdown.
        task = asyncio.create_task(self._run(code))
        looked = time.monotonic()
        try:
            while True:
                await asyncio.wait([task], timeout=min(seconds - self._spent, WATCH_SECONDS))
                before, looked = looked, time.monotonic()
                # A longer gap means that the whole process was frozen, which is not the code's fault.
                spent = self._spent = self._spent + min(looked - before, 4 * WATCH_SECONDS)
                if self.is_committed:
                    return await task
                # Ahead of the code's own error, because the server has the same limit and may report it first.
                if spent >= seconds:
                    late = await self._why_late(task, seconds)
                    # A checkpoint may have committed in the meantime.
                    if self._spent >= seconds:
                        return await self._stop(task, late)
                    continue
                if task.done():
                    failure = Failure("raised", asyncio.CancelledError()) if task.cancelled() else task.result()
                    return failure and replace(failure, seconds=spent)
                # A call that queues for one lock after another is free in between, so one look at the end can miss it.
                if seconds - spent <= 2 * self._database.limits.lock_wait and (not self._look or self._look.done()):
                    self._look = asyncio.create_task(self._look_for_lock())
                if await must_give_way(spent):
                    return await self._stop(task, Failure("gave way", TimeoutError("others waited for it"), spent))
        finally:
            task.cancel()
            # A call and its session refer to each other, so they wait for the garbage collector. A payload must not.
            self._claim = None

    async def inside_around(self, code: Callable[[], Awaitable[None]]) -> None:
        if self._around is None:
            await code()
            return
        raised = None
        async with self._entered:
            try:
                await self._enter_around()
                await code()
                await self._leave_around()
            except BaseException as error:
                raised = error
                raise
        # An `around` that swallows an error must not turn half of the work into a success.
        if raised:
            raise raised

    async def _enter_around(self) -> None:
        if self._around:
            await self._entered.enter_async_context(self._around(self.session, self))

    async def _leave_around(self) -> None:
        # The code's last changes are written while whatever `around` has set still holds.
        await self.session.flush()
        await self._entered.aclose()

    async def commit_so_far(self, table: Table, details: object, *, has_advanced: bool) -> None:
        """A checkpoint. What `around` has set ends with the transaction, so it is left and entered again."""
        self._checkpoint = self._record._replace(table=table, details=details)
        try:
            await self._leave_around()
            await self.session.run_sync(self._commit)
            self._spent, self._was_blocked, self.contention = 0.0, False, None
            if has_advanced and self._claim:
                self._claim.open_runs, self._claim.setbacks = 1, 0
            if self.type in self._types.stopped:
                raise Paused("its type was paused")
            await self._enter_around()
        except BaseException as error:
            self._checkpoint_error = error
            raise
        finally:
            self._checkpoint, self.is_ending = None, False

    async def _run(self, code: Callable[[], Awaitable[None]]) -> Failure | None:
        _current.set(self)
        try:
            await code()
            await self.session.run_sync(self._commit)
        except BaseException as error:
            if self.is_committed:
                log.error("an after_commit hook failed, and the commit stands", error)
            failure = None if self.is_committed else self._verdict(error)
            await self.session.run_sync(self._discard)
            return failure
        return None

    def _commit(self, session: Session) -> None:
        assert isinstance(session, CallSession)
        # Code that has caught an outage or a checkpoint's error has not done its work. Nor has code that gave up on
        # a lock, if that was only because we had shortened its wait.
        if error := self.outage or self._checkpoint_error or (self.contention if self._short_lock_wait else None):
            raise error
        if session.has_rolled_back and len(self._record.ids) > 1:
            raise RuntimeError("it rolled back the work of a whole list")
        self.is_ending = True
        session.commit_for_real()
        if not self._checkpoint:
            Session.close(session)

    def note_commit(self, session: CallSession) -> None:
        if self._checkpoint:
            session.start_afresh()
        else:
            self.is_committed = True

    def _discard(self, session: Session) -> None:
        """Throwing the connection away rolls back, and ends whatever else the code has left on it."""
        self._is_discarded = True
        # The session alone would first roll back each savepoint, which can fail or hang.
        if self.guard and not self.guard.connection.closed:
            self.guard.connection.invalidate()
        # This is refused while a task of the code is still connecting. `begin` then throws that connection away.
        with suppress(InvalidRequestError):
            Session.close(session)

    def _verdict(self, error: BaseException) -> Failure:
        if isinstance(error, RetryLater):
            return Failure("postponed", error, retry_after=error.seconds)
        if self.outage or (self.guard and self.guard.driver.broken):
            return Failure("outage", self.outage or error)
        # Code that has recovered from a lock, and then fails for some other reason, is at fault itself.
        has_not_recovered = isinstance(error, PendingRollbackError) or sqlstate(error) == TRANSACTION_ABORTED
        is_still_blocked = self.contention and (has_not_recovered or self._short_lock_wait)
        if is_still_blocked or any(map(is_contention, _causes(error))):
            return Failure("contention", self.contention or error)
        if isinstance(ending := self._checkpoint_error or error, LeaseLost | Paused):
            return Failure("lost" if isinstance(ending, LeaseLost) else "paused", ending)
        if not self.is_ending and self.guard and self.guard.has_ended:
            return Failure("refused", refusal())
        return Failure("refused" if isinstance(error, CannotHandle) else "raised", error)

    async def _why_late(self, task: asyncio.Task[Failure | None], seconds: float) -> Failure:
        """It is the code's own fault only if the database answers, and the call was not held up by a lock."""
        error = await self._look_for_lock()
        # Read after the look, during which the call may have given up on a lock.
        ended = task.result() if task.done() and not task.cancelled() else None
        if ended and ended.kind in ("outage", "contention"):
            return replace(ended, seconds=seconds)
        if error:
            return Failure("outage", error)
        if self._was_blocked:
            return Failure("contention", TimeoutError(f"waits for locks made it take over {seconds:g} s"), seconds)
        where = ended.error.__traceback__ if ended else traceback_of_waiting(task)
        return Failure("timed out", TimeoutError(f"it took longer than {seconds:g} s").with_traceback(where), seconds)

    async def _look_for_lock(self) -> Exception | None:
        """Notes whether the call waits for a lock right now. Returns the error if the database does not answer."""
        # Behind a pooler the process id matches none.
        pid = self.guard.driver.info.backend_pid if self.guard and not self.guard.driver.closed else 0
        try:
            [(is_blocked,)] = await self._observer.query("SELECT pg_blocking_pids(%(pid)s::int) <> '{}'", pid=pid)
        except Exception as error:
            return error
        self._was_blocked |= is_blocked
        return None

    async def _stop(self, task: asyncio.Task[Any], failure: Failure) -> Failure | None:
        """The code may ignore being cancelled, so its connection is cut as well."""
        if self.is_committed:
            return None
        guard, watchdog = self.guard, self._watchdog
        driver = guard and guard.driver
        task.cancel()
        if driver and watchdog and is_waiting(driver):
            await asyncio.wait([task], timeout=CANCEL_SECONDS)
            if is_waiting(driver) or watchdog.has_hung_up:
                failure = Failure("outage", ConnectionError("the database did not answer"))
                await self._database.close()
        if self.is_committed:
            return None
        # After a checkpoint, that connection is back in the pool.
        if driver and guard is self.guard:
            hang_up(driver)
        return failure

    def begin(self, session: CallSession, connection: Connection) -> None:
        """Runs ahead of the code's first statement, and so after any isolation level that the code has asked for."""
        if self._is_discarded:
            connection.invalidate()
            raise RuntimeError("this session's handler or job has ended")
        session.guard, self._watchdog = Guard(connection), connection.info[ConnectionState].watchdog
        if self._short_lock_wait:
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{self._short_lock_wait}s'")
        if session.guard.driver.isolation_level != IsolationLevel.READ_COMMITTED:
            # At a stricter level, a renewal of the lease would make the record fail, for every call that lasts so long.
            # This lock keeps renewals and other replicas off the rows, and still lets a job be cancelled.
            statement = f"SELECT FROM {self._record.table.name} WHERE id = ANY (%(ids)s::uuid[]) FOR KEY SHARE"
            connection.exec_driver_sql(statement, {"ids": as_array(self._record.ids)})

    def end(self, connection: Connection) -> None:
        """Runs after the session's last flush and its hooks, straight before the COMMIT."""
        if not (self.is_ending and self.guard):
            raise refusal()
        (end_call, settings), record = connection.info[_END_CALL], self._checkpoint or self._record
        parameters = {
            "is_guarded": self.guard.is_declared,
            "settings": settings,
            "statement": record.table.finish,
            "ids": as_array(record.ids),
            "token": record.token,
            "details": as_json(record.details),
        }
        if connection.exec_driver_sql(end_call, parameters).scalar() != len(record.ids):
            raise LeaseLost


def _causes(error: BaseException | None) -> list[BaseException]:
    """The error, and those that led to it."""
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    return found


def _guard_of(connection: Connection) -> Guard | None:
    """None for a second connection that the code has opened, which is its own affair."""
    call = _current.get(None)
    return call.guard if call and call.guard and call.guard.connection is connection else None


@event.listens_for(CallSession, "after_begin")
def _begin(session: CallSession, transaction: SessionTransaction, connection: Connection) -> None:
    if transaction.parent is None:
        session.info[Call].begin(session, connection)


@event.listens_for(CallSession, "after_commit")
def _note_commit(session: Session) -> None:
    if not session.in_nested_transaction():
        session.info[Call].note_commit(session)


def _record_before_commit(connection: Connection) -> None:
    if _guard_of(connection):
        _current.get().end(connection)


def _roll_back_by_closing(connection: Connection) -> None:
    """A connection goes back to the pool only after `end_call` has cleaned it."""
    if not connection.closed:
        connection.invalidate()


def _check_statement(connection: Connection, _: object, statement: str, parameters: object, *__: object) -> object:
    guard = _guard_of(connection)
    return guard.check(statement, bool(parameters)) if guard else statement, parameters


def _note_error(context: ExceptionContext) -> None:
    call, error = _current.get(None), context.original_exception
    if not call or not isinstance(error, DriverError):
        return
    # The SQLSTATE alone does not tell an outage, as a statement can run out of memory by its own fault.
    # So it is one if connecting has failed, the connection is gone, or the disk is full.
    if context.connection is None or context.is_disconnect or sqlstate(error) == DISK_FULL:
        call.outage = call.outage or error
    elif is_contention(error):
        call.contention = error
