"""What one request holds of the process: its body, its place at the database, or a place among those that wait."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

from sqlmodel.ext.asyncio.session import AsyncSession
from starlette.types import Message, Receive, Scope

from ..database import Database
from ..database.uncommitted import has_uncommitted_changes
from ..telemetry import metrics
from .admission import Admission
from .uploads import Uploads

# A waiting request keeps its parsed body, so it counts once more for each KiB of that.
MAX_WAITING = 4000

_WAITING = metrics.gauge("http_requests_waiting", "Requests that wait for an outcome, and hold no connection")


class Capacity:
    """What the requests of one process share."""

    KEY = "orderflow.capacity"

    def __init__(self, database: Database, places: int) -> None:
        self.database = database
        self.admission = Admission(places)
        self.uploads = Uploads()
        self.waiting = 0
        self.stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @contextmanager
    def watching_signals(self) -> Iterator[None]:
        """A server tells the application of a shutdown only after the last request, too late for those that wait."""

        def pass_on(server_handler: Any, *arguments: object) -> None:
            self.stopping.get_loop().call_soon_threadsafe(self.stopping.cancel)
            server_handler(*arguments)

        with ExitStack() as restore:
            for number in (signal.SIGTERM, signal.SIGINT):
                if threading.current_thread() is threading.main_thread() and callable(was := signal.getsignal(number)):
                    signal.signal(number, partial(pass_on, was))
                    restore.callback(signal.signal, number, was)
            yield


class Visit:
    """One request. Whatever it takes is given back by `end`, however the request ends."""

    KEY = "orderflow.visit"

    def __init__(self, capacity: Capacity, scope: Scope, receive: Receive) -> None:
        self._capacity, self._scope, self._receive = capacity, scope, receive
        self._body: bytes | None = None
        self._has_session = self._has_lost_changes = False

    @cached_property
    def session(self) -> AsyncSession:
        self._has_session = True
        return self._capacity.database.session()

    async def receive(self) -> Message:
        """The server's `receive`, with the body in one piece and within its limits."""
        if self._body is not None:
            return await self._receive()
        self._body = b""
        declared = next((value for name, value in self._scope["headers"] if name == b"content-length"), 0)
        self._body = await self._capacity.uploads.read(self._receive, int(declared))
        return {"type": "http.request", "body": self._body}

    async def admit(self) -> None:
        """Queues for a place at the database, unless it has one. Raises `Unavailable` if the process is too busy."""
        await self._capacity.admission.enter(self.session)

    async def has_lost_changes(self) -> bool:
        """Whether the route has left changes uncommitted: now, or when it stepped aside."""
        if self._has_session and self.session.in_transaction() and not self._has_lost_changes:
            self._has_lost_changes = await self.session.run_sync(has_uncommitted_changes)
        return self._has_lost_changes

    async def step_aside(self) -> None:
        """Gives back the connection and the place. What was not committed is rolled back, and the answer is a 500."""
        await self.has_lost_changes()
        await self.release()

    async def release(self) -> None:
        """The same for a request that has failed or been answered, whose changes need no look."""
        if self._has_session:
            try:
                if self.session.in_transaction():
                    await self.session.close()
            finally:
                self._capacity.admission.leave(self.session)

    async def wait(self, outcome: asyncio.Future[Any], seconds: float) -> bool:
        """Steps aside and waits for `outcome`, which it never cancels. To use the session again, call `admit`.

        Returns False if the time is up, the client has left, the process is stopping, or too many wait already.
        """
        await self.step_aside()
        capacity, weight = self._capacity, 1 + len(self._body or b"") // 1024
        if not outcome.done() and capacity.waiting + weight <= MAX_WAITING:
            gone = asyncio.create_task(self._client_gone())
            capacity.waiting += weight
            try:
                with _WAITING.track_inprogress():
                    ends = (outcome, gone, capacity.stopping)
                    await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            finally:
                capacity.waiting -= weight
                gone.cancel()
        return outcome.done()

    async def _client_gone(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def end(self) -> None:
        self._capacity.uploads.release(self._body or b"")
        await self.release()
