"""What looks after the tables, at a million rows: the CDC stream, a scrape, the audit and the retention sweep."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
import uvloop

from orderflow.bench.client import place_orders
from orderflow.bench.results import Row
from orderflow.bench.stand import ORDERS, SAMPLE_SECONDS, Stand
from orderflow.console import progress
from shared.testing.ports import free_port
from shared.testing.postgres import query
from shared.testing.processes import LaunchError, Process
from shared.testing.waiting import until

# Finished orders of an hour ago, as both services would have left them.
_IDS = "WITH ids AS (SELECT lpad(to_hex(n), 32, '0')::uuid AS id FROM generate_series(1, {count}) AS n)"
_THEN = "now() - interval '1 hour'"
_RECORDS = {
    "orders": f"orders SELECT id, 'c', NULL, 'rejected', 'short', 'USD', 0, '[]', 1, {_THEN}, {_THEN} FROM ids",
    "warehouse": "reservations SELECT id, 'rejected', 'short', '[]', 1 FROM ids",
}
_MESSAGES = (
    "outbox_messages (id, type, subject, sequence, payload, created_at, published_at)"
    f" SELECT id, '{{sent}}', id, 1, '0', {_THEN}, {_THEN} FROM ids",
    "inbox_messages (id, source, event_id, type, subject, sequence, body, state, created_at, finished_at)"
    f" SELECT id, '{{peer}}', id, '{{got}}', id, 1, '', 'processed', {_THEN}, {_THEN} FROM ids",
    "inbox_positions SELECT id, '{peer}', 1 FROM ids",
)
_EVENTS = {
    "orders": {"sent": "order.created.v1", "got": "reservation.rejected.v1", "peer": "/warehouse"},
    "warehouse": {"sent": "reservation.rejected.v1", "got": "order.created.v1", "peer": "/orders"},
}


def _peak_mib(process: Process, done: Callable[[], object]) -> float:
    peak = 0
    with suppress(psutil.NoSuchProcess):
        while not done():
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(SAMPLE_SECONDS)
    return peak / 2**20


def _stream_and_scrape(stand: Stand, many: int) -> None:
    url = stand.new_outbox("huge")
    nowhere = stand.servers.broker.url(free_port())
    relay = stand.spawn("orders", "relay", database_url=url, relay_mode="cdc", broker_url=nowhere).ready()
    until("the stream", lambda: relay.metric("outbox_cdc_streaming"))
    stand.insert_events(url, many)
    [(committed,)] = query(url, "SELECT pg_current_wal_lsn()")
    read = "SELECT 1 FROM pg_replication_slots WHERE confirmed_flush_lsn >= %s::pg_lsn"
    memory = stand.row(f"CDC, {many:,} rows in one commit, broker away", "MiB", bound=("at most", 200))
    memory.record(_peak_mib(relay, lambda: query(url, read, committed)))

    def scrape(row: Row) -> None:
        for _ in stand.rounds:
            started = time.perf_counter()
            if relay.metric("outbox_pending_messages") != many:
                raise LaunchError("the scrape did not count every row")
            row.record(time.perf_counter() - started)

    scrape(stand.row(f"/metrics, {many:,} pending, straight after that commit", "s"))
    vacuumed = "SELECT 1 FROM pg_stat_user_tables WHERE relname = 'outbox_messages' AND autovacuum_count > 0"
    until("autovacuum", lambda: query(url, vacuumed), seconds=600)
    scrape(stand.row("the same once autovacuum has passed", "s", bound=("at most", 1)))
    relay.stop()
    stand.servers.postgres.drop_database("huge")


def _audit(stand: Stand, many: int) -> None:
    environment = stand.environment | stand.variables("orders") | stand.variables("warehouse")
    audit = Process([sys.executable, "-m", "orderflow", "audit"], stand.logs / "audit.log", environment)
    audit.spawn()
    memory = stand.row(f"audit, {many:,} orders", "MiB", bound=("at most", 200))
    memory.record(_peak_mib(audit, lambda: not audit.running))
    if audit.stop() or f"Checked {many} orders" not in audit.log.read_text():
        raise LaunchError(f"the audit failed: {audit.log.read_text()[-1000:]}")


def _sweep(stand: Stand) -> None:
    """Orders keep coming until the old rows are gone. The figure is the rate over that whole time."""
    calm = stand.row("orders, two replicas", "orders/s")
    sweeping = stand.row("the same while they sweep", "orders/s", calm, ("at least", 0.5))
    old = "SELECT 1 FROM {}_messages WHERE created_at < now() - interval '30 min' ORDER BY created_at LIMIT 1"
    for row, retention in ((calm, 86400), (sweeping, 1800)):
        replicas = stand.start("orders", "orders", retention_seconds=retention, consumer_enabled=False)
        ports, token = [replica.port for replica in replicas], stand.token("orders", "bench", "orders")
        placed, started = 0, time.perf_counter()
        while placed < stand.events // 2 or (
            row is sweeping and any(stand.sql(ORDERS.name, old.format(box)) for box in ("outbox", "inbox"))
        ):
            uvloop.run(place_orders(ports, token, 1000))
            placed += 1000
        row.record(placed / (time.perf_counter() - started))
        for replica in replicas:
            if errors := replica.logged("interrupted"):
                raise LaunchError(f"a task failed: {errors[0]}")
            replica.stop()


def upkeep(stand: Stand) -> None:
    """Apart from the scrape, each is one long round."""
    many = 50 * stand.events
    _stream_and_scrape(stand, many)
    progress.print(f"  filling both databases with {many:,} finished orders")
    for name, records in _RECORDS.items():
        for rows in (records, *_MESSAGES):
            stand.sql(name, f"{_IDS} INSERT INTO {rows}".format(count=many, **_EVENTS[name]))
        stand.sql(name, "VACUUM ANALYZE")
    _audit(stand, many)
    _sweep(stand)
