"""The test stand: it prepares work, starts contenders as processes of their own, and counts what arrives."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
from psycopg.types.json import Jsonb

from orderflow.bench import workload
from orderflow.bench.results import Bound, Row
from shared.broker import queues
from shared.contracts.services import SERVICES
from shared.testing.deployment import Deployment
from shared.testing.postgres import query
from shared.testing.processes import LaunchError, Process
from shared.testing.servers import Servers

ORDERS, WAREHOUSE = SERVICES["orders"], SERVICES["warehouse"]
SAMPLE_SECONDS = 0.05

_INSERT_EVENTS = """
INSERT INTO outbox_messages (id, type, subject, sequence, payload, published_at)
SELECT uuidv7(), %s, uuidv7(), 1, %s, CASE WHEN %s THEN now() END FROM generate_series(1, %s)
"""


class Flow(NamedTuple):
    per_second: float
    peak_mib: float


async def watch(count: Callable[[], Awaitable[int]], target: int, worker: Process) -> Flow:
    """The rate from the first arrival to the last, so that starting the process is not counted."""
    first: tuple[float, int] | None = None
    memory, peak = psutil.Process(worker.pid), 0
    while worker.running:
        arrived, moment = await count(), time.perf_counter()
        peak = max(peak, memory.memory_info().rss)
        if arrived >= target:
            if first is None:
                raise LaunchError("the work was over too quickly to time; raise --events")
            return Flow((arrived - first[1]) / (moment - first[0]), peak / 2**20)
        if arrived and not first:
            first = (moment, arrived)
        await asyncio.sleep(SAMPLE_SECONDS)
    raise LaunchError(f"a contender exited early:\n{worker.log.read_text()[-2000:]}")


class Stand(Deployment):
    def __init__(self, servers: Servers, logs: Path, part: str, events: int, rounds: int) -> None:
        super().__init__(servers, logs)
        self.events, self.rounds = events, range(rounds)
        self.rows: list[Row] = []
        self._part = part

    def row(self, name: str, unit: str, beside: Row | None = None, bound: Bound | None = None) -> Row:
        self.rows.append(Row(self._part, name, unit, beside, bound))
        return self.rows[-1]

    def new_outbox(self, database: str) -> str:
        """An empty order database. Returns its URL."""
        self.servers.postgres.drop_database(database)
        self.servers.migrate(ORDERS, database)
        return self.servers.postgres.url(database, user=ORDERS.name)

    def insert_events(self, url: str, count: int, *, published: bool = False) -> None:
        payload = Jsonb(workload.payload(0, "00000000-0000-7000-8000-000000000000"))
        query(url, _INSERT_EVENTS, workload.EVENT_TYPE, payload, published, count)

    def stock_up(self) -> None:
        self.sql("warehouse", "INSERT INTO stock SELECT unnest(%s::text[]), %s", workload.SKUS, workload.UNITS)

    def empty_queue(self) -> None:
        self.servers.broker.delete_queues(WAREHOUSE.queue)
        self.servers.broker.call(lambda link: queues.declare(link, WAREHOUSE))

    def watch_queue(self, worker: Process, target: int) -> Flow:
        return self.servers.broker.call(
            lambda link: watch(lambda: queues.depth(link, WAREHOUSE.queue), target, worker), seconds=3600
        )

    @contextmanager
    def baseline(self, module: str, **settings: object) -> Iterator[Process]:
        """Runs one of `baselines/` on an empty database, with its settings as environment variables."""
        postgres = self.servers.postgres
        postgres.drop_database("baseline")
        postgres.ensure_database("baseline", owner=ORDERS.name)
        settings |= {"database_url": self.baseline_url, "broker_url": self.servers.broker.url(), "events": self.events}
        process = Process(
            [sys.executable, "-m", f"{__package__}.baselines.{module}"],
            self.logs / f"{module}.log",
            self.environment | {name.upper(): str(value) for name, value in settings.items()},
        )
        process.spawn()
        try:
            yield process
        finally:
            process.kill()

    @property
    def baseline_url(self) -> str:
        return self.servers.postgres.url("baseline", user=ORDERS.name)
