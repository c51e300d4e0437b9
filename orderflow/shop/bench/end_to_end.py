"""The whole system under load, from an order's creation until it is reserved. Each order is two events."""

from collections.abc import Callable
from functools import partial

from orderflow.shop.bench.crowd import shop
from orderflow.shop.bench.orders import customer_token, serving
from orderflow.shop.bench.results import Bound, Row
from orderflow.shop.bench.stand import LEAST_WORK, ORDERS, Stand
from shared.testing.postgres import query
from shared.testing.waiting import until

_RESERVED = "FROM orders WHERE status = 'reserved' AND created_at > %s"
_FIGURES = f"""
SELECT count(*) / extract(epoch FROM max(updated_at) - min(created_at))::float8,
    percentile_cont(ARRAY[0.5, 0.99]) WITHIN GROUP (ORDER BY 1000 * extract(epoch FROM updated_at - created_at))
{_RESERVED}
"""

# Takes a number of orders. Gives orders a second, and the median and 99th percentile of their milliseconds.
System = Callable[[int], tuple[float, float, float]]


def _sustain(
    url: str, ports: list[int], token: str | None, count: int, *, best_seller: bool = False
) -> tuple[float, float, float]:
    [(started,)] = query(url, "SELECT now()")
    accepted = len(shop(ports, token, count, best_seller=best_seller).accepted) - 1
    until("every order to be reserved", lambda: query(url, f"SELECT count(*) {_RESERVED}", started) == [(accepted,)])
    [(rate, (p50, p99))] = query(url, _FIGURES, started)
    return rate, p50, p99


def _warm_turn(
    stand: Stand, name: str, system: System, beside: Row | None = None, bound: Bound | None = None, share: int = 20
) -> dict[Row, Callable[[], float]]:
    rate = stand.row(name, "orders/s", beside, bound)
    times = (stand.row(f"{name}, p50", "ms"), stand.row(f"{name}, p99", "ms"))

    def turn() -> float:
        per_second, *percentiles = system(stand.share(share))
        for row, value in zip(times, percentiles, strict=True):
            row.record(value)
        return per_second

    system(LEAST_WORK)
    return {rate: turn}


def end_to_end(stand: Stand) -> None:
    stand.stock_up()
    ports = [stand.start("orders", "warehouse")[0].port]
    ours = partial(_sustain, stand.servers.database_url(ORDERS), ports, customer_token(stand))
    url = stand.new_database("baseline")
    with (
        stand.baseline("textbook_consumer", stand.new_database("baseline_warehouse"), relay=True) as warehouse,
        serving(stand, "textbook_orders", url) as (port, orders),
    ):

        def theirs(count: int) -> tuple[float, float, float]:
            """Paused between its turns, in which its polling would take from the others."""
            for process in (orders, warehouse):
                process.resume()
            figures = _sustain(url, [port], None, count)
            for process in (orders, warehouse):
                process.pause()
            return figures

        textbook = _warm_turn(stand, "textbook stack", theirs, share=32)
        spread = _warm_turn(stand, "orderflow", ours, next(iter(textbook)), ("at least", 1.5))
        best_seller = _warm_turn(stand, "one best-selling SKU", partial(ours, best_seller=True), next(iter(spread)))
        stand.compare(textbook | spread | best_seller)
    for replicas in (2, 4):
        ports += [replica.port for replica in stand.start(*["orders", "warehouse"] * (replicas - len(ports)))[::2]]
        stand.compare(_warm_turn(stand, f"{replicas} of each service", ours, share=32))
