"""Decides what runs when, for handlers and jobs alike. docs/scheduler.md has the whole of it on one page."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from . import claims
from .call import Around
from .claims import Claim, Table
from .executor import Executor, handed_back
from .pool import WorkPool
from .queue import Queue
from .renewal import renewing
from .waiting import wait_for

# How soon due work is noticed, if nothing in this process has announced it.
POLL_SECONDS = 0.5
# How soon a pause is noticed, and what a dead process has left.
UPKEEP_SECONDS = 1
# At a shutdown, the time that claimed work has to finish. The rest is handed back.
DRAIN_SECONDS = 3


class Scheduler:
    def __init__(self, queues: Sequence[Queue[Any]], pool: WorkPool, around: Around | None = None) -> None:
        self.queues, self.pool = queues, pool
        self.tasks: set[asyncio.Task[None]] = set()
        self._executor = Executor(pool, around)
        self._suspect: Claim[Any] | None = None
        self._last_seen_running = 0.0
        self._changed = asyncio.Event()
        for queue in queues:
            queue.changed = self._changed

    async def run(self, stop: asyncio.Event) -> None:
        """Calls that are under way outlast an error here. On `stop` they get a moment, and are then handed back."""
        try:
            with renewing(self.pool.connection_string, self._claims_to_renew):
                while not stop.is_set():
                    self._changed.clear()
                    now = self._last_seen_running = time.monotonic()
                    # The one that has waited longest, so that trouble with one table does not hold up the other.
                    queue = min(self.queues, key=lambda each: each.next_look)
                    if queue.next_look > now:
                        await wait_for(self._changed, queue.next_look - now)
                        continue
                    queue.next_look = now + POLL_SECONDS
                    if queue.next_upkeep <= now:
                        queue.next_upkeep = now + UPKEEP_SECONDS
                        await self.keep_up(queue)
                    await self.claim(queue)
        finally:
            if stop.is_set():
                await self._drain()

    async def keep_up(self, queue: Queue[Any]) -> None:
        await queue.types.report()
        await queue.types.read()
        await queue.keep_up()
        queue.types_with_suspects = await claims.types_with_suspects(queue.database, queue.table)

    async def claim(self, queue: Queue[Any]) -> None:
        """Claims and starts what is due, as far as there is room."""
        await queue.follow_up()
        unpaused = {name: work for name, work in queue.work.items() if name not in queue.types.stopped}
        # A job that has got further, as its checkpoint shows, is a suspect no longer.
        while queue.types_with_suspects and not (self._suspect and self._suspect.is_suspect):
            work = unpaused.get(queue.types_with_suspects[0])
            if work and (claimed := await queue.claim({work: 1}, suspects=True)):
                self._suspect = claimed[0]
                self._start(queue, claimed)
            else:
                del queue.types_with_suspects[0]
        claimed = await queue.claim({work: work.room for work in unpaused.values() if work.room}, suspects=False)
        # A list never mixes baggage, so that a call works for one tenant, if that is what the baggage holds.
        filling: dict[object, list[Claim[Any]]] = {}
        calls = []
        for claim in claimed:
            alike = claim.work, frozenset(claim.origin.baggage.items())
            if alike not in filling or len(filling[alike]) == (claim.work.size or 1):
                filling[alike] = []
                calls.append(filling[alike])
            filling[alike].append(claim)
        for members in calls:
            self._start(queue, members)

    def _start(self, queue: Queue[Any], claimed: Sequence[Claim[Any]]) -> None:
        async def see_through() -> None:
            try:
                await self._executor.see_through(queue, claimed)
            finally:
                self.tasks.discard(task)
                claimed[0].work.calls -= 1
                if self._suspect is claimed[0]:
                    self._suspect = None
                queue.release(claimed)

        claimed[0].work.calls += 1
        queue.in_flight.update(claimed)
        self.tasks.add(task := asyncio.create_task(see_through()))

    def _claims_to_renew(self) -> dict[Table, list[Claim[Any]]]:
        """Code may block the event loop for as long as its time limit. After that, the process counts as dead."""
        in_flight = {queue.table: list(queue.in_flight) for queue in self.queues}
        longest = max((claim.work.seconds for each in in_flight.values() for claim in each), default=0)
        return in_flight if time.monotonic() - self._last_seen_running < longest + POLL_SECONDS else {}

    async def _drain(self) -> None:
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=DRAIN_SECONDS)
        late = {queue: {claim: handed_back(claim) for claim in queue.in_flight} for queue in self.queues}
        for task in self.tasks:
            task.cancel()
        # If this fails, the work waits for its leases to run out.
        with suppress(Exception):
            for queue, outcomes in late.items():
                if outcomes:
                    await claims.give_back(queue.database, queue.table, outcomes)
                await queue.follow_up()
