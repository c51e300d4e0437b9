"""Very many clients of one replica. They speak bare HTTP, as a full client would be busier than the server."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orderflow.serving import allow_many_connections
from orderflow.shop.drills.scene import DrillFailed, expect, order_body
from shared.testing.deployment import Replica
from shared.testing.ports import LOOPBACK

GIVE_UP_SECONDS = 90
_JSON = "Content-Type: application/json"

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def _number(head: bytes, after: bytes) -> int:
    return int(re.findall(after + rb" (\d+)", head)[0])


class Crowd:
    def __init__(self, replica: Replica, accepted: list[str]) -> None:
        allow_many_connections()
        self.refusals = 0
        # The longest wait for an answer to an order.
        self.slowest = 0.0
        self._replica, self._accepted = replica, accepted

    async def order(self, clients: int, each: int) -> None:
        body = json.dumps(order_body())
        request = self._head("POST /orders", _JSON, f"Content-Length: {len(body)}") + body.encode()

        async def client() -> None:
            async with self._connected() as connection:
                for _ in range(each):
                    self._accepted.append(json.loads(await self._insist(connection, request))["id"])

        await asyncio.gather(*(client() for _ in range(clients)))

    async def read(self, clients: int, path: str, *headers: str) -> None:
        async def client() -> None:
            async with self._connected() as connection:
                await self._insist(connection, self._head(f"GET {path}", *headers))

        await asyncio.gather(*(client() for _ in range(clients)))

    async def stall_uploads(self, clients: int) -> None:
        request = self._head("POST /orders", _JSON, "Content-Length: 1000001") + b" " * 1_000_000

        async def client() -> None:
            async with self._connected() as (reader, writer):
                writer.write(request)
                expect((await reader.readline()).startswith(b"HTTP/1.1 408"), "a stalled upload to get 408")

        await asyncio.gather(*(client() for _ in range(clients)))

    async def leave_unread(self, clients: int, path: str) -> None:
        """One after another, each asks for a large answer and takes only its start. All stay until the last has."""
        if clients:
            async with self._connected() as (reader, writer):
                writer.write(self._head(f"GET {path}"))
                expect((await reader.readline()).startswith((b"HTTP/1.1 200", b"HTTP/1.1 503")), f"{path} to answer")
                await self.leave_unread(clients - 1, path)

    def _head(self, request: str, *headers: str) -> bytes:
        token = f"Authorization: {self._replica.http.headers['authorization']}"
        return "\r\n".join([f"{request} HTTP/1.1", "Host: drill", token, *headers, "", ""]).encode()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Connection]:
        reader, writer = await asyncio.open_connection(LOOPBACK, self._replica.port)
        try:
            async with asyncio.timeout(GIVE_UP_SECONDS):
                yield reader, writer
        except TimeoutError:
            raise DrillFailed(f"a client was not served within {GIVE_UP_SECONDS} s") from None
        finally:
            writer.transport.abort()

    async def _insist(self, connection: Connection, request: bytes) -> bytes:
        """Sends the request again after each 503, when `Retry-After` says."""
        reader, writer = connection
        while True:
            started = time.monotonic()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(_number(head, b"content-length:"))
            if request.startswith(b"POST"):
                self.slowest = max(self.slowest, time.monotonic() - started)
            if (status := _number(head, b"^HTTP/1.1")) != 503:
                expect(status < 300, f"success or 503, not {status}: {body[:200]!r}")
                return body
            self.refusals += 1
            await asyncio.sleep(_number(head, b"retry-after:"))
