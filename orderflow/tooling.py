"""The commands that show, check, break and measure the example."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from orderflow.console import JsonOption, fail, valid_settings

app = typer.Typer()


class RelayMode(StrEnum):
    POLL = "poll"
    CDC = "cdc"


@contextmanager
def _local_stack() -> Iterator[None]:
    try:
        from shared.testing.processes import LaunchError
    except ImportError:
        fail('this command needs the local stack: pip install ".[local]"', code=2)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except (LaunchError, OSError) as error:
        fail(str(error))


@app.command()
def up(
    folder: Annotated[Path, typer.Option("--dir", help="Where the data stays.")] = Path(".orderflow"),
    once: Annotated[bool, typer.Option("--once", help="Stop after the order's journey.")] = False,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65000, help="The first service's port; the others follow. 0: any."),
    ] = None,
    relay_mode: Annotated[RelayMode | None, typer.Option(case_sensitive=False, help="Default: poll.")] = None,
) -> None:
    """Start PostgreSQL, RabbitMQ and the services, and follow one order through them."""
    with _local_stack():
        from orderflow.up import run

        run(folder.expanduser().resolve(), once, port, relay_mode)


@app.command()
def audit(
    as_json: JsonOption = False,
    grace: Annotated[float, typer.Option(min=0, help="Seconds that a difference may take to settle.")] = 5,
) -> None:
    """Reconcile the two databases. Exit 0: they agree; 1: they differ; 2: it could not check."""
    from orderflow.audit.report import run

    with valid_settings():
        raise typer.Exit(run(grace, as_json))


@app.command()
def drill(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Default: all.")] = None,
    as_json: JsonOption = False,
    list_only: Annotated[bool, typer.Option("--list", help="Name the drills.")] = False,
    relay_mode: Annotated[RelayMode, typer.Option(case_sensitive=False)] = RelayMode.POLL,
    seed: Annotated[int, typer.Option(help="For chaos.")] = 1,
    duration: Annotated[float, typer.Option(min=1, help="Seconds of chaos.")] = 45,
) -> None:
    """Break a throwaway stack, and check that nothing is lost or doubled."""
    with _local_stack():
        from orderflow.drills import runner
        from orderflow.drills.scene import Options

        if list_only:
            return runner.print_list(as_json)
        raise typer.Exit(runner.run(names or [], Options(relay_mode, seed, duration), as_json))


@app.command()
def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="[PART]...", help="Default: all.")] = None,
    as_json: JsonOption = False,
    events: Annotated[int, typer.Option(min=100, help="Events in each round.")] = 20_000,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Measure speed beside baselines on a throwaway stack."""
    with _local_stack():
        from orderflow.bench import runner

        runner.run(names or [], events, rounds, as_json)
