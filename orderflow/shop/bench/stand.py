"""The test stand: it prepares work, and starts contenders as processes of their own."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from psycopg.types.json import Jsonb

from orderflow.console import progress
from orderflow.shop.bench import specimen, workload
from orderflow.shop.bench.results import Check, Row
from orderflow.shop.bench.watching import Flow, watch
from shared.broker import queues
from shared.contracts.services import SERVICES
from shared.testing.deployment import Deployment
from shared.testing.postgres import query
from shared.testing.processes import Process
from shared.testing.servers import Servers
from shared.topology import SERVICES_VARIABLE, Service

ORDERS, WAREHOUSE = SERVICES["orders"], SERVICES["warehouse"]
LEAST_WORK = 200

_INSERT_EVENTS = """
INSERT INTO outbox_messages (id, type, subject, sequence, payload, published_at)
SELECT uuidv7(), %s, uuidv7(), 1, %s, CASE WHEN %s THEN now() END FROM generate_series(1, %s)
"""


def side_by_side(*tasks: Callable[[], object]) -> None:
    """For filling tables, where one statement keeps only one core busy."""
    with ThreadPoolExecutor() as threads:
        for task in [threads.submit(task) for task in tasks]:
            task.result()


def failure(error: Exception) -> str:
    """Prints all of the error, and returns its first line for the report."""
    progress.print(f"  failed: {type(error).__name__}: {error}")
    return f"{type(error).__name__}: {error}".splitlines()[0]


class Stand(Deployment):
    """One part's processes and rows. Every size follows from `events`."""

    def __init__(self, servers: Servers, logs: Path, part: str, events: int, rounds: int) -> None:
        super().__init__(servers, logs)
        self.events, self.many = events, 50 * events
        self.rows: list[Row] = []
        self._part, self._rounds = part, rounds

    def share(self, divisor: int) -> int:
        """A slow contender gets less work, so that each one's turn takes a few seconds."""
        return max(self.events // divisor, LEAST_WORK)

    def row(self, name: str, unit: str, *beside: Row, check: Check | None = None, guarantees: str = "") -> Row:
        self.rows.append(Row(self._part, name, unit, beside, check, guarantees))
        return self.rows[-1]

    def compare(self, turns: Mapping[Row, Callable[[], float]]) -> None:
        """Contenders take turns, so that a change in the machine's pace hits them alike. One that fails drops out."""
        for number in range(self._rounds):
            # Every other round runs backwards, so that nobody always follows the same contender.
            for row in [row for row in turns if not row.error][:: -1 if number % 2 else 1]:
                try:
                    row.record(turns[row]())
                except Exception as error:
                    row.error = failure(error)

    def use_specimen(self) -> None:
        """From here on, the one service that can be started is the specimen."""
        self.services = specimen.SERVICES
        self.environment[SERVICES_VARIABLE] = f"{specimen.__name__}:SERVICES"
        self.defaults["relay_mode"] = "off"

    def new_database(self, name: str, service: Service | None = None) -> str:
        """An empty database, with the service's tables if one is given. Returns its URL."""
        owner = (service or ORDERS).name
        self.servers.postgres.drop_database(name)
        self.servers.postgres.ensure_database(name, owner=owner)
        if service:
            self.servers.migrate(service, name)
        return self.servers.postgres.url(name, user=owner)

    def settle(self, *urls: str) -> None:
        """After filling tables. Otherwise the server would do this by itself in the middle of some round."""
        side_by_side(*(partial(query, url, "VACUUM ANALYZE") for url in urls))
        query(self.servers.postgres.url(), "CHECKPOINT")

    def insert_events(self, url: str, count: int, *, published: bool = False) -> None:
        payload = Jsonb(workload.payload(0, "00000000-0000-7000-8000-000000000000"))
        query(url, _INSERT_EVENTS, workload.EVENT_TYPE, payload, published, count)

    def list_prices(self) -> None:
        statement = "INSERT INTO prices (currency, sku, unit_price_minor) SELECT 'USD', unnest(%s::text[]), %s"
        self.sql("orders", statement, workload.SKUS, workload.UNIT_PRICE)

    def stock_up(self) -> None:
        self.sql("warehouse", "INSERT INTO stock SELECT unnest(%s::text[]), %s", workload.SKUS, workload.UNITS)

    def empty_queue(self, subscriber: Service = WAREHOUSE) -> None:
        self.servers.broker.delete_queues(subscriber.queue)
        self.servers.broker.call(lambda connection: queues.declare(connection, subscriber))

    def queue_up(self, worker: Process, routing_key: str, bodies: Sequence[bytes]) -> None:
        """Pauses the worker, so that it meets a backlog with its connections open and its code warm."""
        worker.pause()
        for start in range(0, len(bodies), 2000):
            self.servers.broker.publish(routing_key, bodies[start : start + 2000])

    def watch_queue(self, worker: Process, target: int, *, from_now: bool = False) -> Flow:
        return self.servers.broker.call(
            lambda connection: watch(
                lambda: queues.depth(connection, WAREHOUSE.queue), target, worker, from_now=from_now
            ),
            seconds=3600,
        )

    @contextmanager
    def baseline(self, module: str, database_url: str, **settings: object) -> Iterator[Process]:
        """Runs one of `baselines/`, with its settings as environment variables."""
        settings |= {"database_url": database_url, "broker_url": self.servers.broker.url()}
        log = self.logs / f"{module}.log"
        log.write_text("")
        process = Process(
            [sys.executable, "-m", f"{__package__}.baselines.{module}"],
            log,
            self.environment | {name.upper(): str(value) for name, value in settings.items()},
        )
        process.spawn()
        try:
            process.wait_until(f"{module} to be ready", lambda: workload.READY in log.read_text())
            yield process
        finally:
            process.kill()
