"""One call of a handler or job: a deadline, a function and one result.

BEGIN  ->  the code  ->  end_call: clean up, and record that the work is done  ->  COMMIT

`end_call` is a function in the database, from migration 0005. pool.py ties SQLAlchemy's events to the call.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import ContextVar
from traceback import walk_tb
from typing import Any, NamedTuple

from sqlalchemy import Connection
from sqlalchemy.exc import InvalidRequestError, PendingRollbackError
from sqlalchemy.orm import Session
from sqlalchemy.pool import PoolProxiedConnection
from sqlalchemy.util import await_only
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, as_array, as_json
from ..database.errors import TRANSACTION_ABORTED, is_contention, sqlstate
from ..database.limits import TimeLimits
from ..database.watchdog import hang_up, is_waiting
from ..telemetry.logs import log
from .claims import Claim, Table
from .guard import Guard, refusal
from .session import AsyncCallSession
from .turns import Turns
from .verdicts import CannotHandle, Failure, HandBack, RetryLater

# A timer that is late by this much shows that the whole process was frozen, which is not the code's time.
FROZEN_SECONDS = 0.5
# Cancelled code has this long to end. A server that has not ended its statement by then is silent.
CANCEL_SECONDS = 2

Around = Callable[[AsyncSession, "Call"], AbstractAsyncContextManager[object]]

# Tasks inherit it, so the pool's hooks find the call from any task that its code has started.
current: ContextVar["Call"] = ContextVar("call")


class FirstSettings(NamedTuple):
    """What a connection was like when it was opened. Kept in its `info`, under this class."""

    schema: str
    # `end_call` resets every setting, and then restores these. A pooler may have set some.
    settings: list[object]


class Call:
    """The code's writes commit with the record that it is done, or nothing of them stays.

    A service's `around` is given it, and may read `type` and `attempt`. For a list they are its first member's.
    """

    def __init__(
        self, claimed: Sequence[Claim[Any]], table: Table, pool: Database, turns: Turns, around: Around | None
    ) -> None:
        first = claimed[0]
        self.type, self.attempt = first.type, first.attempts + 1
        self._work, self._token, self._ids = first.work, first.token, [claim.id for claim in claimed]
        self._table, self._pool, self._turns, self._around = table, pool, turns, around
        info: dict[Any, Any] = {**pool.session_info, Call: self, TimeLimits: self._work.time_limits}
        self.session = AsyncCallSession(pool.engine, expire_on_commit=False, close_resets_only=False, info=info)
        self._entered = AsyncExitStack()
        self._turn: asyncio.Event | None = None
        self._deadline = time.monotonic() + self._work.seconds
        self._connecting_since: float | None = None
        # Set while the call commits: the statement that is its record, and that statement's details.
        self._ending: tuple[str, object] | None = None
        self._is_done = self._is_over = False
        # What it has met on the way. The code may have caught these errors, or raised others in their place.
        self.outage: BaseException | None = None
        self.contention: BaseException | None = None
        self._fatal_error: BaseException | None = None

    @property
    def guard(self) -> Guard | None:
        """The guard of the present transaction, while the call has a connection."""
        guard = self.session.sync_session.guard
        return guard if guard and not guard.connection.closed else None

    async def make(self, code: Callable[[], Awaitable[None]]) -> Failure | None:
        """Returns the verdict: None if the call has committed."""
        # In a task of its own, so that code which cancels itself is not taken for a shutdown.
        task = asyncio.create_task(self._run(code))
        try:
            while not task.done() and (left := self._deadline - (self._connecting_since or time.monotonic())) > 0:
                expected = time.monotonic() + (step := min(left, FROZEN_SECONDS))
                await asyncio.wait([task], timeout=step)
                if (late := time.monotonic() - expected) > FROZEN_SECONDS:
                    self._deadline += late
            if task.done():
                failure = Failure("raised", asyncio.CancelledError()) if task.cancelled() else task.result()
            else:
                failure = await self._stop(task)
            return None if self._is_done else failure
        finally:
            self._is_over = True
            task.cancel()
            self._end_turn()

    async def _run(self, code: Callable[[], Awaitable[None]]) -> Failure | None:
        current.set(self)
        try:
            await code()
            await self._commit(self._table.finish)
        except BaseException as error:
            if self._is_done:
                log.error("an after_commit hook failed, and the commit stands", error)
            return self._verdict(error)
        finally:
            await self.session.run_sync(self._close)
        return None

    async def _commit(self, record: str, details: object = None) -> None:
        # Code that has caught an outage, a time-out or a checkpoint's error has not done its work.
        if error := self.outage or self._fatal_error:
            raise error
        if self.session.sync_session.has_rolled_back and len(self._ids) > 1:
            raise RuntimeError("it rolled back the work of a whole list")
        self._ending = record, details
        try:
            await self.session.run_sync(lambda _: self.session.sync_session.commit_for_real())
        finally:
            self._ending = None

    def _close(self, session: Session) -> None:
        if guard := self.guard:
            # The session alone would first roll back each savepoint, which can fail or hang.
            guard.roll_back()
            guard.connection.rollback()
        # This is refused while a task of the code is still connecting. `begin` then throws that connection away.
        with suppress(InvalidRequestError):
            Session.close(session)
            # Otherwise the two would keep each other, and the payload, until the garbage collector comes.
            del session.info[Call]

    def _verdict(self, error: BaseException) -> Failure:
        if isinstance(error, RetryLater):
            return Failure("postponed", error, error.seconds)
        if self.outage or (self.guard and self.guard.driver.broken):
            return Failure("outage", self.outage or error)
        if isinstance(ending := self._fatal_error or error, HandBack):
            return Failure("handed back", ending)
        if self.guard and self.guard.has_ended:
            error = refusal()
        if isinstance(error, CannotHandle):
            return Failure("refused", error)
        # Code that has recovered from a lock, and then fails for some other reason, is at fault itself.
        has_not_recovered = isinstance(error, PendingRollbackError) or sqlstate(error) == TRANSACTION_ABORTED
        if (self.contention and has_not_recovered) or any(map(is_contention, _causes(error))):
            return Failure("contention", self.contention or error)
        return Failure("raised", error)

    async def _stop(self, task: asyncio.Task[Failure | None]) -> Failure:
        """Its time is up. The code may ignore being cancelled, so its connection is cut as well."""
        late = self._fatal_error = TimeoutError(f"it took longer than {self._work.seconds:g} s")
        guard = self.guard
        task.cancel()
        await asyncio.wait([task], timeout=CANCEL_SECONDS)
        is_silent = (guard and guard.state.watchdog.has_hung_up) or (self.guard and is_waiting(self.guard.driver))
        if self.guard:
            hang_up(self.guard.driver)
        if is_silent or self.outage:
            await self._pool.close()
            return Failure("outage", ConnectionError("the database did not answer"))
        if task.done() and not task.cancelled() and (cancelled := task.result()):
            late.with_traceback(cancelled.error.__traceback__)
            late.args = (f"{late}, and was at {_last_line_in(late, self._work.function.__module__)}",)
        return Failure("timed out", late)

    # A service's `around`.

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
            if self.session.in_transaction():
                # A local commit, so that the code's own rollback goes back no further than this.
                await self.session.commit()

    async def _leave_around(self) -> None:
        # The code's last changes are written while whatever `around` has set still holds.
        await self.session.flush()
        await self._entered.aclose()

    async def checkpoint(self, record: str, details: object, afterwards: Callable[[], None]) -> None:
        """Really commits. What `around` has set ends with the transaction, so it is left and entered again."""
        try:
            await self._leave_around()
            await self._commit(record, details)
            self._end_turn()
            self._deadline, self.contention = time.monotonic() + self._work.seconds, None
            afterwards()
            await self._enter_around()
        except BaseException as error:
            self._fatal_error = error
            raise

    # What the pool's hooks call, in the order of a transaction.

    def connect(self, connect: Callable[[], PoolProxiedConnection]) -> PoolProxiedConnection:
        """Waits for the call's turn. Neither that nor connecting counts as its time."""
        if self._is_over:
            return connect()
        since = self._connecting_since = time.monotonic()
        self._turn = self._turn or self._turns.ask(self._work)
        try:
            await_only(self._turn.wait())
            return connect()
        finally:
            self._deadline += time.monotonic() - since
            self._connecting_since = None

    def begin(self, connection: Connection) -> None:
        if self._is_over:
            connection.invalidate()
            raise RuntimeError("this session's handler or job has ended")
        table = f"{connection.info[FirstSettings].schema}.{self._table.name}"
        self.session.sync_session.guard = Guard(connection, table, self._ids)

    def record(self, guard: Guard) -> None:
        """Runs after the session's last flush and its hooks, straight before the COMMIT."""
        if not self._ending:
            raise refusal()
        guard.stand_down()
        (schema, settings), state = guard.connection.info[FirstSettings], guard.state
        # Its time limits stay on a direct connection, as the next call is likely to have the same.
        limits = [(name, value, not state.is_direct) for name, value in state.settings(self._work.time_limits).items()]
        statement, details = self._ending
        values = guard.is_declared, as_json(settings + limits), statement, as_array(self._ids), self._token
        end_call = f"SELECT {schema}.end_call(%s, %s, %s, %s, %s, %s)"
        if guard.connection.exec_driver_sql(end_call, (*values, as_json(details))).scalar() != len(self._ids):
            raise HandBack("it was cancelled, repaired or taken over while it ran")

    def note_commit(self) -> None:
        assert self.guard
        self.guard.state.keep(self._work.time_limits)
        self.guard.note_clean()
        self._is_done = self._ending == (self._table.finish, None)
        self.session.sync_session.start_afresh()

    def _end_turn(self) -> None:
        if self._turn:
            self._turns.end(self._work, self._turn)
            self._turn = None


def _last_line_in(error: BaseException, module: str) -> str:
    """The innermost line that belongs to this module's top package, and so not to a library."""
    package, found = module.partition(".")[0], "its end"
    for frame, line in walk_tb(error.__traceback__):
        if (name := frame.f_globals.get("__name__", "")).partition(".")[0] == package:
            found = f"line {line} of {name}, in {frame.f_code.co_name}"
    return found


def _causes(error: BaseException | None) -> list[BaseException]:
    """The error, and those that led to it."""
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    return found
