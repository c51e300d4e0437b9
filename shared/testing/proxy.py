"""A TCP proxy on loopback, for breaking the network between a service and a server."""

import asyncio
import threading
import time
from contextlib import suppress
from typing import Self

from shared.testing.ports import LOOPBACK, free_port


class Proxy:
    def __init__(self, target_port: int) -> None:
        self.port = free_port()
        self.connections_seen = 0
        self.refusing = False
        # While set, what clients send waits in the proxy.
        self.holding_requests = False
        self.answer_delay = 0.0
        self._target_port = target_port
        self._open: set[asyncio.StreamWriter] = set()
        self._silenced: set[asyncio.StreamWriter] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, LOOPBACK, self.port))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self) -> None:
        """Resets every open connection, and drops what was held."""
        asyncio.run_coroutine_threadsafe(self._cut(), self._loop).result()

    def silence(self) -> None:
        """Open connections stay open but carry nothing more. New ones work."""
        self._silenced |= self._open.copy()

    async def _cut(self) -> None:
        for writer in self._open:
            writer.transport.abort()
        self._open.clear()

    async def _shut_down(self) -> None:
        self._server.close()
        await self._cut()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, client_reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        self.connections_seen += 1
        with suppress(OSError, asyncio.CancelledError):
            if not self.refusing:
                self._open.add(client)
                server_reader, server = await asyncio.open_connection(LOOPBACK, self._target_port)
                self._open.add(server)
                await asyncio.gather(self._pump(client_reader, server, True), self._pump(server_reader, client, False))
        client.close()

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, is_request: bool) -> None:
        chunks: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def read() -> None:
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    chunks.put_nowait((time.monotonic() + (0 if is_request else self.answer_delay), data))
            chunks.put_nowait((0, b""))

        async def write() -> None:
            while not sink.is_closing():
                due, data = await chunks.get()
                while time.monotonic() < due or (is_request and self.holding_requests):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                if sink in self._silenced or sink.is_closing():
                    return
                if data:
                    sink.write(data)
                else:
                    sink.close()
                    self._open.discard(sink)

        await asyncio.gather(read(), write())
