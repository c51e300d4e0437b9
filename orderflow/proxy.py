"""A TCP proxy on loopback, for slowing or breaking the network between a service and a server."""

import asyncio
import selectors
import threading
from collections import deque
from collections.abc import Callable
from typing import Self, cast

from shared.testing.ports import LOOPBACK, free_port


class _End(asyncio.Protocol):
    """One socket. What it receives leaves by its peer, in order, each piece at its own time."""

    transport: asyncio.Transport

    def __init__(self, delay: Callable[[], float], held: Callable[[], bool], opened: Callable[["_End"], None]) -> None:
        self.peer: _End | None = None
        self.silenced = False
        self.lost = False
        self._delay, self._held, self._opened = delay, held, opened
        # Empty bytes stand for the end of the stream.
        self._waiting: deque[tuple[float, bytes]] = deque()
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._opened(self)

    def data_received(self, data: bytes) -> None:
        if not self.silenced:
            self._waiting.append((self._loop.time() + self._delay(), data))
            if len(self._waiting) == 1:
                self.forward()

    def connection_lost(self, _: Exception | None) -> None:
        self.lost = True
        self.data_received(b"")

    def forward(self) -> None:
        while self._waiting and self.peer and not (self.silenced or self._held() or self.peer.transport.is_closing()):
            due, data = self._waiting[0]
            if due > self._loop.time():
                self._loop.call_at(due, self.forward)
                return
            self._waiting.popleft()
            if data:
                self.peer.transport.write(data)
            else:
                self.peer.transport.close()


class Proxy:
    """Passes bytes on unchanged. Each answer is `answer_delay` seconds late, which adds that much to a round trip."""

    def __init__(self, target_port: int, answer_delay: float = 0) -> None:
        self.port = free_port()
        self.connections_seen = 0
        self.refusing = False
        self.answer_delay = answer_delay
        self._holding = False
        self._target_port = target_port
        self._ends: set[_End] = set()
        self._dialling: set[asyncio.Task[None]] = set()
        # epoll rounds each wait up to a whole millisecond. select does not, but takes only about 1,000 sockets.
        self._loop = asyncio.SelectorEventLoop(selectors.SelectSelector() if answer_delay else None)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Self:
        listening = self._loop.create_server(
            lambda: _End(lambda: 0, lambda: self._holding, self._accept), LOOPBACK, self.port
        )
        self._server = self._loop.run_until_complete(listening)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def holding_requests(self) -> bool:
        """While set, what clients send waits in the proxy."""
        return self._holding

    @holding_requests.setter
    def holding_requests(self, holding: bool) -> None:
        self._holding = holding
        if not holding and self._thread.is_alive():
            self._for_each_end(_End.forward)

    def cut(self) -> None:
        """Resets every open connection, and drops what was held."""
        self._for_each_end(lambda end: end.transport.abort())

    def silence(self) -> None:
        """Open connections stay open but carry nothing more. New ones work."""
        self._for_each_end(lambda end: setattr(end, "silenced", True))

    def _for_each_end(self, action: Callable[[_End], None]) -> None:
        async def apply() -> None:
            for end in self._ends:
                action(end)

        asyncio.run_coroutine_threadsafe(apply(), self._loop).result()

    def _accept(self, client: _End) -> None:
        self.connections_seen += 1
        # An end is forgotten only with its peer: one that has closed may still hold what it sent.
        self._ends -= {end for end in self._ends if end.lost and (end.peer or end).lost}
        self._ends.add(client)
        if self.refusing:
            return client.transport.close()
        dialling = self._loop.create_task(self._dial(client))
        self._dialling.add(dialling)
        return dialling.add_done_callback(self._dialling.discard)

    async def _dial(self, client: _End) -> None:
        def join(server: _End) -> None:
            client.peer, server.peer, server.silenced = server, client, client.silenced
            self._ends |= {client, server}
            client.forward()

        try:
            await self._loop.create_connection(
                lambda: _End(lambda: self.answer_delay, lambda: False, join), LOOPBACK, self._target_port
            )
        except OSError:
            client.transport.close()

    async def _shut_down(self) -> None:
        # asyncio leaks a socket that it has accepted if the server closes before that socket has its transport.
        for listener in self._server.sockets:
            self._loop.remove_reader(listener)
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks)
        self._server.close()
        for end in self._ends:
            end.transport.abort()
        # A transport closes its socket on the loop's next turn.
        await asyncio.sleep(0)
