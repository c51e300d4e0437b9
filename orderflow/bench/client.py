"""A bare HTTP client. A full one would take more of the processors than the server that it measures."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from orderflow.bench import workload
from shared.ids import new_id
from shared.testing.ports import LOOPBACK
from shared.testing.processes import LaunchError

CLIENTS = 16
_LENGTH = re.compile(rb"(?<=content-length: )\d+")


class Client:
    """With a token it also sends an Idempotency-Key."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str | None) -> None:
        self._reader, self._writer, self._token = reader, writer, token

    async def place(self, number: int, *, best_seller: bool = False) -> Any:
        body = json.dumps({"currency": "USD", "lines": workload.lines(number, best_seller=best_seller)})
        key = f"Idempotency-Key: {new_id()}\r\n" if self._token else ""
        return await self.send("POST /orders", f"{key}Content-Type: application/json\r\n", body)

    async def send(self, request: str, headers: str = "", body: str = "") -> Any:
        if self._token:
            headers += f"Authorization: Bearer {self._token}\r\n"
        self._writer.write(
            f"{request} HTTP/1.1\r\nHost: bench\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await self._reader.readuntil(b"\r\n\r\n")
        answer = await self._reader.readexactly(int(_LENGTH.findall(head)[0]))
        if not head.startswith(b"HTTP/1.1 2"):
            raise LaunchError(f"{request} answered {answer.decode()}")
        return json.loads(answer)


@asynccontextmanager
async def connected(port: int, token: str | None) -> AsyncIterator[Client]:
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    try:
        yield Client(reader, writer, token)
    finally:
        writer.close()


async def place_orders(ports: Sequence[int], token: str | None, count: int, *, best_seller: bool = False) -> None:
    """Each client sends its next order as soon as it has its answer."""
    numbers = iter(range(count))

    async def shop(port: int) -> None:
        async with connected(port, token) as client:
            for number in numbers:
                await client.place(number, best_seller=best_seller)

    await asyncio.gather(*(shop(ports[index % len(ports)]) for index in range(CLIENTS)))
