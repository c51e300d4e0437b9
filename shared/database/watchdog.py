"""The limits on a server that has gone silent, and on an idle connection. Neither can be left to the server."""

import asyncio
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

LOOK_SECONDS = 0.25
# After a burst, the server gets its connections back for whoever needs them next.
IDLE_SECONDS = 10
# Longer than a wait for a lock, so a quick statement that has taken this long shows a server in trouble.
STALL_SECONDS = 3


class Watchdog:
    """Hangs up on a connection that has waited so many seconds for one answer. It ends when the connection closes.

    It counts its own looks and not the clock, so time in which this process was busy or frozen does not count.
    """

    def __init__(
        self, connection: psycopg.AsyncConnection[Any], seconds: float, on_stall: Callable[[], None] = lambda: None
    ) -> None:
        # A weak reference, or the timer would keep a connection open that everyone else has dropped.
        self._connection, self.seconds, self._on_stall = weakref.ref(connection), seconds, on_stall
        self.has_hung_up = False
        # For how long it has been in its pool, or None while it is in use.
        self.idle: float | None = None
        self._waited = 0.0
        self._is_stream = False
        self._look()

    def start_again(self, *, is_stream: bool) -> None:
        """For each statement. A stream is many answers that cannot be told apart here, so it is left to TCP."""
        self._waited = 0
        self._is_stream |= is_stream

    def end_of_use(self) -> None:
        self._is_stream, self.idle = False, 0

    def _look(self) -> None:
        if (connection := self._connection()) and not connection.closed:
            self._waited = self._waited + LOOK_SECONDS if is_waiting(connection) and not self._is_stream else 0
            if self._waited > STALL_SECONDS:
                self._on_stall()
            if self._waited > self.seconds:
                self.has_hung_up = True
                hang_up(connection)
            if self.idle is not None:
                self.idle += LOOK_SECONDS
                if self.idle > IDLE_SECONDS:
                    connection.pgconn.finish()
            asyncio.get_running_loop().call_later(LOOK_SECONDS, self._look)


def is_waiting(connection: psycopg.AsyncConnection[Any]) -> bool:
    return connection.pgconn.transaction_status == TransactionStatus.ACTIVE


def hang_up(connection: psycopg.BaseConnection[Any]) -> None:
    """Whoever uses the connection finds it lost. Cancelling the query instead would wait on the same silence."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(connection.fileno())) as stream:
        stream.shutdown(socket.SHUT_RDWR)
