"""Starts `python -m MODULE` in a fraction of the time, for tests, which start hundreds of processes.

multiprocessing's fork server imports `shared` and the libraries once. Each child has its own environment, folder and
signals, and imports the services afresh.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = "alembic.command httpx pydantic.v1 pytest rich.console sqlalchemy.dialects.postgresql typer uvicorn uvloop"


def _import_path(env: Mapping[str, str], cwd: Path) -> list[str]:
    return [str(cwd), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]


def can_fork(env: Mapping[str, str], cwd: Path) -> bool:
    """A copy of the project, or an earlier release, must import its own `shared`."""
    packages = (Path(cwd, each, _PACKAGE.name).resolve() for each in _import_path(env, cwd))
    return all(each == _PACKAGE or not each.is_dir() for each in packages)


class Forked:
    """As much of `subprocess.Popen` as the tests need. `arguments` are those after `-m`."""

    def __init__(self, arguments: Sequence[object], env: Mapping[str, str], cwd: Path, out: Path, err: Path) -> None:
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload([__name__.replace("testing.preloading", "app"), *_LIBRARIES.split()])
        self._process = forks.Process(target=_run, args=(list(map(str, arguments)), dict(env), cwd, out, err))
        self._process.start()
        self.pid = self._process.pid or 0

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
        return code

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)


def _run(arguments: list[str], env: dict[str, str], cwd: Path, out: Path, err: Path) -> None:
    # Otherwise the first full collection would copy all the memory that is shared with the server.
    gc.freeze()
    os.setsid()
    os.dup2(sys.stdin.fileno(), 0)
    sys.stdin = os.fdopen(0)
    for number, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # Its own children must not come from the server, which has another environment.
    multiprocessing.set_start_method("fork", force=True)
    sys.path[:0], sys.argv[:], sys.dont_write_bytecode = _import_path(env, cwd), arguments, False
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
