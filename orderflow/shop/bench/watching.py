"""Timing a contender from outside, by what has reached a queue or a table."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import psutil
import psycopg

from shared.testing.processes import LaunchError, Process

SAMPLE_SECONDS = 0.03
STALLED_SECONDS = 60


class Flow(NamedTuple):
    per_second: float
    peak_mib: float


async def watch(count: Callable[[], Awaitable[int]], target: int, worker: Process, *, from_now: bool = False) -> Flow:
    """The rate until the last arrival. It is timed from the first, so that starting the process is not counted."""
    latest = (time.perf_counter(), 0)
    first = latest if from_now else None
    memory, peak = psutil.Process(worker.pid), 0
    while worker.running:
        arrived, moment = await count(), time.perf_counter()
        peak = max(peak, memory.memory_info().rss)
        if arrived >= target:
            if first is None:
                raise LaunchError("the work was over too quickly to time; raise --events")
            return Flow((arrived - first[1]) / (moment - first[0]), peak / 2**20)
        if arrived > latest[1]:
            latest = (moment, arrived)
            first = first or latest
        elif moment - latest[0] > STALLED_SECONDS:
            break
        await asyncio.sleep(SAMPLE_SECONDS)
    how = "stalled" if worker.running else "exited"
    raise LaunchError(f"a contender {how} at {latest[1]} of {target}:\n{worker.log.read_text()[-2000:]}")


def watch_rows(url: str, rows: str, target: int, worker: Process) -> Flow:
    """Lets a paused worker go on, and times it from that moment. `rows` is what follows FROM."""

    async def connected() -> Flow:
        async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:

            async def count() -> int:
                [(number,)] = await (await connection.execute(f"SELECT count(*) FROM {rows}")).fetchall()
                return int(number)

            worker.resume()
            return await watch(count, target, worker, from_now=True)

    return asyncio.run(connected())
