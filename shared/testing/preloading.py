"""Starts `python -m MODULE` in a fraction of the time, for tests, which start hundreds of processes.

Run as a script, it imports the libraries once and then forks for each request. The child is a process like any other,
with its own environment, folder and signals. It imports the project's code afresh, except that a process of this very
checkout finds `shared` loaded.
"""

import atexit
import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

LIBRARIES = (
    "aio_pika alembic.command alembic.config fastapi httpx jwt opentelemetry.trace prometheus_client psycopg"
    " pydantic.v1 pydantic_settings rich.console sqlalchemy.dialects.postgresql.psycopg sqlmodel.ext.asyncio.session"
    " structlog typer uvicorn uvloop yarl"
)
# From before any test has changed it. Each child has a PYTHONPATH of its own.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
_ROOT = Path(__file__).resolve().parents[2]


def _import_path(env: Mapping[str, str], cwd: str) -> list[str]:
    return [cwd, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]


def _also_preloaded(env: Mapping[str, str], cwd: str) -> tuple[str, ...]:
    """Importing `shared` is half of a process's start. A copy or an earlier release must import its own."""
    roots = {Path(cwd, each).resolve() for each in _import_path(env, cwd) if Path(cwd, each, "shared").is_dir()}
    return ("shared.app",) if roots <= {_ROOT} else ()


@cache
def _server(*modules: str) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", __file__, *modules]
        server = subprocess.Popen(
            command, env=_ENVIRONMENT, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
        )
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


class Forked:
    """As much of `subprocess.Popen` as the tests need. `arguments` are those after `-m`."""

    def __init__(
        self, arguments: Sequence[object], env: Mapping[str, str] | None, cwd: Path, stdout: IO[Any], stderr: IO[Any]
    ) -> None:
        request = list(map(str, arguments)), dict(os.environ if env is None else env), str(cwd)
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(
                _server(*_also_preloaded(*request[1:])), [b"."], [theirs.fileno(), stdout.fileno(), stderr.fileno()]
            )
        self._parent, self._asking = Connection(ours.detach()), threading.Lock()
        self._parent.send(request)
        self.pid: int = self._parent.recv()
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with self._asking:
            if self.returncode is None:
                self._parent.send("has it ended?")
                self.returncode = self._parent.recv()
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.01)
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def _fork_for_each_request() -> list[int]:
    """Returns only in a fork, with the descriptors of its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as requests:
        while descriptors := socket.recv_fds(requests, 1, 3)[1]:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def _stand_in_as_parent(launcher: Connection, child: int) -> None:
    """Only a parent can learn an exit code. It reaps when asked, so until then the child's id is not used again."""
    with suppress(EOFError, OSError):
        launcher.send(child)
        while launcher.recv():
            ended, status = os.waitpid(child, os.WNOHANG)
            launcher.send(os.waitstatus_to_exitcode(status) if ended else None)
            if ended:
                break
    os._exit(0)


def _serve() -> None:
    sys.path.insert(0, str(_ROOT))
    for module in (*LIBRARIES.split(), *sys.argv[1:]):
        import_module(module)
    sys.path.pop(0)
    gc.freeze()
    link, stdout, stderr = _fork_for_each_request()
    with Connection(link) as launcher:
        arguments, env, cwd = launcher.recv()
        if child := os.fork():
            _stand_in_as_parent(launcher, child)
    os.setsid()
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(descriptor, number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = _import_path(env, cwd)
    sys.argv[:] = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
