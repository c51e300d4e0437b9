"""The warehouse's batch consumer beside a textbook one. Neither relays its replies meanwhile."""

from functools import partial

from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import TEXTBOOK_GUARANTEES, queue_names
from orderflow.shop.bench.stand import LEAST_WORK, WAREHOUSE, Stand
from orderflow.shop.bench.watching import watch_rows
from shared.testing.postgres import query
from shared.testing.processes import Process


def _reserve(stand: Stand, worker: Process, routing_key: str, url: str, count: int) -> float:
    # Emptied, so that counting its rows stays cheap.
    query(url, "TRUNCATE reservations")
    stand.queue_up(worker, routing_key, [workload.message(number) for number in range(count)])
    return watch_rows(url, "reservations", count, worker).per_second


def consumer(stand: Stand) -> None:
    textbook = stand.row("textbook consumer", "events/s", guarantees=TEXTBOOK_GUARANTEES)
    ours = stand.row("the warehouse's batch handler", "events/s", textbook)
    stand.stock_up()
    stand.empty_queue()
    warehouse, url = stand.spawn("warehouse", relay_mode="off"), stand.new_database("baseline")
    with stand.baseline("textbook_consumer", url) as process:
        theirs = partial(_reserve, stand, process, queue_names.ORDERS, url)
        mine = partial(_reserve, stand, warehouse.ready(), workload.EVENT_TYPE, stand.servers.database_url(WAREHOUSE))
        for warm_up in (theirs, mine):
            warm_up(LEAST_WORK)
        stand.compare({textbook: partial(theirs, stand.share(16)), ours: partial(mine, stand.share(2))})
