import os
import re
import shutil
import signal
import socket
import sys
import sysconfig
from pathlib import Path

import httpx
import psutil
import pytest

from orderflow import local_settings
from shared import PROJECT
from shared.contracts.services import SERVICES
from shared.testing import reaper
from shared.testing.deployment import clean_environment
from shared.testing.processes import Process
from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE
from tests.support import ROOT, bearer, orderflow, run
from tests.tools.fork import BIN, Fork, page


@pytest.fixture(autouse=True)
def _only_the_example(tmp_path_factory, monkeypatch):
    """A service that a fork has added may need settings that only its .env has."""
    folder = tmp_path_factory.mktemp("list")
    (folder / "example.py").write_text(
        "from copy import copy\n"
        "from shared.contracts.services import SERVICES, Topology\n"
        "SERVICES = Topology(copy(SERVICES['orders']), copy(SERVICES['warehouse']))"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv(SERVICES_VARIABLE, "example:SERVICES")


def install(requirement, venv):
    """Into an environment that has nothing else. Returns the folder of its commands."""
    if not venv.exists():
        run(BIN / "uv", "venv", f"--python={sys.executable}", venv, cwd=venv.parent)
    options = f"--python={venv}", f"--constraint={ROOT / 'requirements.lock'}"
    run(BIN / "uv", "pip", "install", *options, requirement, cwd=venv.parent)
    # Saves compiling the libraries again. Python uses such a file only beside the source that it was made from.
    ours, theirs = Path(sysconfig.get_path("purelib")), next(venv.glob("lib/*/site-packages"))
    for folder in [Path(each) for each, _, _ in os.walk(theirs)]:
        compiled = folder.relative_to(theirs) / "__pycache__"
        if (ours / compiled).exists() and not (theirs / compiled).exists():
            shutil.copytree(ours / compiled, theirs / compiled, copy_function=shutil.copyfile)
    return venv / "bin"


@pytest.mark.slow
def test_renamed_copy_installed_from_git_reserves_an_order(tmp_path):
    fork, name = Fork(tmp_path / "clone"), PROJECT
    if name == "orderflow":
        fork.follow(page("forking"))
        name = "acme"
    run("sh", "-c", "git init && git add . && git -c user.name=test -c user.email= commit -m test", cwd=fork.root)
    commands = install(f"{name}[local] @ git+{fork.root.as_uri()}", tmp_path / "venv")
    assert "is reserved" in run(commands / name, "up", "--once", "--port=0", cwd=tmp_path).stdout


@pytest.fixture
def from_wheel(tmp_path_factory):
    """The command, as a wheel installs it. On the way, it checks what works without the extra `local`."""
    folder = tmp_path_factory.mktemp("wheel")
    clone = Fork(folder / "clone").root
    run(BIN / "uv", "build", "--wheel", cwd=clone)
    wheel = next(clone.glob("dist/*.whl")).as_uri()
    commands = install(f"{PROJECT} @ {wheel}", folder / "venv")
    run(commands / "python", "-c", "import order_service.main, orderflow.shop.audit.report", cwd=folder)
    assert "[local]" in run(commands / "orderflow", "up", cwd=folder, check=False).stderr
    return install(f"{PROJECT}[local] @ {wheel}", folder / "venv") / PROJECT


def test_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = orderflow("up", f"--port={port}", cwd=tmp_path)
    assert done.returncode == 1
    assert f"port {port}, for orders, is already in use" in done.stderr


@pytest.fixture
def up(tmp_path):
    started = []

    def start(command, *options):
        log = tmp_path / f"up-{len(started)}.log"
        started.append(Process([command, "up", "--port=0", *options], log, clean_environment()))
        started[-1].spawn()
        started[-1].wait_until("the journey", lambda: "Ctrl-C" in log.read_text())
        return started[-1], log.read_text(), psutil.Process(started[-1].pid).children(recursive=True)

    yield start
    for process in started:
        process.kill()


def check_switches(process, output, folder):
    orders = re.search("orders: (http.*)", output)[1]
    assert "choose one of: orders, warehouse, postgres, rabbitmq" in orderflow("stop", "shop", cwd=folder).stderr

    [warehouse] = [each for each in psutil.Process(process.pid).children() if "warehouse" in each.cmdline()]
    warehouse.kill()
    process.wait_until("the notice", lambda: "`orderflow start warehouse` starts it" in process.log.read_text())
    for action, expected in (("stop", 503), ("start", 200)):
        assert orderflow(action, " Postgres", cwd=folder).returncode == 0
        assert httpx.get(f"{orders}/readyz", trust_env=False).status_code == expected


@pytest.mark.slow
def test_readme_session_works_and_its_data_stays_and_no_process_does(up, from_wheel, tmp_path):
    """The first run is the wheel's, and the second this checkout's."""
    process, output, family = up(from_wheel)
    assert "is reserved" in output
    assert "error" not in output
    pids = {child.pid for child in family}
    listening = {each.laddr.ip for each in psutil.net_connections() if each.pid in pids and each.status == "LISTEN"}
    assert listening - {"::1"} == {"127.0.0.1"}
    [curl_line] = re.findall(r"curl .*", output)
    assert '"total_minor":2500' in run("sh", "-c", curl_line, cwd=tmp_path).stdout
    urls, tokens = re.findall(r"API docs +(.*)/docs", output), re.findall(r"  token +(.*)", output)
    for url, token, path in zip(urls, tokens, ("/orders", "/stock/MUG-1"), strict=False):
        assert httpx.get(url + path, headers=bearer(token), trust_env=False).status_code == 200
    assert httpx.get(f"{urls[1]}/ops/status", headers=bearer(tokens[0]), trust_env=False).status_code == 200
    assert orderflow("psql", "orders", "-tAc", "SELECT count(*) FROM orders", cwd=tmp_path).stdout == "2\n"
    assert "is running" in orderflow("reset", "--yes", cwd=tmp_path).stderr
    settings = (tmp_path / ".orderflow/settings.env").read_text()

    session = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text() + page("shop/shop")))
    for name, usual in (("orders", "http://127.0.0.1:8000"), ("warehouse", "http://127.0.0.1:8001")):
        session = session.replace(usual, re.search(f"{name}: (http.*)", output)[1])
    (tmp_path / ".venv").symlink_to(BIN.parent)
    answers = run("bash", "-ec", session, cwd=tmp_path).stdout
    assert re.search(r'(?s)warehouse is stopped.*"created".*warehouse is running.*"reserved"', answers)
    assert "/problems/" not in answers
    assert "Checked 4 orders: the databases agree." in answers

    family += psutil.Process(process.pid).children(recursive=True)
    assert process.stop(60, signal.SIGINT) == 0
    assert not any(map(reaper.is_running, family))

    process, output, family = up(BIN / "orderflow", "--relay-mode=cdc")
    assert "MUG-1 has 10 reserved" in output  # Two for each of the four earlier orders, and two for this one.
    assert [
        line for line in settings.splitlines() if line not in (tmp_path / ".orderflow/settings.env").read_text()
    ] == []
    check_switches(process, output, tmp_path)
    family += psutil.Process(process.pid).children(recursive=True)
    psutil.Process(process.pid).kill()
    until("the servers to follow their launcher", lambda: not any(map(reaper.is_running, family)))

    for command in ("psql", "stop"):
        assert "no local stack is running" in orderflow(command, "orders", cwd=tmp_path).stderr
    assert orderflow("reset", cwd=tmp_path).returncode == 1  # It asks, and gets no answer.
    for stranger in (tmp_path / ".orderflow/notes.txt", tmp_path / ".orderflow/logs/mine.log"):
        stranger.touch()
        assert stranger.name in orderflow("reset", "--yes", cwd=tmp_path).stderr
        stranger.unlink()
    assert "was not made by" in orderflow("reset", "--yes", "--dir=.", cwd=tmp_path).stderr
    assert orderflow("reset", "--yes", cwd=tmp_path).returncode == 0
    assert not (tmp_path / ".orderflow").exists()


def test_users_settings_reach_a_service_but_their_servers_do_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("ORDERS_COLOUR", "red")
    monkeypatch.setenv("orders_broker_url", "somewhere")
    lines = [
        "\ufeffexport orders_size = 'very large'",
        "ORDERS_COLOUR=blue",
        "ORDERS_DATABASE_URL=somewhere",
        "ORDERS_REPORTS=postgresql+psycopg://127.0.0.1:1/reports",
        "ORDERS_JWKS_URL=somewhere",
        "WAREHOUSE_COLOUR=green",
    ]
    (tmp_path / ".env").write_text("\r\n".join(lines))
    assert local_settings.of(SERVICES["orders"]) == {"ORDERS_SIZE": "very large", "ORDERS_COLOUR": "red"}
    assert len(local_settings.withheld()) == 4
    assert "orders_broker_url" not in clean_environment()
