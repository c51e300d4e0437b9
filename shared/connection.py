"""The PostgreSQL connection beneath the pool: it never waits for ever, and it saves round trips."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import psycopg

SILENCE_SECONDS = 6


class ImpatientConnection(psycopg.AsyncConnection[Any]):
    """Hangs up on a silent server. Cancelling a query is no way out: it waits on the same silence."""

    async def wait(self, *args: Any, **kwargs: Any) -> Any:
        timer = asyncio.get_running_loop().call_later(SILENCE_SECONDS, self._hang_up)
        try:
            return await super().wait(*args, **kwargs)
        finally:
            timer.cancel()

    def _hang_up(self) -> None:
        with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(self.fileno())) as stream:
            stream.shutdown(socket.SHUT_RDWR)


class PooledConnection(ImpatientConnection):
    """A statement whose answer nobody needs travels with the next one, or with the COMMIT.

    That halves a short transaction's round trips. The server still runs every statement, in order.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cursor_factory = _Cursor
        self.deferred: list[str] = []

    def defer(self, statement: str, parameters: Any = None) -> None:
        self.deferred.append(_Cursor(self).mogrify(statement, parameters))

    async def commit(self) -> None:
        try:
            await (self.execute("COMMIT") if self.deferred else super().commit())
        except psycopg.Error:
            # A statement before the COMMIT failed, which leaves the transaction open.
            with suppress(psycopg.Error):
                await self.rollback()
            raise

    async def rollback(self) -> None:
        self.deferred.clear()
        await super().rollback()


class _Cursor(psycopg.AsyncClientCursor[Any]):
    """The driver quotes the parameters, because only plain text can hold several statements.

    So nothing is prepared, which suits PgBouncer, and no plan made for an empty queue table meets a full one.
    """

    _conn: PooledConnection

    async def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        if not self._conn.deferred:
            return await super().execute(query, params, **options)
        statements = [*self._conn.deferred, self.mogrify(query, params)]
        self._conn.deferred.clear()
        await super().execute("\n;".join(statements), **options)
        return await self.set_result(-1)

    # These cannot carry other statements, and must not overtake them.

    async def executemany(self, *args: Any, **options: Any) -> None:
        await self._catch_up()
        await super().executemany(*args, **options)

    @asynccontextmanager
    async def copy(self, *args: Any, **options: Any) -> AsyncIterator[psycopg.AsyncCopy]:
        await self._catch_up()
        async with super().copy(*args, **options) as copy:
            yield copy

    async def stream(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        await self._catch_up()
        async for row in super().stream(*args, **options):
            yield row

    async def _catch_up(self) -> None:
        if self._conn.deferred:
            await self.execute("SELECT")
