"""The relay draining a backlog: beside its peers, and beside itself on tables that are in the way."""

from functools import partial

from orderflow.console import progress
from orderflow.shop.bench.baselines import installed
from orderflow.shop.bench.results import BOUNDED_MEMORY, FLAT_RATE
from orderflow.shop.bench.stand import ORDERS, WAREHOUSE, Stand, side_by_side
from orderflow.shop.bench.watching import Flow
from shared.testing.postgres import query
from shared.testing.processes import LaunchError

# For each: its module, the package that it needs, its share of the events, and what it guarantees.
_BASELINES = {
    "txoutbox": ("txoutbox_relay", "txoutbox", 2, "at least once, in order"),
    "bare aio-pika": ("bare_publisher", "aio_pika", 2, "nothing is stored"),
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


def _drain_by(stand: Stand, module: str, share: int) -> float:
    count = max(stand.share(share), 2000)
    stand.empty_queue()
    with stand.baseline(module, stand.new_database("baseline"), events=count) as process:
        return stand.watch_queue(process, count).per_second


def relay(stand: Stand) -> None:
    peers = {
        stand.row(name, "events/s", guarantees=guarantees): partial(_drain_by, stand, module, share)
        for name, (module, package, share, guarantees) in _BASELINES.items()
        if installed(package)
    }
    stand.compare({**peers, stand.row("the relay", "events/s", *peers): partial(_drain_small_table, stand)})


def big_tables(stand: Stand) -> None:
    many, blocked = stand.many, stand.many // 10
    progress.print(f"  filling tables with {2 * many + 2 * blocked:,} rows")
    urls = [stand.new_database(name, ORDERS) for name in ("pending", "published", "one", "spread")]
    pending, published, one, spread = urls
    # A backlog that has only just been committed, of which the planner knows nothing. A vacuum that began by itself
    # would take a core from whichever contender had its turn.
    query(pending, "ALTER TABLE outbox_messages SET (autovacuum_enabled = false)")
    side_by_side(
        partial(stand.insert_events, pending, many),
        partial(stand.insert_events, published, many, published=True),
        partial(query, one, _INSERT_BLOCKED, 1, blocked),
        partial(query, spread, _INSERT_BLOCKED, blocked // 10, 10),
    )
    stand.settle(published, one, spread)
    peaks = []

    def drain(url: str) -> float:
        flow = _drain(stand, url)
        peaks.append(flow.peak_mib)
        return flow.per_second

    small = stand.row("small table", "events/s")
    cases = {
        f"{many:,} pending, unvacuumed": pending,
        f"{many:,} published": published,
        f"{blocked:,} blocked, 1 aggregate": one,
        f"{blocked:,} blocked, {blocked // 10:,} aggregates": spread,
    }
    turns = [(stand.row(name, "events/s", small, check=FLAT_RATE), partial(drain, url)) for name, url in cases.items()]
    # In the middle, the baseline is closest in time to all the others.
    turns.insert(2, (small, partial(_drain_small_table, stand)))
    stand.compare(dict(turns))
    stand.row("peak memory", "MiB", check=BOUNDED_MEMORY).record(max(peaks))
