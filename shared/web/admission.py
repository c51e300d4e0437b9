"""The queue in front of the requests' connection pool."""

import asyncio
import time
from collections import deque

from sqlmodel.ext.asyncio.session import AsyncSession

from ..database.engine import POOL_WAIT_SECONDS
from ..refusals import Unavailable
from ..telemetry import metrics

# How often the queue for the pool is checked for late requests, and its places for holders that do not use them.
ADMISSION_CHECK_SECONDS = 0.05
MAX_QUEUED = 2000

_QUEUED = metrics.gauge("http_requests_queued", "Requests that wait for a connection to the database")
_REFUSED = metrics.counter("http_requests_refused", "Requests refused because this process was busy")


def busy() -> Unavailable:
    _REFUSED.inc()
    return Unavailable("busy", "The service is busy. Try again after `Retry-After`.")


class Admission:
    """Admits as many sessions as the pool has connections, first come first served.

    The others queue, with no work done on them, and are refused when the queue is full or their wait is over.
    While any queue, a session outside a transaction loses its place: its route is waiting for something else.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._admitted: set[AsyncSession] = set()
        self._queue: deque[tuple[float, AsyncSession, asyncio.Future[bool]]] = deque()
        # Admitted from the queue, but yet to be run by the event loop.
        self._called: set[AsyncSession] = set()
        self._check_due = False
        _QUEUED.set_function(lambda: len(self._queue))

    async def enter(self, session: AsyncSession) -> None:
        if len(self._admitted) < self._places or session in self._admitted:
            return self._admitted.add(session)
        if len(self._queue) >= MAX_QUEUED:
            raise busy()
        admitted = asyncio.get_running_loop().create_future()
        self._queue.append((time.monotonic() + POOL_WAIT_SECONDS, session, admitted))
        self._check_soon()
        try:
            if not await admitted:
                raise busy()
        finally:
            self._called.discard(session)
        return None

    def leave(self, session: AsyncSession) -> None:
        self._admitted.discard(session)
        while self._queue and len(self._admitted) < self._places:
            _, following, admitted = self._queue.popleft()
            if not admitted.cancelled():
                self._admitted.add(following)
                self._called.add(following)
                admitted.set_result(True)

    def _check_soon(self) -> None:
        if self._queue and not self._check_due:
            self._check_due = True
            asyncio.get_running_loop().call_later(ADMISSION_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        now = time.monotonic()
        for deadline, _, admitted in self._queue:
            if deadline < now and not admitted.cancelled():
                admitted.set_result(False)
        self._queue = deque(each for each in self._queue if not each[2].done())
        for session in self._admitted - self._called:
            if not session.in_transaction():
                self.leave(session)
        self._check_due = False
        self._check_soon()
