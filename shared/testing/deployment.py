"""The services as real processes on the local servers."""

import json
import os
import sys
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, Self

import httpx
from pydantic import SecretStr

from ..settings import TokenSettings
from ..topology import Service, listed_services
from ..web.auth import issue_token
from . import postgres
from .ports import LOOPBACK, free_port
from .processes import Process
from .servers import Servers, stored_secret

TOKEN_SECONDS = 24 * 3600


def clean_environment() -> dict[str, str]:
    """This process's environment without what points at other servers."""
    # Without cached bytecode, each process would compile every library again, which takes seconds.
    foreign = ("PG", "OTEL_", "PYTHONDONTWRITEBYTECODE", "WEB_CONC", *(each.env_prefix for each in listed_services()))
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(foreign)}


class Replica(Process):
    """`orderflow serve` or `orderflow relay`. Its client has every ordinary scope of its service."""

    def __init__(
        self, command: str, service: Service, port: int, env: Mapping[str, str], log: Path, token: str
    ) -> None:
        # A change takes effect at the next start.
        self.env = dict(env)
        super().__init__([sys.executable, "-m", "orderflow", command, service.name, f"--port={port}"], log, self.env)
        self.service, self.port, self.url = service, port, f"http://{LOOPBACK}:{port}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=15,
            trust_env=False,
            verify=False,
        )

    def answers(self, path: str = "/healthz") -> bool:
        try:
            return self.http.get(path).is_success
        except httpx.TransportError:
            return False

    def ready(self) -> Self:
        self.wait_until(f"{self.service.name} to answer", self.answers)
        return self

    def start(self) -> Self:
        self.spawn()
        return self.ready()

    def get(self, path: str, **query: str | int) -> Any:
        return self.http.get(path, params=query).raise_for_status().json()

    def post(self, path: str, body: object = None) -> Any:
        return self.http.post(path, json=body).raise_for_status().json()

    def metric(self, name: str) -> float | None:
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), None)

    def logged(self, event: str = "") -> list[dict[str, Any]]:
        """The log entries whose message contains `event`, across restarts."""
        lines = self.log.read_text().splitlines()
        entries = [json.loads(line) for line in lines if event in line and line.startswith("{") and line.endswith("}")]
        return [entry for entry in entries if event in entry["event"]]


class Deployment:
    def __init__(self, servers: Servers, logs: Path) -> None:
        self.servers = servers
        self.services = listed_services()
        self.replicas: list[Replica] = []
        self.environment = clean_environment()
        # Settings for every replica started from now on, by their lower-case names.
        self.defaults: dict[str, object] = {}
        self.logs = logs
        self._numbers = count(1)
        logs.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for replica in self.replicas:
            replica.kill()
            replica.http.close()

    def _secret(self, name: str) -> str:
        return str(self.defaults.get("jwt_secret") or stored_secret(self.servers.folder / f"{name}-jwt.secret"))

    def token(self, name: str, subject: str, scope: str) -> str:
        settings = TokenSettings.model_construct(jwt_secret=SecretStr(self._secret(name)))
        return issue_token(settings, subject, scope, TOKEN_SECONDS)

    def variables(self, name: str, **settings: object) -> dict[str, str]:
        """A service's settings as environment variables."""
        service = self.services[name]
        values = {
            "database_url": self.servers.database_url(service),
            "broker_url": self.servers.broker.url(),
            "jwt_secret": self._secret(name),
            **self.defaults,
            **settings,
        }
        return {service.env_prefix + key.upper(): str(value) for key, value in values.items()}

    def prepare(self, name: str, command: str = "serve", port: int | None = None, **settings: object) -> Replica:
        """A replica that has not been started."""
        replica = Replica(
            command,
            self.services[name],
            port or free_port(),
            self.environment | self.variables(name, **settings),
            self.logs / f"{name}-{next(self._numbers)}.log",
            self.token(name, "demo", self.services[name].local_scope),
        )
        self.replicas.append(replica)
        return replica

    def spawn(self, name: str, command: str = "serve", port: int | None = None, **settings: object) -> Replica:
        """Starts a replica without waiting for it, so that several can start side by side."""
        replica = self.prepare(name, command, port, **settings)
        replica.spawn()
        return replica

    def start(self, *names: str, **settings: object) -> list[Replica]:
        return [replica.ready() for replica in [self.spawn(name, "serve", None, **settings) for name in names]]

    def sql(self, name: str, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        return postgres.query(self.servers.database_url(self.services[name]), statement, *parameters)

    def count(self, name: str, rows: str, *parameters: object) -> int:
        """`rows` is what follows FROM."""
        return int(self.sql(name, f"SELECT count(*) FROM {rows}", *parameters)[0][0])
