"""uvicorn's HTTP connection, with the limits that it lacks, and able to decline an upgrade without losing the body."""

import asyncio
import socket
import time
from typing import Any, ClassVar

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .uploads import BODY_SECONDS

# For a request's head, then for its body, and for a client to take any of an answer. The 408 for a body comes first.
STALL_SECONDS = BODY_SECONDS + 5
STALL_CHECK_SECONDS = 2
MAX_HEAD_BYTES = 64 * 1024
# Left alone, the kernel's buffer grows to megabytes, and the event loop reads from every socket before any route runs.
RECEIVE_BUFFER_BYTES = 64 * 1024
# Answers too large for the socket, each of which may keep a whole page in memory until its client has taken it.
MAX_UNSENT_ANSWERS = 32

_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class _Parser(HttpRequestParser):
    """httptools stops after the head of a request with `Upgrade`, and uvicorn drops the rest. This keeps it."""

    unread = b""

    def __init__(self, connection: "GuardedConnection") -> None:
        super().__init__(connection)
        self._connection = connection
        # As uvicorn sets it, so that a request with `Connection: close` is answered whatever follows it.
        self.set_dangerous_leniencies(lenient_data_after_close=True)

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except HttpParserUpgrade as upgrade:
            if not self._connection.plain_head:
                raise
            self.unread = data[upgrade.args[0] :]


class GuardedConnection(HttpToolsProtocol):
    """Hangs up on a client that stops sending its request, sends a head without end, or stops taking its answer."""

    # The bytes that each has yet to send, the longest without progress first.
    _unsent: ClassVar[dict["GuardedConnection", int]] = {}
    parser: _Parser
    # The head of a request whose upgrade is declined, without its `Upgrade` header, until it is parsed again.
    plain_head = b""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.parser = _Parser(self)
        self._stream: asyncio.Transport = transport
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
        # Since when the client has owed us the rest of a head or a body, and since when it has taken nothing.
        self._owed_since: float | None = time.monotonic()
        self._taken_at = time.monotonic()
        self._head_bytes: int | None = 0
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unsent.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._owed_since = self._owed_since or time.monotonic()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        while self.plain_head:
            again, self.plain_head, self.parser = self.plain_head + self.parser.unread, b"", _Parser(self)
            super().data_received(again)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self._stream.is_closing():
            self._stream.write(_HEAD_TOO_LARGE)
            self._stream.close()

    def on_headers_complete(self) -> None:
        self._owed_since, self._head_bytes = time.monotonic(), None
        if self.parser.should_upgrade():
            self._decline_upgrade()
        if not self.plain_head:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.plain_head:
            self._owed_since, self._head_bytes = None, 0
            super().on_message_complete()

    def _decline_upgrade(self) -> None:
        """Java's client and `curl --http2` offer `h2c` with every request. Only a WebSocket is ever accepted."""
        offer = dict(self.headers).get(b"upgrade")
        if offer is None or (offer.lower() == b"websocket" and self.config.ws_protocol_class):
            return
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.plain_head = b"\r\n".join([start, *headers, b"", b""])

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_progress()
        if len(self._unsent) > MAX_UNSENT_ANSWERS:
            slowest = next(iter(self._unsent))
            del self._unsent[slowest]
            slowest._stream.abort()

    def resume_writing(self) -> None:
        self._unsent.pop(self, None)
        super().resume_writing()

    def _note_progress(self) -> None:
        self._unsent.pop(self, None)
        self._unsent[self], self._taken_at = self._stream.get_write_buffer_size(), time.monotonic()

    def _check(self) -> None:
        if self._stream.get_protocol() is not self:
            return  # It has become a WebSocket.
        self._timer = asyncio.get_running_loop().call_later(STALL_CHECK_SECONDS, self._check)
        if self in self._unsent and self._stream.get_write_buffer_size() < self._unsent[self]:
            self._note_progress()
        stalled_since = self._taken_at if self in self._unsent else self._owed_since
        if stalled_since and time.monotonic() - stalled_since > STALL_SECONDS:
            self._stream.abort()
