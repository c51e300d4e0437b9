"""The whole system under load, from an order's creation until it is reserved. Each order is two events."""

from collections.abc import Callable
from functools import partial

from orderflow.shop.bench.baselines import TEXTBOOK_GUARANTEES
from orderflow.shop.bench.crowd import shop
from orderflow.shop.bench.orders import customer_token, serving
from orderflow.shop.bench.results import Row
from orderflow.shop.bench.stand import LEAST_WORK, ORDERS, Stand
from shared.testing.postgres import query
from shared.testing.waiting import until

_RESERVED = "FROM orders WHERE status = 'reserved' AND created_at > %s"
_FIGURES = f"""
SELECT count(*) / extract(epoch FROM max(updated_at) - min(created_at))::float8,
    percentile_cont(0.99) WITHIN GROUP (ORDER BY 1000 * extract(epoch FROM updated_at - created_at))
{_RESERVED}
"""

# Takes a number of orders. Gives orders a second, and the 99th percentile of their milliseconds.
System = Callable[[int], tuple[float, float]]


def _sustain(url: str, port: int, token: str | None, count: int, *, best_seller: bool = False) -> tuple[float, float]:
    [(started,)] = query(url, "SELECT now()")
    accepted = len(shop([port], token, count, best_seller=best_seller).accepted) - 1
    until("every order to be reserved", lambda: query(url, f"SELECT count(*) {_RESERVED}", started) == [(accepted,)])
    [(rate, p99)] = query(url, _FIGURES, started)
    return rate, p99


def _warm_turn(system: System, count: int, latency: Row | None = None) -> Callable[[], float]:
    def turn() -> float:
        per_second, p99 = system(count)
        if latency:
            latency.record(p99)
        return per_second

    system(LEAST_WORK)
    return turn


def end_to_end(stand: Stand) -> None:
    stand.stock_up()
    replica, _ = stand.start("orders", "warehouse")
    ours = partial(_sustain, stand.servers.database_url(ORDERS), replica.port, customer_token(stand))
    url = stand.new_database("baseline")
    with (
        stand.baseline("textbook_consumer", stand.new_database("baseline_warehouse"), relay=True) as warehouse,
        serving(stand, "textbook_orders", url) as (port, orders),
    ):

        def theirs(count: int) -> tuple[float, float]:
            """Paused between its turns, in which its polling would take from the others."""
            for process in (orders, warehouse):
                process.resume()
            figures = _sustain(url, port, None, count)
            for process in (orders, warehouse):
                process.pause()
            return figures

        textbook = stand.row("textbook stack", "orders/s", guarantees=TEXTBOOK_GUARANTEES)
        spread = stand.row("order to reserved", "orders/s", textbook)
        their_p99 = stand.row("the textbook's", "ms")
        our_p99 = stand.row("its p99", "ms", their_p99)
        best_seller = stand.row("one best-selling SKU", "orders/s", spread)
        stand.compare(
            {
                textbook: _warm_turn(theirs, stand.share(32), their_p99),
                spread: _warm_turn(ours, stand.share(20), our_p99),
                best_seller: _warm_turn(partial(ours, best_seller=True), stand.share(20)),
            }
        )
