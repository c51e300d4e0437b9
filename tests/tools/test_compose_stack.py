"""The compose file's own commands and settings, on local servers. Only the addresses differ."""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from shared.testing.binaries import program
from shared.testing.ports import free_port
from shared.testing.postgres import Postgres, query
from shared.testing.rabbitmq import RabbitMQ
from shared.testing.waiting import until
from tests.support import bearer, run
from tests.tools.containers import Checkout, Image
from tests.tools.deploy_files import compose_services, copy_deploy_files


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.fixture(params=["checkout", pytest.param("image", marks=pytest.mark.image)])
def container(request, tmp_path_factory):
    return request.getfixturevalue("image") if request.param == "image" else Checkout(tmp_path_factory.mktemp("run"))


@pytest.fixture
def cleanup():
    with ExitStack() as callbacks:
        yield callbacks


@pytest.fixture
def stack(tmp_path, cleanup):
    """Compose's servers, running, and its other services with the addresses that they have here."""
    checkout = copy_deploy_files(tmp_path)
    run("make", "compose", "COMPOSE=true", cwd=checkout)
    services = compose_services(checkout, RELAY_MODE="cdc")

    settings = services["rabbitmq"]["environment"]
    broker = RabbitMQ(checkout / "rabbitmq", settings["RABBITMQ_DEFAULT_PASS"])
    broker.settings["default_user"] = settings["RABBITMQ_DEFAULT_USER"]
    cleanup.callback(broker.stop, 0)
    broker.spawn()

    settings = services["postgres"]["environment"]
    postgres = Postgres(checkout / "postgres", settings["POSTGRES_PASSWORD"])
    del postgres.settings["wal_level"]
    postgres.settings.update(option.removeprefix("--").split("=") for option in services["postgres"]["command"][1:])
    cleanup.callback(postgres.stop)
    postgres.start()
    [script] = [volume["source"] for volume in services["postgres"]["volumes"] if "initdb.d" in volume["target"]]
    run(program("psql"), "--set=ON_ERROR_STOP=1", f"--file={script}", postgres.url(), cwd=checkout, env=settings)

    ports = {"postgres": postgres.port, "rabbitmq": broker.port}
    ports |= {name: free_port() for name, service in services.items() if "ports" in service}

    def localised(name):
        text = re.sub(
            rf"(?<=[@/])({'|'.join(ports)}):\d+\b",
            lambda found: f"127.0.0.1:{ports[found[1]]}",
            json.dumps(services[name]),
        )
        for published in services[name].get("ports", []):
            text = re.sub(rf"(?<=[=:]){published['target']}\b", str(ports[name]), text)
        service = json.loads(text.replace("0.0.0.0", "127.0.0.1"))
        return service | {"environment": {key: value for key, value in service.get("environment", {}).items() if value}}

    return SimpleNamespace(services={name: localised(name) for name in services}, ports=ports, postgres=postgres)


@pytest.mark.slow
def test_compose_files_own_commands_reserve_an_order_with_cdc_and_audit_it(container, stack, cleanup):
    processes = []

    def succeed(name, *command):
        done = container.run(command or stack.services[name]["command"], stack.services[name]["environment"])
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def start(name):
        service = stack.services[name]
        for dependency in service["depends_on"]:
            succeed(dependency)
        processes.append(process := container.process(service["command"], service["environment"], f"{name}.log"))
        cleanup.callback(process.kill)
        process.spawn()
        token = succeed(name, "token", name, "--sub=me", f"--scope={name} ops")
        probe = service["healthcheck"]["test"][2:]
        process.wait_until("its health check", lambda: container.python(probe).returncode == 0)
        return httpx.Client(base_url=f"http://127.0.0.1:{stack.ports[name]}", headers=bearer(token), trust_env=False)

    with start("orders") as orders, start("warehouse") as warehouse:
        warehouse.put("/stock/MUG-1", json={"on_hand": 2}).raise_for_status()
        [example] = orders.get("/openapi.json").json()["components"]["schemas"]["NewOrder"]["examples"]
        path = orders.post("/orders", json=example).headers["location"]
        until("the order to be reserved", lambda: orders.get(path).json()["status"] == "reserved")
        for page in ("/docs", "/console", "/console/main.js", "/metrics"):
            orders.get(page, follow_redirects=True).raise_for_status()
        peer = stack.services["orders"]["environment"]["ORDERS_CONSOLE_PEERS"]
        assert orders.get("/ops/peer/status", params={"peer": peer}).json()["service"] == "warehouse"
    slots = "SELECT count(*) FROM pg_replication_slots"
    until("both to stream", lambda: query(stack.postgres.url(), slots) == [(2,)])
    succeed("orders-audit")
    assert [container.terminate(process) for process in processes] == [0, 0]

    url = stack.services["orders-migrate"]["environment"]["ORDERS_DATABASE_URL"].replace("@", "-mistyped@")
    failed = container.run(stack.services["orders-migrate"]["command"], {"ORDERS_DATABASE_URL": url})
    assert failed.returncode == 1
    [line] = failed.stderr.splitlines()
    assert "password authentication failed" in line
    assert "mistyped" not in line


@pytest.mark.image
def test_image_has_no_extras_no_root_and_nowhere_to_write(image):
    assert image.python(["-c", "import os; print(os.getuid(), os.getpid())"]).stdout == "10001 1\n"
    assert "No usable temporary directory" in image.python(["-c", "import tempfile; tempfile.mkdtemp()"]).stderr
    refused = image.run(["drill", "--list"], {})
    assert (refused.returncode, "needs the local stack" in refused.stderr) == (2, True)
    assert image.run(["--version"], {}).stdout.startswith("orderflow ")
