"""The warehouse's consumer beside a textbook one. Neither relays its replies meanwhile."""

import asyncio
from contextlib import suppress

import psycopg

from orderflow.bench import workload
from orderflow.bench.stand import WAREHOUSE, Stand, watch
from shared.testing.processes import Process


def _fill_queue(stand: Stand) -> None:
    stand.empty_queue()
    for start in range(0, stand.events, 1000):
        numbers = range(start, min(start + 1000, stand.events))
        stand.servers.broker.publish(workload.EVENT_TYPE, [workload.message(number) for number in numbers])


async def _reservations_per_second(url: str, target: int, worker: Process) -> float:
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:

        async def count() -> int:
            with suppress(psycopg.errors.UndefinedTable):
                async for (reservations,) in await connection.execute("SELECT count(*) FROM reservations"):
                    return int(reservations)
            return 0

        return (await watch(count, target, worker)).per_second


def consumer(stand: Stand) -> None:
    textbook = stand.row("textbook consumer", "events/s")
    ours = stand.row("orderflow consumer", "events/s", textbook, ("at least", 6))
    for _ in stand.rounds:
        stand.servers.reset()
        stand.stock_up()
        _fill_queue(stand)
        warehouse = stand.spawn("warehouse", relay_mode="off")
        url = stand.servers.database_url(WAREHOUSE)
        ours.record(asyncio.run(_reservations_per_second(url, stand.events, warehouse)))
        warehouse.stop()

        _fill_queue(stand)
        with stand.baseline("textbook_consumer") as process:
            textbook.record(asyncio.run(_reservations_per_second(stand.baseline_url, stand.events, process)))
