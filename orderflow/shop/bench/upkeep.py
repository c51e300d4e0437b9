"""What looks after the tables, when they are large: the CDC stream, a scrape, the audit and the retention sweep."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from orderflow.console import progress
from orderflow.shop.bench.crowd import shop
from orderflow.shop.bench.orders import customer_token
from orderflow.shop.bench.results import BOUNDED_MEMORY
from orderflow.shop.bench.stand import LEAST_WORK, ORDERS, Stand, side_by_side
from shared.testing.ports import free_port
from shared.testing.postgres import query
from shared.testing.processes import LaunchError, Process
from shared.testing.waiting import until

SAMPLE_SECONDS = 0.1
LONGEST_SECONDS = 600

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
_OLDEST = "SELECT id FROM outbox_messages WHERE created_at < now() - interval '30 min' ORDER BY created_at, id LIMIT 1"
_EVENTS = {
    "orders": {"sent": "order.created.v1", "got": "reservation.rejected.v1", "peer": "/warehouse"},
    "warehouse": {"sent": "reservation.rejected.v1", "got": "order.created.v1", "peer": "/orders"},
}


def _peak_mib(process: Process, done: Callable[[], object]) -> float:
    peak, deadline = 0, time.monotonic() + LONGEST_SECONDS
    with suppress(psutil.NoSuchProcess):
        while not done():
            if time.monotonic() > deadline:
                raise LaunchError(f"not done after {LONGEST_SECONDS} s: {process.log.read_text()[-1000:]}")
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(SAMPLE_SECONDS)
    return peak / 2**20


def _stream_and_scrape(stand: Stand) -> None:
    many, url = stand.many // 2, stand.new_database("huge", ORDERS)
    # The stand decides when the table is vacuumed, rather than wait for the server's next visit.
    query(url, "ALTER TABLE outbox_messages SET (autovacuum_enabled = false)")
    nowhere = stand.servers.broker.url(free_port())
    relay = stand.spawn("orders", "relay", database_url=url, relay_mode="cdc", broker_url=nowhere).ready()
    until("the stream", lambda: relay.metric("outbox_cdc_streaming"))
    stand.insert_events(url, many)
    [(committed,)] = query(url, "SELECT pg_current_wal_lsn()")
    read = "SELECT 1 FROM pg_replication_slots WHERE confirmed_flush_lsn >= %s::pg_lsn AND database = 'huge'"
    memory = stand.row(f"CDC, {many:,} in one commit", "MiB", check=BOUNDED_MEMORY)
    memory.record(_peak_mib(relay, lambda: query(url, read, committed)))

    def scrape() -> float:
        started = time.perf_counter()
        if relay.metric("outbox_pending_messages") != many:
            raise LaunchError("the scrape did not count every row")
        return time.perf_counter() - started

    stand.compare({stand.row("/metrics after that commit", "s"): scrape})
    query(url, "VACUUM ANALYZE outbox_messages")
    stand.compare({stand.row("/metrics after a vacuum", "s"): scrape})
    relay.stop()
    stand.servers.postgres.drop_database("huge")


def _finished(stand: Stand) -> int:
    return stand.many // 4


def _fill(stand: Stand, name: str, clash: str = "") -> None:
    for rows in (_RECORDS[name], *_MESSAGES):
        stand.sql(name, f"{_IDS} INSERT INTO {rows}{clash}".format(count=_finished(stand), **_EVENTS[name]))


def _audit(stand: Stand) -> None:
    environment = stand.environment | stand.variables("orders") | stand.variables("warehouse")
    audit = Process([sys.executable, "-m", "orderflow", "audit"], stand.logs / "audit.log", environment)
    audit.spawn()
    try:
        peak = _peak_mib(audit, lambda: not audit.running)
    finally:
        code = audit.stop()
    if code or f"Checked {_finished(stand)} orders" not in audit.log.read_text():
        raise LaunchError(f"the audit failed: {audit.log.read_text()[-1000:]}")
    stand.row(f"audit, {_finished(stand):,} orders", "MiB", check=BOUNDED_MEMORY).record(peak)


def _sweep(stand: Stand) -> None:
    """Orders on two replicas. In the sweep's turn, two stand-alone relays remove the old rows as fast as they may."""
    calm = stand.row("no sweep", "orders/s")
    sweeping = stand.row("orders during a sweep", "orders/s", calm)
    ports = [replica.port for replica in stand.start("orders", "orders", consumer_enabled=False)]

    def rate(count: int = stand.share(32)) -> float:
        return shop(ports, customer_token(stand), count).per_second(0, count)

    def rate_while_sweeping() -> float:
        if not stand.sql(ORDERS.name, _OLDEST):
            _fill(stand, ORDERS.name, " ON CONFLICT DO NOTHING")
        oldest = stand.sql(ORDERS.name, _OLDEST)
        sweepers = [stand.spawn("orders", "relay", retention_seconds=1800) for _ in ports]
        for sweeper in sweepers:
            sweeper.ready()
        measured = rate()
        for sweeper in sweepers:
            if errors := sweeper.logged("interrupted"):
                raise LaunchError(f"a task failed: {errors[0]}")
            sweeper.stop()
        if stand.sql(ORDERS.name, _OLDEST) == oldest:
            raise LaunchError("the sweep removed nothing")
        return measured

    rate(LEAST_WORK)
    stand.compare({calm: rate, sweeping: rate_while_sweeping})


def upkeep(stand: Stand) -> None:
    _stream_and_scrape(stand)
    progress.print(f"  filling both databases with {_finished(stand):,} finished orders")
    side_by_side(*(partial(_fill, stand, name) for name in _RECORDS))
    stand.settle(*(stand.servers.database_url(stand.services[name]) for name in _RECORDS))
    _audit(stand)
    _sweep(stand)
