"""Jobs that read and write one row: beside three job queues, and with many jobs scheduled for later."""

from contextlib import ExitStack
from functools import cache, partial

from orderflow.console import progress
from orderflow.shop.bench.baselines import installed
from orderflow.shop.bench.results import BOUNDED_MEMORY, FLAT_RATE
from orderflow.shop.bench.specimen import SPECIMEN, WRITE_ENTRY, WRITE_IN_LOOP, WRITE_LIST
from orderflow.shop.bench.stand import LEAST_WORK, Stand
from orderflow.shop.bench.watching import watch_rows
from shared.testing.postgres import query
from shared.testing.processes import Process

_EACH = "FROM generate_series(1, %s) AS n"
_PAYLOAD = "jsonb_build_object('number', n)"
_ADD = f"INSERT INTO worker_jobs (id, type, payload, run_at) SELECT uuidv7(), '{{}}', {_PAYLOAD}, {{}} {_EACH}"
_ADD_FOR_LATER = _ADD.format(WRITE_ENTRY, "now() + interval '1 day' + n * interval '1 second'")
_AT_LEAST_ONCE = "a crash can repeat the effect"
# For each peer: what it guarantees, its share of the events, and what adds its jobs.
_PEERS = {
    "DBOS": (
        "one effect",
        80,
        f"SELECT dbos.enqueue_workflow('write', 'jobs', named_args => {_PAYLOAD}::json) {_EACH}",
    ),
    "pgqueuer": (
        _AT_LEAST_ONCE,
        12,
        "INSERT INTO pgqueuer (priority, status, entrypoint, payload)"
        f" SELECT 0, 'queued', 'write', convert_to({_PAYLOAD}::text, 'UTF8') {_EACH}",
    ),
    "procrastinate": (
        _AT_LEAST_ONCE,
        40,
        f"INSERT INTO procrastinate_jobs (queue_name, task_name, args) SELECT 'default', 'write', {_PAYLOAD} {_EACH}",
    ),
}
_RATE = "SELECT (count(*) - 1) / extract(epoch FROM max(written_at) - min(written_at))::float8 FROM entries"


class _Contender:
    def __init__(self, worker: Process, url: str, add: str, count: int) -> None:
        self.peak_mib = 0.0
        self.worker, self._url, self._add, self._count = worker, url, add, count
        self._work_off(LEAST_WORK)

    def turn(self) -> float:
        return self._work_off(self._count)

    def _work_off(self, count: int) -> float:
        """Timed from the first job's row to the last, so that nobody's wait for its next look is counted."""
        query(self._url, "TRUNCATE entries")
        query(self._url, self._add, count)
        self.peak_mib = max(self.peak_mib, watch_rows(self._url, "entries", count, self.worker).peak_mib)
        return float(query(self._url, _RATE)[0][0])


def jobs(stand: Stand) -> None:
    stand.use_specimen()
    urls = [stand.new_database(name, SPECIMEN) for name in (SPECIMEN.name, "scheduled")]
    scheduled = stand.many // 2
    progress.print(f"  scheduling {scheduled:,} jobs")
    query(urls[1], _ADD_FOR_LATER, scheduled)
    stand.settle(urls[1])
    replicas = {url: stand.spawn(SPECIMEN.name, database_url=url, consumer_enabled=False) for url in urls}

    def contender(url: str, job_type: str, share: int) -> _Contender:
        return _Contender(replicas[url], url, _ADD.format(job_type, "now()"), stand.share(share))

    plain, crowded = (contender(url, WRITE_ENTRY, 16) for url in urls)
    in_loop, as_list = contender(urls[0], WRITE_IN_LOOP, 8), contender(urls[0], WRITE_LIST, 2)

    with ExitStack() as running:

        @cache
        def peer(name: str) -> _Contender:
            (_, share, add), url = _PEERS[name], stand.new_database(name.lower())
            worker = running.enter_context(stand.baseline(f"{name.lower()}_worker", url))
            return _Contender(worker, url, add, stand.share(share))

        def turn_of(name: str) -> float:
            """Paused between its turns, in which its polling would take from the others."""
            rate = peer(name).turn()
            peer(name).worker.pause()
            return rate

        peers = {
            name: stand.row(name, "jobs/s", guarantees=_PEERS[name][0]) for name in _PEERS if installed(name.lower())
        }
        fastest = [row for name, row in peers.items() if name == "pgqueuer"]
        ours = stand.row("one job", "jobs/s", *peers.values())
        stand.compare(
            {
                **{row: partial(turn_of, name) for name, row in peers.items()},
                ours: plain.turn,
                stand.row(f"{scheduled:,} scheduled", "jobs/s", ours, check=FLAT_RATE): crowded.turn,
                stand.row("in a loop", "jobs/s", *fastest): in_loop.turn,
                stand.row("written for a list", "jobs/s", *fastest): as_list.turn,
            }
        )
        stand.row("peak memory", "MiB", check=BOUNDED_MEMORY).record(crowded.peak_mib)
