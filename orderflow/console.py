"""How commands take a service's name, talk to people, and fail."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, NoReturn

import typer
from rich.console import Console

from shared.settings import SettingsError
from shared.topology import Service, listed_services

# No markup: what is printed may hold users' text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
progress = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

SERVICES = listed_services()
_NAMES = ", ".join(service.name for service in SERVICES.ours)


class RelayMode(StrEnum):
    POLL = "poll"
    CDC = "cdc"


def _service(name: str) -> Service:
    for service in SERVICES.ours:
        if service.name == name.strip().lower():
            return service
    raise typer.BadParameter(f"choose one of: {_NAMES}")


ServiceArgument = Annotated[Service, typer.Argument(parser=_service, metavar="SERVICE", help=f"One of: {_NAMES}")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def of_the_example(name: str) -> ModuleType | None:
    """A module of `orderflow.shop`, unless the example has been removed."""
    # By a file, since a checkout can keep the folder of a deleted package for its __pycache__.
    has_example = (Path(__file__).parent / "shop" / "__init__.py").exists()
    return import_module(f"orderflow.shop.{name}") if has_example else None


def fail(message: str, code: int = 1) -> NoReturn:
    progress.print(f"error: {message}")
    raise typer.Exit(code)


@contextmanager
def valid_settings() -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        fail(str(error), code=2)


@contextmanager
def local_stack() -> Iterator[None]:
    try:
        from shared.testing.processes import LaunchError
    except ImportError:
        fail('this command needs the local stack: pip install ".[local]"', code=2)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except (LaunchError, OSError) as error:
        fail(str(error))
