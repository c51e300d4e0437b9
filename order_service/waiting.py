"""The requests that wait for the warehouse's answer."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import structlog

from order_service.schemas import OrderView
from shared.database import Database, as_array
from shared.telemetry.errors import describe
from shared.web.visit import Visit

log = structlog.get_logger()

# The delay when another replica applies the answer. One query serves all the waiters.
POLL_SECONDS = 0.2
# A waiting request keeps its order in memory, at up to 2 KiB a line.
MAX_WAITING_LINES = 40_000

UNDECIDED = ("created", "cancelling")

_CHANGED = "SELECT id, status, reason, updated_at FROM orders WHERE id = ANY (%(ids)s::uuid[]) AND status <> 'created'"


@dataclass(eq=False)
class _Waiter:
    order: OrderView
    decided: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Waiters:
    """Keeps the orders of waiting requests up to date: all of them every POLL_SECONDS, and some at `look_at`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_subject: dict[str, set[_Waiter]] = {}
        self._lines = 0
        self._changed: set[str] = set()
        self._wake = asyncio.Event()

    async def until_decided(self, visit: Visit, order: OrderView, seconds: int) -> OrderView:
        """Never fails, since the request has already committed: at worst the order is as it was last seen."""
        if order.status not in UNDECIDED or not seconds or self._lines >= MAX_WAITING_LINES:
            return order
        waiter, subject = _Waiter(order), str(order.id)
        self._by_subject.setdefault(subject, set()).add(waiter)
        self._lines += len(order.lines)
        try:
            await visit.wait(waiter.decided, seconds)
        finally:
            self._lines -= len(order.lines)
            self._by_subject[subject].remove(waiter)
            if not self._by_subject[subject]:
                del self._by_subject[subject]
        return waiter.order

    def look_at(self, subjects: Collection[str]) -> None:
        """These orders may have changed, so their waiters need not wait for the next poll."""
        self._changed.update(subject for subject in subjects if subject in self._by_subject)
        if self._changed:
            self._wake.set()

    @contextmanager
    def polling(self) -> Iterator[None]:
        task = asyncio.create_task(self._poll())
        try:
            yield
        finally:
            task.cancel()

    async def _poll(self) -> None:
        clock, failing = asyncio.get_running_loop().time, False
        poll_at = clock() + POLL_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(poll_at):
                    await self._wake.wait()
            subjects, self._changed = self._changed, set()
            self._wake.clear()
            if not subjects or clock() >= poll_at:
                subjects, poll_at = set(self._by_subject), clock() + POLL_SECONDS
            try:
                await self._refresh(subjects)
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("waiting requests cannot see their orders", error=describe(error))
                failing = True

    async def _refresh(self, subjects: set[str]) -> None:
        # Listed before the query, because a request that starts to wait later may have a newer order than it reads.
        waiters = {subject: list(self._by_subject[subject]) for subject in subjects if subject in self._by_subject}
        if not waiters:
            return
        changed = await self._database.query(_CHANGED, ids=as_array(waiters))
        for order_id, status, reason, updated_at in changed:
            for waiter in waiters[str(order_id)]:
                waiter.order = waiter.order.model_copy(
                    update={"status": status, "reason": reason, "updated_at": updated_at}
                )
                if status not in UNDECIDED and not waiter.decided.done():
                    waiter.decided.set_result(None)
