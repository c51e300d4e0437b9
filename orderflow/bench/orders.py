"""Orders over HTTP: the route alone, one order on an idle system, and the whole system under load."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import uvloop

from orderflow.bench.client import connected, place_orders
from orderflow.bench.stand import Stand
from shared.testing.postgres import query
from shared.testing.processes import free_port, is_listening
from shared.testing.waiting import until

WARM_UP_ORDERS = 200
IDLE_ORDERS = 100
IDLE_PAUSE_SECONDS = 0.02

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


def _orders_per_second(stand: Stand, port: int, token: str | None, url: str) -> float:
    uvloop.run(place_orders([port], token, WARM_UP_ORDERS))
    started = time.perf_counter()
    uvloop.run(place_orders([port], token, stand.events))
    seconds = time.perf_counter() - started
    [(stored,)] = query(url, "SELECT count(*) FROM outbox_messages")
    return float(stored - WARM_UP_ORDERS) / seconds


def api(stand: Stand) -> None:
    """Neither relays meanwhile."""
    plain = stand.row("plain SQLModel route", "orders/s")
    ours = stand.row("POST /orders", "orders/s", plain, ("at least", 1))
    for _ in stand.rounds:
        url = stand.new_outbox("small")
        [orders] = stand.start("orders", database_url=url, relay_mode="off")
        ours.record(_orders_per_second(stand, orders.port, _token(stand), url))
        orders.stop()
        with _plain_api(stand) as port:
            plain.record(_orders_per_second(stand, port, None, stand.baseline_url))


async def _idle_latency(port: int, token: str | None, *, until_reserved: bool) -> float:
    samples = []
    async with connected(port, token) as client:
        for number in range(IDLE_ORDERS):
            await asyncio.sleep(IDLE_PAUSE_SECONDS)
            started = time.perf_counter()
            order = await client.place(number)
            while until_reserved and order["status"] != "reserved":
                await asyncio.sleep(0.001)
                order = await client.send(f"GET /orders/{order['id']}")
            samples.append(time.perf_counter() - started)
    return 1000 * median(samples)


def round_trip(stand: Stand) -> None:
    plain = stand.row("plain route, answered", "ms")
    ours = stand.row("POST until reserved is read", "ms", plain, ("at most", 8))
    stand.stock_up()
    orders, _ = stand.start("orders", "warehouse")
    with _plain_api(stand) as port:
        for _round in stand.rounds:
            ours.record(uvloop.run(_idle_latency(orders.port, _token(stand), until_reserved=True)))
            plain.record(uvloop.run(_idle_latency(port, None, until_reserved=False)))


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
