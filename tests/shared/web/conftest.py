"""One kiosk, with two connections for its requests, answers most tests of this folder."""

import os
import socket
import sys
from contextlib import ExitStack

import pytest

from shared.testing.deployment import Deployment
from shared.testing.ports import LOOPBACK, free_port
from shared.testing.processes import Process
from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE
from tests.support import ROOT, web_server

KIOSK_ONLY = {SERVICES_VARIABLE: "tests.shared.web.kiosk:SERVICES", "PYTHONPATH": str(ROOT)}


@pytest.fixture(autouse=True)
def _lab(monkeypatch):
    for name, value in KIOSK_ONLY.items():
        monkeypatch.setenv(name, value, prepend=os.pathsep if name == "PYTHONPATH" else None)


@pytest.fixture(scope="package")
def storefront():
    """The one origin that the kiosk allows."""
    with web_server(lambda *_: (200, b"<!doctype html><title>shop</title>")) as url:
        yield url


@pytest.fixture(scope="package")
def system(servers, tmp_path_factory, storefront):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in KIOSK_ONLY.items():
            patch.setenv(name, value)
        servers.reset()
        deployment = Deployment(servers, tmp_path_factory.mktemp("kiosk"))
    with deployment:
        deployment.start("kiosk", database_pool_size=2, greeting="ahoy", cors_origins=f"{storefront}/")
        yield deployment


@pytest.fixture
def kiosk(system):
    return system.replicas[0]


@pytest.fixture
def launch(system, tmp_path):
    """Runs a Python module with the kiosk's settings and a `--port`. Gives the process and the port."""
    with ExitStack() as cleanup:

        def spawn(*arguments, **variables):
            port = free_port()
            env = system.environment | system.variables("kiosk") | variables
            process = Process([sys.executable, "-m", *arguments, f"--port={port}"], tmp_path / f"{port}.log", env)
            # To multiprocessing, a forked process is a worker, which is what these variables make the service look for.
            process.preloads = not variables.keys() & {"WEB_CONCURRENCY", "UVICORN_WORKERS"}
            cleanup.callback(process.kill)
            process.spawn()
            return process, port

        yield spawn


@pytest.fixture
def connect(kiosk):
    """Opens a socket to a kiosk and sends the head of a request, if one is given."""
    with ExitStack() as cleanup:

        def opened(request="", *headers, port=kiosk.port):
            stream = cleanup.enter_context(socket.create_connection((LOOPBACK, port), timeout=40))
            if request:
                token = f"Authorization: {kiosk.http.headers['authorization']}"
                stream.sendall("\r\n".join([f"{request} HTTP/1.1", "Host: kiosk", token, *headers, "", ""]).encode())
            return stream

        yield opened


def answer(stream):
    """All that the server sends until it hangs up."""
    with stream.makefile("rb") as file:
        return file.read()


def await_listeners(replica, count):
    until(f"{count} routes to wait for the bell", lambda: replica.get("/public/listeners") == count, 10)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
