"""`orderflow up`: the whole system in one folder."""

import shlex
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from orderflow import local_settings
from orderflow.console import SERVICES, of_the_example, out
from orderflow.reloading import Reloader
from orderflow.switches import LOOK_EVERY_SECONDS, Part, Switches
from shared.testing import binaries
from shared.testing.deployment import Deployment, Replica
from shared.testing.ports import LOOPBACK, free_port, port_is_free
from shared.testing.postgres import Postgres
from shared.testing.processes import LaunchError
from shared.testing.rabbitmq import RabbitMQ
from shared.testing.servers import running, stored_secret


def run(folder: Path, once: bool, first_port: int | None, relay_mode: str | None, reload: bool = False) -> None:
    ports = _choose_ports(first_port)
    if withheld := local_settings.withheld():
        out.print(f"The local stack has its own servers and tokens, so it ignores {', '.join(withheld)}.")
    binaries.search_path()
    out.print(f"Starting PostgreSQL and RabbitMQ in {folder}")
    with running(folder) as servers, Deployment(servers, folder / "logs") as deployment:
        # One for all, because a console passes its operator's token on to the other services.
        deployment.defaults["jwt_secret"] = stored_secret(folder / f"{next(iter(ports))}-jwt.secret")
        if relay_mode:
            deployment.defaults["relay_mode"] = relay_mode
        replicas = {name: _prepare(deployment, name, ports) for name in ports}
        reloader = Reloader(deployment) if reload and not once else None
        try:
            all_started = reloader.start() if reloader else _start(deployment)
            if all_started and (journey := of_the_example("journey")):
                journey.show(deployment, replicas)
            if not once:
                switches = Switches(folder, _parts(deployment, reloader))
                with suppress(KeyboardInterrupt):
                    _print_ways_in(deployment, replicas, _write_settings(deployment, folder))
                    while True:
                        switches.look()
                        reloader.look() if reloader else time.sleep(LOOK_EVERY_SECONDS)
        finally:
            for replica in deployment.replicas:
                replica.stop()
    out.print("Stopped. The data stays for the next run.")


def _choose_ports(first: int | None) -> dict[str, int]:
    ports = {}
    for offset, service in enumerate(SERVICES.ours):
        port = service.port if first is None else first + offset if first else free_port()
        if not port_is_free(port):
            raise LaunchError(
                f"port {port}, for {service.name}, is already in use or not allowed."
                " Free it, or choose others with --port (for make: ARGS='--port 9000')."
            )
        ports[service.name] = port
    if not ports:
        raise LaunchError("no service is listed. `orderflow new-service NAME` writes one.")
    return ports


def _prepare(deployment: Deployment, name: str, ports: dict[str, int]) -> Replica:
    peers = ",".join(f"http://{LOOPBACK}:{port}" for other, port in ports.items() if other != name)
    return deployment.prepare(name, port=ports[name], console_peers=peers)


def _start(deployment: Deployment) -> bool:
    for replica in deployment.replicas:
        deployment.servers.migrate(replica.service, replica.service.name)
        replica.env.update(local_settings.of(replica.service) | replica.env)
        replica.spawn()
    return all(replica.ready() for replica in deployment.replicas)


def _parts(deployment: Deployment, reloader: Reloader | None) -> dict[str, Part]:
    def of_service(replica: Replica) -> Part:
        start = partial(reloader.start_again, replica) if reloader else replica.start
        return Part(lambda: replica.running, start, replica.stop, replica.log)

    def of_server(server: Postgres | RabbitMQ) -> Part:
        return Part(lambda: server.process.running, server.start, server.stop, server.process.log)

    servers = {"postgres": of_server(deployment.servers.postgres), "rabbitmq": of_server(deployment.servers.broker)}
    return {replica.service.name: of_service(replica) for replica in deployment.replicas} | servers


def _write_settings(deployment: Deployment, folder: Path) -> Path:
    # Not named .env: the folder may be one in which the user keeps a .env of their own.
    path = folder / "settings.env"
    path.touch(mode=0o600)
    variables = {name: value for service in SERVICES.ours for name, value in deployment.variables(service.name).items()}
    path.write_text("".join(f"export {name}={value}\n" for name, value in variables.items()))
    return path


def _print_ways_in(deployment: Deployment, replicas: dict[str, Replica], settings: Path) -> None:
    for name, replica in replicas.items():
        out.print(f"\n{name}: {replica.url}", style="bold")
        out.print(f"  API docs  {replica.url}/docs")
        out.print(f"  token     {deployment.token(name, 'demo', replica.service.local_scope)}")
        out.print(f"  console   {replica.url}/console#token={deployment.token(name, 'operator', 'ops')}")
        out.print(f"  log       {replica.log}")
    if journey := of_the_example("journey"):
        journey.print_curl_line(deployment, replicas)
    out.print(f"\nFor other `orderflow` commands in another shell:\n  source {shlex.quote(str(settings))}")
    out.print(f"\nTo watch an outage: `orderflow stop {[*replicas][-1]}` (or rabbitmq, or postgres), then `start`.")
    out.print("\nPress Ctrl-C to stop.")
