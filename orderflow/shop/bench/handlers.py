"""A handler that locks and updates a row, called for one event and in a loop, with the database near and far."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from yarl import URL

from orderflow.proxy import Proxy
from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import TEXTBOOK_GUARANTEES, installed, queue_names
from orderflow.shop.bench.results import Row
from orderflow.shop.bench.specimen import CREDITED, CREDITED_IN_LIST, SPECIMEN
from orderflow.shop.bench.stand import LEAST_WORK, Stand
from orderflow.shop.bench.watching import watch_rows
from shared.ids import new_id
from shared.testing.postgres import query
from shared.testing.processes import LaunchError, Process

FAR_MS = 5
RAISING_ONE_IN = 200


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


def _compare_at(stand: Stand, port: int, share: int, distance: str = "") -> None:
    """The contenders reach the database by `port`. The stand itself goes straight there."""
    our_url = stand.new_database(SPECIMEN.name, SPECIMEN)
    stand.empty_queue(SPECIMEN)
    replica = stand.spawn(SPECIMEN.name, database_url=URL(our_url).with_port(port), worker_enabled=False)

    def credit_by(worker: Process, routing_key: str, url: str, share: int, **options: bool) -> Callable[[], float]:
        _credit(stand, worker, routing_key, url, LEAST_WORK)
        return partial(_credit, stand, worker, routing_key, url, stand.share(share), **options)

    with ExitStack() as running:

        def peer(name: str, module: str, queue: str) -> dict[Row, Callable[[], float]]:
            url = stand.new_database(module)
            worker = running.enter_context(stand.baseline(module, str(URL(url).with_port(port))))
            return {stand.row(name, "events/s", guarantees=TEXTBOOK_GUARANTEES): credit_by(worker, queue, url, share)}

        turns = peer(f"textbook{distance}", "textbook_handler", queue_names.CREDITS)
        [textbook] = turns
        if not distance and installed("faststream"):
            turns |= peer("FastStream", "faststream_handler", queue_names.FASTSTREAM)
        ours = stand.row(f"one-event handler{distance}", "events/s", *turns)
        turns[ours] = credit_by(replica.ready(), CREDITED, our_url, share)
        in_loop = stand.row(f"in a loop{distance}", "events/s", textbook)
        turns[in_loop] = credit_by(replica, CREDITED_IN_LIST, our_url, share // 2)
        if not distance:
            raising = stand.row(f"1 in {RAISING_ONE_IN} raising", "events/s", ours)
            turns[raising] = credit_by(replica, CREDITED, our_url, share, raising=True)
        stand.compare(turns)
    replica.kill()


def handlers(stand: Stand) -> None:
    stand.use_specimen()
    port = stand.servers.postgres.port
    _compare_at(stand, port, share=16)
    with Proxy(port, answer_delay=FAR_MS / 1000) as far:
        _compare_at(stand, far.port, share=40, distance=f", {FAR_MS} ms away")
