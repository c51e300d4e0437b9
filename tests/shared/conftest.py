"""The tests of `shared`. They run on the two small services in `lab`, and know nothing of the example."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from shared.testing.deployment import Deployment
from shared.testing.harness import Harness
from shared.testing.ports import LOOPBACK, free_port
from shared.topology import SERVICES_VARIABLE
from tests.shared.lab import RECEIVER


@pytest.fixture(autouse=True)
def _lab(monkeypatch):
    monkeypatch.setenv(SERVICES_VARIABLE, "tests.shared.lab:SERVICES")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


@pytest.fixture
def replica(database_server):
    """`replica(inbox, worker)` is another harness, on the receiver's database as it is."""
    url = database_server.database_url(RECEIVER)
    with ExitStack() as cleanup:
        yield lambda inbox=None, worker=None: cleanup.enter_context(closing(Harness(RECEIVER, inbox, url, worker)))


@pytest.fixture
def site(database_server, tmp_path):
    """For real processes of the receiver that need no broker."""
    database_server.reset_database(RECEIVER)
    with Deployment(database_server, tmp_path) as deployment:
        deployment.defaults["broker_url"] = f"amqp://{LOOPBACK}:{free_port()}"
        yield deployment
