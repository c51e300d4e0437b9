"""The relay draining a backlog: beside its peers, and beside itself on tables that are in the way."""

from functools import partial

from orderflow.console import progress
from orderflow.shop.bench.baselines import installed
from orderflow.shop.bench.stand import ORDERS, WAREHOUSE, Stand, side_by_side
from orderflow.shop.bench.watching import Flow
from shared.testing.postgres import query
from shared.testing.processes import LaunchError

# For each: its module, the package that it needs, and its share of the events.
_BASELINES = {
    "faststream-outbox": ("faststream_relay", "faststream_outbox", 8),
    "bare aio-pika, no database": ("bare_publisher", "aio_pika", 2),
    "txoutbox": ("txoutbox_relay", "txoutbox", 2),
}

# The first event of each aggregate has failed. Their subjects sort before all others.
_INSERT_BLOCKED = """
INSERT INTO outbox_messages (id, type, subject, sequence, payload, failed_at)
SELECT uuidv7(), 'order.noted.v1', '0-' || aggregate, sequence, '{}', CASE WHEN sequence = 1 THEN now() END
FROM generate_series(1, %s) AS aggregate, generate_series(1, %s) AS sequence
"""


def _drain(stand: Stand, url: str) -> Flow:
    """Adds one round's events to the table, and times the relay until as many have reached the queue."""
    stand.empty_queue()
    stand.insert_events(url, stand.events)
    [(started,)] = query(url, "SELECT now()")
    relay = stand.spawn("orders", "relay", database_url=url)
    flow = stand.watch_queue(relay, stand.events)
    relay.stop()
    [(marked,)] = query(url, "SELECT count(*) FROM outbox_messages WHERE published_at > %s", started)
    if marked != (arrived := stand.servers.broker.depth(WAREHOUSE.queue)):
        raise LaunchError(f"{arrived} messages arrived, but {marked} rows were marked")
    return flow


def _drain_small_table(stand: Stand) -> float:
    stand.sql(ORDERS.name, "TRUNCATE outbox_messages")
    return _drain(stand, stand.servers.database_url(ORDERS)).per_second


def _drain_by(stand: Stand, module: str, count: int) -> float:
    stand.empty_queue()
    with stand.baseline(module, stand.new_database("baseline"), events=count) as process:
        return stand.watch_queue(process, count).per_second


def relay(stand: Stand) -> None:
    rows = {name: stand.row(name, "events/s") for name in _BASELINES}
    ours = stand.row("orderflow relay", "events/s", rows["txoutbox"], ("at least", 1.1))
    peers = {
        rows[name]: partial(_drain_by, stand, module, max(stand.share(share), 2000))
        for name, (module, package, share) in _BASELINES.items()
        if installed(package)
    }
    stand.compare({**peers, ours: partial(_drain_small_table, stand)})


def big_tables(stand: Stand) -> None:
    many, blocked = stand.many, stand.many // 10
    progress.print(f"  filling tables with {2 * many + 2 * blocked:,} rows")
    urls = [stand.new_database(name, ORDERS) for name in ("pending", "published", "one", "spread")]
    pending, published, one, spread = urls
    side_by_side(
        partial(stand.insert_events, pending, many),
        partial(stand.insert_events, published, many, published=True),
        partial(query, one, _INSERT_BLOCKED, 1, blocked),
        partial(query, spread, _INSERT_BLOCKED, blocked // 10, 10),
    )
    stand.settle(*urls)
    peaks = []

    def drain(url: str) -> float:
        flow = _drain(stand, url)
        peaks.append(flow.peak_mib)
        return flow.per_second

    small = stand.row("small table", "events/s")
    cases = {
        f"{many:,} pending": pending,
        f"{many:,} published": published,
        f"{blocked:,} blocked in 1 aggregate": one,
        f"{blocked:,} blocked in {blocked // 10:,} aggregates": spread,
    }
    turns = [
        (stand.row(name, "events/s", small, ("at least", 0.8)), partial(drain, url)) for name, url in cases.items()
    ]
    # In the middle, the baseline is closest in time to all the others.
    turns.insert(2, (small, partial(_drain_small_table, stand)))
    stand.compare(dict(turns))
    stand.row("peak memory, worst case", "MiB", bound=("at most", 200)).record(max(peaks))
