"""The relay draining a backlog: beside its peers, and beside itself on tables that are in the way."""

from importlib.util import find_spec

from orderflow.bench.stand import WAREHOUSE, Flow, Stand
from orderflow.console import progress
from shared.testing.postgres import query
from shared.testing.processes import LaunchError

_BASELINES = {
    "faststream-outbox": ("faststream_relay", "faststream_outbox"),
    "bare aio-pika, no database": ("bare_publisher", "aio_pika"),
    "txoutbox": ("txoutbox_relay", "txoutbox"),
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


def relay(stand: Stand) -> None:
    rows = {name: stand.row(name, "events/s") for name in _BASELINES}
    ours = stand.row("orderflow relay", "events/s", rows["txoutbox"], ("at least", 1.25))
    for _ in stand.rounds:
        ours.record(_drain(stand, stand.new_outbox("small")).per_second)
        for name, (module, package) in _BASELINES.items():
            if not find_spec(package):
                progress.print(f'  {name} is not installed: pip install ".[peers]"')
                continue
            stand.empty_queue()
            with stand.baseline(module) as process:
                rows[name].record(stand.watch_queue(process, stand.events).per_second)


def big_tables(stand: Stand) -> None:
    many = 50 * stand.events
    blocked = many // 10
    progress.print(f"  filling tables with {2 * many + 2 * blocked:,} rows")
    pending, published, one, spread = map(stand.new_outbox, ("pending", "published", "one", "spread"))
    stand.insert_events(pending, many)
    stand.insert_events(published, many, published=True)
    query(one, _INSERT_BLOCKED, 1, blocked)
    query(spread, _INSERT_BLOCKED, blocked // 10, 10)
    cases = {
        f"{many:,} pending": pending,
        f"{many:,} published": published,
        f"{blocked:,} blocked in 1 aggregate": one,
        f"{blocked:,} blocked in {blocked // 10:,} aggregates": spread,
    }
    # Otherwise the server would do this by itself in the middle of some round.
    for url in cases.values():
        query(url, "VACUUM ANALYZE outbox_messages")
    query(stand.servers.postgres.url(), "CHECKPOINT")

    small = stand.row("small table", "events/s")
    rows = {name: stand.row(name, "events/s", small, ("at least", 0.8)) for name in cases}
    memory = stand.row("peak memory, worst case", "MiB", bound=("at most", 200))
    for _ in stand.rounds:
        small.record(_drain(stand, stand.new_outbox("small")).per_second)
        flows = {name: _drain(stand, url) for name, url in cases.items()}
        for name, flow in flows.items():
            rows[name].record(flow.per_second)
        memory.record(max(flow.peak_mib for flow in flows.values()))
    for database in ("pending", "published"):
        stand.servers.postgres.drop_database(database)
