"""Jobs that read and write one row: beside two job queues, and with a million jobs scheduled for later."""

from collections.abc import Callable
from contextlib import ExitStack

from orderflow.console import progress
from orderflow.shop.bench.baselines import installed
from orderflow.shop.bench.results import Row
from orderflow.shop.bench.specimen import SPECIMEN, WRITE_ENTRY, WRITE_IN_LOOP, WRITE_LIST
from orderflow.shop.bench.stand import LEAST_WORK, Stand
from orderflow.shop.bench.watching import watch_rows
from shared.testing.postgres import query
from shared.testing.processes import Process

_EACH = "FROM generate_series(1, %s) AS n"
_PAYLOAD = "jsonb_build_object('number', n)"
_ADD = f"INSERT INTO worker_jobs (id, type, payload, run_at) SELECT uuidv7(), '{{}}', {_PAYLOAD}, {{}} {_EACH}"
_ADD_FOR_LATER = _ADD.format(WRITE_ENTRY, "now() + interval '1 day' + n * interval '1 second'")
# For each peer: what adds its jobs, and its share of the events.
_PEERS = {
    "procrastinate": (
        f"INSERT INTO procrastinate_jobs (queue_name, task_name, args) SELECT 'default', 'write', {_PAYLOAD} {_EACH}",
        32,
    ),
    "pgqueuer": (
        "INSERT INTO pgqueuer (priority, status, entrypoint, payload)"
        f" SELECT 0, 'queued', 'write', convert_to({_PAYLOAD}::text, 'UTF8') {_EACH}",
        8,
    ),
}
_RATE = "SELECT (count(*) - 1) / extract(epoch FROM max(written_at) - min(written_at))::float8 FROM entries"


class _Contender:
    def __init__(self, worker: Process, url: str, add: str, count: int) -> None:
        self.peak_mib = 0.0
        self._worker, self._url, self._add, self._count = worker, url, add, count
        self._work_off(LEAST_WORK)

    def turn(self) -> float:
        return self._work_off(self._count)

    def _work_off(self, count: int) -> float:
        """Timed from the first job's row to the last, so that nobody's wait for its next look is counted."""
        query(self._url, "TRUNCATE entries")
        query(self._url, self._add, count)
        self.peak_mib = max(self.peak_mib, watch_rows(self._url, "entries", count, self._worker).peak_mib)
        return float(query(self._url, _RATE)[0][0])


def jobs(stand: Stand) -> None:
    stand.use_specimen()
    urls = [stand.new_database(name, SPECIMEN) for name in (SPECIMEN.name, "scheduled")]
    progress.print(f"  scheduling {stand.many:,} jobs")
    query(urls[1], _ADD_FOR_LATER, stand.many)
    stand.settle(urls[1])
    replicas = {url: stand.spawn(SPECIMEN.name, database_url=url, consumer_enabled=False) for url in urls}

    def contender(url: str, job_type: str, share: int) -> _Contender:
        return _Contender(replicas[url], url, _ADD.format(job_type, "now()"), stand.share(share))

    plain, crowded = (contender(url, WRITE_ENTRY, 8) for url in urls)
    in_loop, as_list = contender(urls[0], WRITE_IN_LOOP, 8), contender(urls[0], WRITE_LIST, 2)

    with ExitStack() as running:
        peers = {}
        for name in filter(installed, _PEERS):
            (add, share), url = _PEERS[name], stand.new_database(name)
            worker = running.enter_context(stand.baseline(f"{name}_worker", url))
            peers[name] = _Contender(worker, url, add, stand.share(share))
        turns: dict[Row, Callable[[], float]] = {stand.row(name, "jobs/s"): peer.turn for name, peer in peers.items()}
        ours = stand.row("orderflow jobs", "jobs/s", tuple(turns), ("at least", 0.7) if peers else None)
        later = stand.row(f"{stand.many:,} scheduled for later", "jobs/s", ours, ("at least", 0.8))
        looped = stand.row("on_batch, the same function in a loop", "jobs/s", tuple(turns))
        listed = stand.row("on_batch, written for a list", "jobs/s", tuple(turns), ("at least", 2) if peers else None)
        stand.compare(turns | {ours: plain.turn, later: crowded.turn, looped: in_loop.turn, listed: as_list.turn})
        stand.row(f"peak memory, {stand.many:,} scheduled", "MiB", bound=("at most", 200)).record(crowded.peak_mib)
