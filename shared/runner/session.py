"""The session of a handler or job. It is an ordinary one, except that its code cannot really commit."""

from types import TracebackType
from typing import Any, Self

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection
from sqlalchemy.orm import SessionTransaction

from ..database import staging
from ..database.engine import PlainAsyncSession, ServiceSession, connections_in_use
from ..database.sql import connection_of
from .guard import Guard


class CallSession(ServiceSession):
    """`begin`, `commit` and `rollback` are local to the call, so that a route and a handler can share a function.

    A local commit starts a savepoint, to which a later rollback returns. Code that never commits makes none.
    """

    guard: Guard | None = None
    has_rolled_back = False
    _savepoint: SessionTransaction | None = None
    _is_in_block = False

    def connection(self, bind_arguments: Any = None, execution_options: Any = None) -> Connection:
        connection = self.unguarded_connection(bind_arguments, execution_options)
        if self.guard:
            self.guard.expose()
        return connection

    def unguarded_connection(self, bind_arguments: Any = None, execution_options: Any = None) -> Connection:
        level = (execution_options or {}).get("isolation_level")
        if level and self.guard and not self.guard.connection.closed:
            # After a local commit SQLAlchemy would only warn, and the code would go on at the wrong level.
            if level != self.guard.connection.get_execution_options().get("isolation_level", "READ COMMITTED"):
                raise RuntimeError("a handler or job is one transaction: choose its isolation level before all else")
            execution_options = None
        return super().connection(bind_arguments, execution_options)

    def begin(self, nested: bool = False) -> Any:
        if nested or self._is_in_block or self.get_nested_transaction() is not self._savepoint:
            return super().begin(nested=True)
        if self.in_transaction():
            # So that a rollback of the block undoes the block alone.
            self.commit()
        else:
            super().begin()
        self._is_in_block = True
        return _Block(self)

    def commit(self) -> None:
        self._release_savepoint()
        self._savepoint, self._is_in_block = super().begin(nested=True), False

    def rollback(self) -> None:
        self.undo_block()
        self.has_rolled_back = True

    def undo_block(self) -> None:
        """Returns to the last local commit. A block begins with one, so it undoes nothing but its own work."""
        self._is_in_block, had_rolled_back = False, self.has_rolled_back
        if self._savepoint:
            self._savepoint.rollback()
            self._savepoint = super().begin(nested=True)
        else:
            super().rollback()
        self.has_rolled_back = had_rolled_back

    def close(self) -> None:
        """`async with session:` must not silently undo what the code has done."""

    reset = close

    def commit_for_real(self) -> None:
        if self._savepoint:
            self._release_savepoint()
        # Code that never used the database still needs a transaction, for the record that it is done.
        connection_of(self)
        super().commit()

    def start_afresh(self) -> None:
        """After a real commit. A job's next statement begins another transaction, at the same isolation level."""
        assert self.guard
        connection = self.guard.connection
        engine, level = connection.engine, connection.get_execution_options().get("isolation_level")
        if level != engine.get_execution_options().get("isolation_level"):
            self.bind = engine.execution_options(isolation_level=level)
        self.guard, self._savepoint, self._is_in_block = None, None, False

    def _release_savepoint(self) -> None:
        """Each savepoint that stayed open would keep a lock, and committing row by row would use them all up."""
        while (inner := self.get_nested_transaction()) and inner is not self._savepoint:
            inner.commit()
        if not self.is_active:
            # A flush has failed, and the code has not rolled back. Any use of the session raises that.
            connection_of(self)
        self.flush()
        staging.send(self)
        if self._savepoint:
            # Released on the connection, because the session would fire its `after_commit` hooks for it.
            for connection in connections_in_use(self):
                if savepoint := connection.get_nested_transaction():
                    savepoint.commit()
            self._savepoint.close()


class AsyncCallSession(PlainAsyncSession):
    sync_session_class = CallSession
    sync_session: CallSession

    async def connection(self, bind_arguments: Any = None, execution_options: Any = None, **_: Any) -> AsyncConnection:
        """This is how an isolation level is chosen, so it must not yet take the snapshot, as the guard would."""
        connection = await self.run_sync(CallSession.unguarded_connection, bind_arguments, execution_options)  # type: ignore[arg-type]
        return _CallConnection(self.sync_session.guard, self.bind, connection)


class _CallConnection(AsyncConnection):
    """Tells the guard of each way to the driver."""

    def __init__(self, guard: Guard | None, engine: Any, connection: Connection) -> None:
        super().__init__(engine, connection)
        self._guard = guard

    async def run_sync(self, fn: Any, *arg: Any, **kw: Any) -> Any:
        if guard := self._guard:
            await super().run_sync(lambda _: guard.expose())
        return await super().run_sync(fn, *arg, **kw)

    async def get_raw_connection(self) -> Any:
        return await self.run_sync(lambda connection: connection.connection)


class _Block:
    """What `session.begin()` gives in a call: a local commit at its end, or a local rollback after an error."""

    is_active = True

    def __init__(self, session: CallSession) -> None:
        self.commit, self.rollback = session.commit, session.undo_block

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None:
            return self.rollback()
        try:
            return self.commit()
        except BaseException:
            self.rollback()
            raise
