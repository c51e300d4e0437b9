"""A bare HTTP client. A full one would take more of the processors than the server that it measures."""

import asyncio
import json
import re
from typing import Any

from orderflow.shop.bench import workload
from shared.ids import new_id
from shared.testing.ports import LOOPBACK
from shared.testing.processes import LaunchError

ANSWER_SECONDS = 60
_LENGTH = re.compile(rb"(?<=content-length: )\d+")
_RETRY_AFTER = re.compile(rb"(?<=retry-after: )\d+")


class Refused(LaunchError):
    """The server asked the client to come back after `seconds`."""

    def __init__(self, answer: str, seconds: int) -> None:
        super().__init__(answer)
        self.seconds = seconds


class Client:
    """It keeps one connection, and opens another when the server has closed it. With a token it sends keys too."""

    def __init__(self, port: int, token: str | None) -> None:
        self._port, self._token = port, token
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def place(self, number: int, *, best_seller: bool = False, headers: str = "") -> Any:
        body = json.dumps({"currency": "USD", "lines": workload.lines(number, best_seller=best_seller)})
        key = f"Idempotency-Key: {new_id()}\r\n" if self._token else ""
        return await self.send("POST /orders", f"{headers}{key}Content-Type: application/json\r\n", body)

    async def send(self, request: str, headers: str = "", body: str = "") -> Any:
        if self._token:
            headers += f"Authorization: Bearer {self._token}\r\n"
        async with asyncio.timeout(ANSWER_SECONDS):
            if not self._streams or self._streams[0].at_eof():
                self.close()
                self._streams = await asyncio.open_connection(LOOPBACK, self._port)
            reader, writer = self._streams
            writer.write(
                f"{request} HTTP/1.1\r\nHost: bench\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = await reader.readexactly(int(_LENGTH.findall(head)[0]))
        if b"connection: close" in head:
            self.close()
        if head.startswith(b"http/1.1 2"):
            return json.loads(answer)
        complaint = f"{request} answered {answer.decode()}"
        raise Refused(complaint, int(asked[0])) if (asked := _RETRY_AFTER.search(head)) else LaunchError(complaint)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None
