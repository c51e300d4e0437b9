"""`orderflow psql` and `orderflow reset`: the data in the folder of `orderflow up`."""

import os
import re
import shutil
from pathlib import Path

import typer

from orderflow.console import fail, out
from shared.testing.binaries import program
from shared.testing.deployment import clean_environment
from shared.testing.ports import LOOPBACK
from shared.testing.servers import InUse, locked
from shared.topology import Service

_MADE_BY_UP = re.compile(
    r"lock|requests|settings\.env|(postgres|rabbitmq)(\.secret|\.port)?|\w+-jwt\.secret|logs(/\w+-\d+\.log)?"
)


def require_running(folder: Path) -> None:
    if not _is_running(folder):
        fail(f"no local stack is running in {folder}. Start it with `orderflow up`.")


def psql(folder: Path, service: Service, options: list[str]) -> None:
    require_running(folder)
    # In the environment, where other users of this machine cannot see the password.
    connection = {
        "PGHOST": LOOPBACK,
        "PGPORT": (folder / "postgres.port").read_text(),
        "PGUSER": service.name,
        "PGDATABASE": service.name,
        "PGPASSWORD": (folder / "postgres.secret").read_text(),
    }
    os.execve(program("psql"), ["psql", *options], clean_environment() | connection)


def reset(folder: Path, ask: bool) -> None:
    if not folder.exists():
        return out.print(f"There is nothing to delete in {folder}.")
    if not _is_a_stack(folder):
        fail(f"{folder} was not made by `orderflow up`, so it stays.")
    names = (str(path.relative_to(folder)) for path in (*folder.iterdir(), *folder.glob("logs/*")))
    if stranger := next((name for name in names if not _MADE_BY_UP.fullmatch(name)), None):
        fail(f"{folder} holds {stranger!r}, which `orderflow up` did not make, so it all stays.")
    try:
        with locked(folder):
            if ask:
                typer.confirm(f"Delete the databases, queues and logs in {folder}?", abort=True)
            shutil.rmtree(folder)
    except InUse:
        fail(f"the stack in {folder} is running. Stop it first.")
    return out.print(f"Deleted {folder}.")


def _is_a_stack(folder: Path) -> bool:
    return (folder / "lock").is_file() and (folder / "postgres.secret").is_file()


def _is_running(folder: Path) -> bool:
    if not _is_a_stack(folder):
        return False
    try:
        with locked(folder):
            return False
    except InUse:
        return True
