"""pytest fixtures. `-p shared.testing.fixtures` in pyproject.toml loads them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from ..inbox import Inbox
from ..jobs import Worker
from ..topology import listed_services
from .deployment import Deployment
from .harness import Harness
from .processes import Process
from .servers import Servers, throwaway


def pytest_configure() -> None:
    Process.preloads = True


@pytest.fixture(scope="session")
def _local_servers() -> Iterator[Servers]:
    # Tests kill processes, never the machine, so a commit is just as safe before it has reached the disk.
    with throwaway(broker=False, fsync=False) as started:
        yield started


@pytest.fixture
def database_server(_local_servers: Servers) -> Servers:
    """Like `servers`, but RabbitMQ, which is slow to start, need not be running."""
    _local_servers.start(broker=False)
    return _local_servers


@pytest.fixture(scope="session")
def servers(_local_servers: Servers) -> Servers:
    """A PostgreSQL and a RabbitMQ that belong to this test run."""
    _local_servers.start()
    return _local_servers


@pytest.fixture
def deployment(servers: Servers, tmp_path: Path) -> Iterator[Deployment]:
    """Empty databases and no queues. `deployment.start(name)` runs a service as a real process."""
    servers.reset()
    with Deployment(servers, tmp_path) as empty:
        yield empty


@pytest.fixture
def harness(database_server: Servers) -> Iterator[Callable[..., Harness]]:
    """`harness(name)` gives its handlers and jobs, or those of `inbox` and `worker`, on an empty database."""
    with ExitStack() as cleanup:

        def create(name: str, inbox: Inbox | None = None, worker: Worker | None = None, **settings: Any) -> Harness:
            service = listed_services()[name]
            database_server.reset_database(service)
            created = Harness(service, inbox, database_server.database_url(service), worker, **settings)
            cleanup.callback(created.close)
            return created

        yield create
