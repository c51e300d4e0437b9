"""One PostgreSQL and one RabbitMQ in a folder: what `up`, the tests, the drills and the benchmark run on."""

import fcntl
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..migrations import schema
from ..topology import Service, listed_services
from .ports import kept_port
from .postgres import Postgres
from .processes import LaunchError
from .rabbitmq import RabbitMQ


def stored_secret(path: Path) -> str:
    """Generated on first use, and readable by its owner alone."""
    path.touch(mode=0o600)
    if not path.read_text():
        path.write_text(secrets.token_hex(24))
    return path.read_text()


@dataclass
class Servers:
    folder: Path
    postgres: Postgres
    broker: RabbitMQ
    # Which history each service's template database was made from.
    _templates: dict[str, schema.History] = field(default_factory=dict, init=False)

    def start(self, *, broker: bool = True) -> None:
        """Starts whichever is not running."""
        if broker and not self.broker.process.running:
            self.broker.spawn()
        if not self.postgres.process.running:
            self.postgres.start()
        if broker:
            self.broker.wait_until_ready()

    def database_url(self, service: Service, port: int | None = None) -> str:
        return self.postgres.url(service.name, user=service.name, port=port)

    def migrate(self, service: Service, database: str) -> None:
        self.postgres.ensure_database(database, owner=service.name)
        schema.migrate(service, self.postgres.url(database, user=service.name))

    def reset_database(self, service: Service) -> None:
        """An empty, migrated database, cloned from a template."""
        template, history = f"{service.name}_template", schema.history_of(service)
        if self._templates.get(service.name) != history:
            self.postgres.drop_database(template)
            self.migrate(service, template)
            self._templates[service.name] = history
        self.postgres.copy_database(template, service.name, owner=service.name)

    def reset(self) -> None:
        """Empty databases and no queues."""
        self.start()
        services = listed_services()
        for service in services.ours:
            self.reset_database(service)
        self.broker.delete_queues(*(name for each in services for name in (each.queue, each.dead_letter_queue)))


class InUse(LaunchError):
    pass


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUse(f"{folder} is in use by another run") from None
        yield


@contextmanager
def running(folder: Path, *, durable: bool = True, broker: bool = True, fsync: bool = True) -> Iterator[Servers]:
    """Data that is not `durable` will be thrown away, so its servers need no orderly shutdown."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder), ExitStack() as cleanup:
        postgres = Postgres(
            folder / "postgres", stored_secret(folder / "postgres.secret"), port=kept_port(folder / "postgres.port")
        )
        if not fsync:
            postgres.settings["fsync"] = "off"
        cleanup.callback(postgres.stop)
        rabbitmq = RabbitMQ(
            folder / "rabbitmq", stored_secret(folder / "rabbitmq.secret"), port=kept_port(folder / "rabbitmq.port")
        )
        cleanup.callback(rabbitmq.stop, 30 if durable else 0)
        servers = Servers(folder, postgres, rabbitmq)
        servers.start(broker=broker)
        yield servers


@contextmanager
def throwaway(*, broker: bool = True, fsync: bool = True) -> Iterator[Servers]:
    with (
        tempfile.TemporaryDirectory(prefix="orderflow-") as folder,
        running(Path(folder), durable=False, broker=broker, fsync=fsync) as servers,
    ):
        yield servers
