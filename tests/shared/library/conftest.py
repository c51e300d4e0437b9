"""The application in `application/`, outside the checkout, with the wheel installed and docs/library.md followed."""

import os
import re
import shutil
import sys
import textwrap
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from shared.testing.deployment import clean_environment
from shared.testing.ports import LOOPBACK, free_port, is_listening
from shared.testing.postgres import query
from shared.testing.processes import Process
from shared.topology import SERVICES_VARIABLE
from tests.support import ROOT, run

PAGE = dict(re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", (ROOT / "docs/library.md").read_text()))
ALREADY_INSTALLED = "sqlalchemy[asyncio]<2.1 asyncpg fastapi uvicorn structlog opentelemetry-sdk pytest".split()  # noqa: SIM905


def uv(*arguments, cwd):
    return run(sys.executable, "-m", "uv", *map(str, arguments), cwd=cwd).stdout


@pytest.fixture(scope="package")
def installed(tmp_path_factory):
    """With OLDEST=1 in the environment, each dependency is at the lowest version that the wheel allows."""
    folder = tmp_path_factory.mktemp("library")
    if os.getenv("OLDEST"):
        ranges = tomllib.loads((ROOT / "shared/pyproject.toml").read_text())["project"]["dependencies"]
        pins = [re.sub(r"\[.*\]|,.*", "", each).replace(">=", "==") for each in ranges]
    else:
        pins = re.findall(r"(?m)^(?!sqlalchemy).+", (ROOT / "requirements.lock").read_text())
    (folder / "pins.txt").write_text("\n".join(pins))
    uv("build", "--wheel", "--out-dir", folder, ROOT / "shared", cwd=folder)
    uv("venv", "--python", sys.executable, cwd=folder)
    install = "pip", "install", "--python=.venv/bin/python", "--constraint=pins.txt", "--compile-bytecode"
    uv(*install, *ALREADY_INSTALLED, cwd=folder)
    uv(*install, *folder.glob("*.whl"), cwd=folder)
    return folder


class Application:
    def __init__(self, installed, servers, folder, cleanup):
        self.python, self.servers, self._cleanup = str(installed / ".venv/bin/python"), servers, cleanup
        self.folder = shutil.copytree(Path(__file__).with_name("application"), folder / "application")
        for name in ("crm/handlers.py", "crm/main.py", "test_handlers.py"):
            (self.folder / name).write_text(PAGE[name])
        self.url = servers.postgres.url("crm", user="crm")
        self.env = {
            "DATABASE_URL": self.url.replace(":", "+asyncpg:", 1),
            "BROKER_URL": servers.broker.url(),
            "PYTHONPATH": "",
            SERVICES_VARIABLE: "",
            "PYTHONUNBUFFERED": "1",
        }

    def run(self, *module, check=True):
        return run(self.python, "-m", *module, cwd=self.folder, env=self.env, check=check)

    def sql(self, statement, *parameters):
        return query(self.url, statement, *parameters)

    def follow_the_page_in_env_py(self):
        path = self.folder / "migrations/env.py"
        path.write_text(
            re.sub(r" +context\.configure.*", textwrap.indent(PAGE["migrations/env.py"], "    "), path.read_text())
        )

    def serve(self, replicas=1):
        """Starts them together, and gives a client of the first and its log."""
        started = []
        for port in [free_port() for _ in range(replicas)]:
            command = [self.python, "-m", "uvicorn", "crm.served:app", "--no-access-log", f"--port={port}"]
            process = Process(command, self.folder / f"{port}.log", clean_environment() | self.env)
            self._cleanup.callback(process.kill)
            process.spawn()
            started.append((port, process))
        for port, process in started:
            process.wait_until("the application to listen", lambda: is_listening(port))  # noqa: B023
        port, process = started[0]
        client = httpx.Client(base_url=f"http://{LOOPBACK}:{port}", trust_env=False, timeout=60)
        return self._cleanup.enter_context(client), process.log


@pytest.fixture
def crm(installed, servers, tmp_path):
    servers.start()
    servers.postgres.drop_database("crm")
    servers.postgres.ensure_database("crm", owner="crm")
    with ExitStack() as cleanup:
        cleanup.callback(servers.broker.delete_queues, "crm.events", "crm.events.dead")
        application = Application(installed, servers, tmp_path, cleanup)
        application.run("alembic", "upgrade", "head")
        yield application
