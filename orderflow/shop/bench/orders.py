"""Orders over HTTP: the route alone, the route under overload, and one order on an idle system."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from statistics import median

import uvloop

from orderflow.serving import allow_many_connections
from orderflow.shop.bench.client import Client
from orderflow.shop.bench.crowd import CLIENTS, Tally, shop
from orderflow.shop.bench.stand import LEAST_WORK, ORDERS, Stand
from shared.testing.ports import free_port, is_listening
from shared.testing.postgres import query
from shared.testing.processes import LaunchError, Process
from shared.testing.waiting import until

CROWD = 1000
IDLE_ORDERS = 40
IDLE_PAUSE_SECONDS = 0.02


@contextmanager
def serving(stand: Stand, module: str, url: str) -> Iterator[tuple[int, Process]]:
    """A baseline that answers HTTP, with its port."""
    port = free_port()
    with stand.baseline(module, url, port=port) as process:
        process.wait_until(f"{module} to listen", lambda: is_listening(port))
        yield port, process


def customer_token(stand: Stand) -> str:
    return stand.token("orders", "bench", "orders")


def _place(port: int, token: str | None, url: str, orders: int, clients: int = CLIENTS) -> Tally:
    stored = "SELECT count(*) FROM outbox_messages"
    [(before,)] = query(url, stored)
    tally = shop([port], token, orders, clients)
    if (events := query(url, stored)[0][0] - before) != (accepted := len(tally.accepted) - 1):
        raise LaunchError(f"{accepted} orders were accepted, but {events} events were stored")
    return tally


def api(stand: Stand) -> None:
    """Neither relays meanwhile."""
    plain = stand.row("plain route", "orders/s", guarantees="atomic; no token, no key")
    ours = stand.row("POST /orders", "orders/s", plain)
    orders, url = stand.spawn("orders", relay_mode="off"), stand.new_database("baseline")

    def rate(port: int, token: str | None, url: str, count: int = stand.share(32)) -> float:
        return _place(port, token, url, count).per_second(0, count)

    with serving(stand, "plain_api", url) as (port, _):
        turns = {
            plain: partial(rate, port, None, url),
            ours: partial(rate, orders.ready().port, customer_token(stand), stand.servers.database_url(ORDERS)),
        }
        for warm_up in turns.values():
            warm_up(LEAST_WORK)
        stand.compare(turns)


def overload(stand: Stand) -> None:
    """One replica, which relays as it goes. The first orders of a turn, while its clients arrive, are not timed."""
    allow_many_connections()
    calm = stand.row(f"{CLIENTS} clients", "orders/s")
    crowded = stand.row(f"{CROWD:,} clients", "orders/s", calm)
    refused = stand.row("their requests refused", "%")
    [orders] = stand.start("orders")

    def rate(clients: int, count: int) -> float:
        until("the relay to catch up", lambda: not stand.count("orders", "outbox_messages WHERE state = 'pending'"))
        first, last = count // 4, count // 4 + count
        tally = _place(orders.port, customer_token(stand), stand.servers.database_url(ORDERS), last, clients)
        if clients == CROWD:
            refused.record(100 * tally.refused_share(first, last))
        return tally.per_second(first, last)

    rate(CLIENTS, LEAST_WORK)
    stand.compare(
        {calm: partial(rate, CLIENTS, stand.share(32)), crowded: partial(rate, CROWD, max(stand.share(8), CROWD))}
    )


async def _milliseconds(client: Client, number: int, waiting: bool) -> float:
    await asyncio.sleep(IDLE_PAUSE_SECONDS)
    started = time.perf_counter()
    order = await client.place(number, headers="Prefer: wait=10\r\n" if waiting else "")
    if waiting and order["status"] != "reserved":
        raise LaunchError(f"the order is still {order['status']}")
    return 1000 * (time.perf_counter() - started)


def median_milliseconds(port: int, token: str | None, *, waiting: bool) -> float:
    async def one_by_one() -> float:
        with closing(Client(port, token)) as client:
            return median([await _milliseconds(client, number, waiting) for number in range(IDLE_ORDERS)])

    return uvloop.run(one_by_one())


def round_trip(stand: Stand) -> None:
    plain = stand.row("plain POST", "ms")
    waiting = stand.row("a waiting POST, until reserved", "ms", plain)
    stand.stock_up()
    orders, _ = stand.start("orders", "warehouse")
    ours = partial(median_milliseconds, orders.port, customer_token(stand), waiting=True)
    with serving(stand, "plain_api", stand.new_database("baseline")) as (port, _):
        theirs = partial(median_milliseconds, port, None, waiting=False)
        for warm_up in (ours, theirs):
            warm_up()
        stand.compare({waiting: ours, plain: theirs})
