"""`orderflow up`: the whole system in one folder."""

import os
import shlex
import time
from contextlib import suppress
from pathlib import Path

from orderflow import journey
from orderflow.console import out
from shared.contracts.services import SERVICES
from shared.testing import binaries
from shared.testing.deployment import Deployment, Replica
from shared.testing.ports import free_port, port_is_free
from shared.testing.processes import LaunchError
from shared.testing.servers import running

# What the user may tune from the environment. Addresses and secrets always belong to this stack.
_TUNABLE = ("RELAY_MODE", "RELAY_LEASE_SECONDS", "RETENTION_SECONDS", "DATABASE_POOL_SIZE", "LOG_LEVEL")


def run(folder: Path, once: bool, first_port: int | None, relay_mode: str | None) -> None:
    ports = _choose_ports(first_port)
    binaries.search_path()
    out.print(f"Starting PostgreSQL and RabbitMQ in {folder}")
    with running(folder) as servers, Deployment(servers, folder / "logs") as deployment:
        passed_on = ("OTEL_", *(service.env_prefix + name for service in SERVICES for name in _TUNABLE))
        deployment.environment |= {name: value for name, value in os.environ.items() if name.startswith(passed_on)}
        if relay_mode:
            deployment.defaults["relay_mode"] = relay_mode
        try:
            for service in SERVICES:
                servers.migrate(service, service.name)
            replicas = {name: deployment.spawn(name, port=port) for name, port in ports.items()}
            for replica in replicas.values():
                replica.ready()
            journey.show(replicas)
            if not once:
                _print_ways_in(deployment, replicas, _write_settings(deployment, folder))
                _wait_for_ctrl_c(replicas)
        finally:
            for replica in deployment.replicas:
                replica.stop()
    out.print("Stopped. The data stays for the next run.")


def _choose_ports(first: int | None) -> dict[str, int]:
    ports = {}
    for offset, service in enumerate(SERVICES):
        port = service.port if first is None else first + offset if first else free_port()
        if not port_is_free(port):
            raise LaunchError(
                f"port {port}, for {service.name}, is already in use or not allowed."
                " Free it, or choose others with --port (for make: ARGS='--port 9000')."
            )
        ports[service.name] = port
    return ports


def _write_settings(deployment: Deployment, folder: Path) -> Path:
    # Not named .env: the folder may be one in which the user keeps a .env of their own.
    path = folder / "settings.env"
    path.touch(mode=0o600)
    variables = {name: value for service in SERVICES for name, value in deployment.variables(service.name).items()}
    path.write_text("".join(f"export {name}={value}\n" for name, value in variables.items()))
    return path


def _print_ways_in(deployment: Deployment, replicas: dict[str, Replica], settings: Path) -> None:
    for name, replica in replicas.items():
        out.print(f"\n{name}: {replica.url}", style="bold")
        out.print(f"  API docs  {replica.url}/docs")
        out.print(f"  console   {replica.url}/console#token={deployment.token(name, 'operator', 'ops')}")
        out.print(f"  log       {replica.log}")
    journey.print_curl_line(deployment, replicas)
    out.print(f"\nFor `orderflow token` and `orderflow audit` in another shell:\n  source {shlex.quote(str(settings))}")
    out.print("\nPress Ctrl-C to stop.")


def _wait_for_ctrl_c(replicas: dict[str, Replica]) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            for name, replica in replicas.items():
                if not replica.running:
                    raise LaunchError(f"{name} has stopped; see {replica.log}")
            time.sleep(0.5)
