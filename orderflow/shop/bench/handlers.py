"""A handler that locks and updates a row, called for one event and in a loop, with the database near and far."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import psycopg
from yarl import URL

from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import installed, queue_names
from orderflow.shop.bench.specimen import CREDITED, CREDITED_IN_LIST, SPECIMEN
from orderflow.shop.bench.stand import LEAST_WORK, Stand
from orderflow.shop.bench.watching import watch_rows
from shared.ids import new_id
from shared.testing.postgres import query
from shared.testing.processes import LaunchError, Process
from shared.testing.proxy import Proxy

FAR_MS = 5
RAISING_ONE_IN = 200
AGE_SAMPLE_SECONDS = 0.1

_OLDEST_TRANSACTION = """
SELECT coalesce(max(extract(epoch FROM clock_timestamp() - xact_start)), 0)::float8
FROM pg_stat_activity WHERE usename = %s
"""


def _credit(stand: Stand, worker: Process, routing_key: str, url: str, count: int, *, raising: bool = False) -> float:
    """Good events a second. Each event has an aggregate and a row to itself."""
    fresh = f"TRUNCATE accounts; INSERT INTO accounts SELECT generate_series(0, {count - 1}); ANALYZE accounts"
    query(url, fresh)
    bad = set(range(RAISING_ONE_IN // 2, count, RAISING_ONE_IN) if raising else ())
    events = [{"number": number, "raises": number in bad} for number in range(count)]
    event_type = CREDITED_IN_LIST if routing_key == CREDITED_IN_LIST else CREDITED
    stand.queue_up(worker, routing_key, [workload.envelope(event_type, str(new_id()), event) for event in events])
    flow = watch_rows(url, "accounts WHERE balance > 0", count - len(bad), worker)
    if {number for (number,) in query(url, "SELECT number FROM accounts WHERE balance <> 1")} != bad:
        raise LaunchError("an account was credited twice, or by a handler that raised")
    if raising:
        # Their later retries would run in another contender's turn.
        query(url, "DELETE FROM inbox_messages WHERE finished_at IS NULL")
    return flow.per_second


@contextmanager
def _transaction_ages(stand: Stand) -> Iterator[list[float]]:
    ages, done = [], threading.Event()

    def sample() -> None:
        with psycopg.connect(stand.servers.postgres.url(), autocommit=True) as connection:
            while not done.wait(AGE_SAMPLE_SECONDS):
                ages.append(connection.execute(_OLDEST_TRANSACTION, [SPECIMEN.name]).fetchall()[0][0])

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield ages
    finally:
        done.set()
        sampler.join()


def _round_trip_ms(url: str) -> float:
    samples = []
    with psycopg.connect(url, autocommit=True) as connection:
        for _ in range(50):
            started = time.perf_counter()
            connection.execute("SELECT")
            samples.append(1000 * (time.perf_counter() - started))
    return median(samples)


def _compare_at(stand: Stand, distance: str, port: int, textbook_share: int) -> None:
    """The contenders reach the database by `port`. The stand itself goes straight there."""
    textbook = stand.row(f"textbook, {distance}", "events/s")
    ours = stand.row(f"orderflow, {distance}", "events/s", textbook, ("at least", 0.8))
    in_loop = stand.row(f"orderflow, {distance}, in a loop", "events/s", textbook, ("at least", 1.3))
    raising = stand.row(f"orderflow, {distance}, 1 in {RAISING_ONE_IN} raising", "events/s", ours, ("at least", 0.5))
    our_url = stand.new_database(SPECIMEN.name, SPECIMEN)
    stand.empty_queue(SPECIMEN)
    replica = stand.spawn(SPECIMEN.name, database_url=URL(our_url).with_port(port), worker_enabled=False)

    def credit_by(worker: Process, routing_key: str, url: str, share: int, **options: bool) -> Callable[[], float]:
        _credit(stand, worker, routing_key, url, LEAST_WORK)
        return partial(_credit, stand, worker, routing_key, url, stand.share(share), **options)

    with ExitStack() as running:

        def credit_by_baseline(module: str, queue: str) -> Callable[[], float]:
            url = stand.new_database(module)
            worker = running.enter_context(stand.baseline(module, str(URL(url).with_port(port))))
            return credit_by(worker, queue, url, textbook_share)

        turns = {
            textbook: credit_by_baseline("textbook_handler", queue_names.CREDITS),
            ours: credit_by(replica.ready(), CREDITED, our_url, textbook_share),
            in_loop: credit_by(replica, CREDITED_IN_LIST, our_url, 10),
            raising: credit_by(replica, CREDITED, our_url, textbook_share, raising=True),
        }
        stand.compare(turns)
        if port == stand.servers.postgres.port and installed("faststream"):
            faststream = stand.row("FastStream", "events/s")
            beside_it = stand.row("orderflow, beside FastStream", "events/s", faststream)
            stand.compare(
                {faststream: credit_by_baseline("faststream_handler", queue_names.FASTSTREAM), beside_it: turns[ours]}
            )
    replica.kill()


def handlers(stand: Stand) -> None:
    stand.use_specimen()
    postgres = stand.servers.postgres
    with _transaction_ages(stand) as ages, Proxy(postgres.port, answer_delay=FAR_MS / 1000) as far:
        _compare_at(stand, "0 ms", postgres.port, textbook_share=16)
        _compare_at(stand, f"{FAR_MS} ms", far.port, textbook_share=32)
        stand.row(f"a bare query at {FAR_MS} ms", "ms").record(_round_trip_ms(postgres.url(port=far.port)))
    stand.row("longest inbox transaction", "s", bound=("at most", 2.5)).record(max(ages))
