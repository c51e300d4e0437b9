"""Orders over HTTP: the route alone, one order on an idle system, and the whole system under load."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import uvloop

from orderflow.bench.client import Client, connected, place_orders
from orderflow.bench.stand import Stand
from shared.testing.ports import free_port, is_listening
from shared.testing.postgres import query
from shared.testing.waiting import until

WARM_UP_ORDERS = 200
TURN = 1000
IDLE_ORDERS = 100
IDLE_PAUSE_SECONDS = 0.02
READ_PAUSE_SECONDS = 0.002

_END_TO_END = """
SELECT count(*) / extract(epoch FROM max(updated_at) - min(created_at))::float8,
    percentile_cont(ARRAY[0.5, 0.99]) WITHIN GROUP (ORDER BY 1000 * extract(epoch FROM updated_at - created_at))
FROM orders WHERE status = 'reserved' AND created_at > %s
"""


@contextmanager
def _plain_api(stand: Stand) -> Iterator[int]:
    port = free_port()
    with stand.baseline("plain_api", port=port) as process:
        process.wait_until("the plain route to listen", lambda: is_listening(port))
        yield port


def _token(stand: Stand) -> str:
    return stand.token("orders", "bench", "orders")


def _seconds_to_place(port: int, token: str | None, count: int) -> float:
    started = time.perf_counter()
    uvloop.run(place_orders([port], token, count))
    return time.perf_counter() - started


def api(stand: Stand) -> None:
    """Neither relays meanwhile. They take short turns, so that a shared machine's moods hit both alike."""
    plain = stand.row("plain SQLModel route", "orders/s")
    ours = stand.row("POST /orders", "orders/s", plain, ("at least", 1))
    for _ in stand.rounds:
        url = stand.new_outbox("small")
        [orders] = stand.start("orders", database_url=url, relay_mode="off")
        with _plain_api(stand) as port:
            routes: list[tuple[int, str | None]] = [(orders.port, _token(stand)), (port, None)]
            for route in routes:
                _seconds_to_place(*route, WARM_UP_ORDERS)
            turns = [[_seconds_to_place(*route, TURN) for route in routes] for _ in range(0, stand.events, TURN)]
        for index, (row, database) in enumerate(((ours, url), (plain, stand.baseline_url))):
            [(stored,)] = query(database, "SELECT count(*) FROM outbox_messages")
            row.record((stored - WARM_UP_ORDERS) / sum(turn[index] for turn in turns))
        orders.stop()


async def _milliseconds(client: Client, number: int, wanted: str) -> float:
    await asyncio.sleep(IDLE_PAUSE_SECONDS)
    started = time.perf_counter()
    order = await client.place(number)
    while order["status"] != wanted:
        await asyncio.sleep(READ_PAUSE_SECONDS)
        order = await client.send(f"GET /orders/{order['id']}")
    return 1000 * (time.perf_counter() - started)


def round_trip(stand: Stand) -> None:
    plain = stand.row("plain route, answered", "ms")
    ours = stand.row("POST until reserved is read", "ms", plain, ("at most", 8))
    stand.stock_up()
    orders, _ = stand.start("orders", "warehouse")

    async def take_turns(plain_port: int) -> None:
        async with connected(orders.port, _token(stand)) as whole, connected(plain_port, None) as bare:
            for _ in stand.rounds:
                pairs = [
                    (await _milliseconds(whole, number, "reserved"), await _milliseconds(bare, number, "created"))
                    for number in range(IDLE_ORDERS)
                ]
                for row, samples in zip((ours, plain), zip(*pairs, strict=True), strict=True):
                    row.record(median(samples))

    with _plain_api(stand) as port:
        uvloop.run(take_turns(port))


def _sustain(stand: Stand, ports: list[int], count: int, best_seller: bool) -> tuple[float, float, float]:
    """Orders a second, and the median and 99th percentile of the milliseconds until they were reserved."""
    [(started,)] = stand.sql("orders", "SELECT now()")
    uvloop.run(place_orders(ports, _token(stand), count, best_seller=best_seller))
    until("every order to be reserved", lambda: not stand.count("orders", "orders WHERE status <> 'reserved'"), 600)
    [(rate, (p50, p99))] = stand.sql("orders", _END_TO_END, started)
    return rate, p50, p99


def end_to_end(stand: Stand) -> None:
    """Each order is two events."""
    reference = None
    for replicas, best_seller in ((1, False), (1, True), (2, False), (4, False)):
        name = "one best-selling SKU" if best_seller else f"{replicas} of each service"
        rate = stand.row(name, "orders/s", reference)
        rows = (rate, stand.row(f"{name}, p50", "ms"), stand.row(f"{name}, p99", "ms"))
        reference = reference or rate
        stand.servers.reset()
        stand.stock_up()
        started = stand.start(*["orders", "warehouse"] * replicas)
        ports = [replica.port for replica in started[::2]]
        _sustain(stand, ports, WARM_UP_ORDERS, best_seller)
        for _ in stand.rounds:
            for row, value in zip(rows, _sustain(stand, ports, stand.events // 2, best_seller), strict=True):
                row.record(value)
        for replica in started:
            replica.kill()
