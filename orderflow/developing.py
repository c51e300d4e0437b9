"""The commands of the working day, which run on a developer's own machine."""

from pathlib import Path
from typing import Annotated

import typer

from orderflow.console import RelayMode, ServiceArgument, local_stack

app = typer.Typer()

FolderOption = Annotated[Path, typer.Option("--dir", help="Where the local stack's data stays.")]
FOLDER = Path(".orderflow")


@app.command()
def up(
    folder: FolderOption = FOLDER,
    once: Annotated[bool, typer.Option("--once", help="Stop once everything has run.")] = False,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65000, help="The first service's port; the others follow. 0: any."),
    ] = None,
    relay_mode: Annotated[RelayMode | None, typer.Option(case_sensitive=False, help="Default: poll.")] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Show the logs. Migrate and restart a service when its code changes.")
    ] = False,
) -> None:
    """Start PostgreSQL, RabbitMQ and the services."""
    with local_stack():
        from orderflow.up import run

        run(folder.expanduser().resolve(), once, port, relay_mode, reload)


PartArgument = Annotated[str, typer.Argument(metavar="PART", help="A service's name, rabbitmq or postgres.")]


@app.command()
def stop(part: PartArgument, folder: FolderOption = FOLDER) -> None:
    """Stop one part of the local stack, while the rest runs."""
    with local_stack():
        from orderflow import switches

        switches.ask(folder.expanduser().resolve(), "stop", part)


@app.command()
def start(part: PartArgument, folder: FolderOption = FOLDER) -> None:
    """Start a part of the local stack that has stopped."""
    with local_stack():
        from orderflow import switches

        switches.ask(folder.expanduser().resolve(), "start", part)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def psql(context: typer.Context, service: ServiceArgument, folder: FolderOption = FOLDER) -> None:
    """Open a prompt on a service's database in the local stack. Other options go to psql."""
    with local_stack():
        from orderflow import local_data

        local_data.psql(folder.expanduser().resolve(), service, context.args)


@app.command()
def reset(
    folder: FolderOption = FOLDER, yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False
) -> None:
    """Delete the local stack's data."""
    with local_stack():
        from orderflow import local_data

        local_data.reset(folder.expanduser().resolve(), ask=not yes)


@app.command()
def new_service(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Letters and digits, such as payments.")],
    subscribes_to: Annotated[
        list[str] | None, typer.Option(metavar="TOPIC", help="The first word of an event's type. Repeat it for more.")
    ] = None,
) -> None:
    """Write a new service with its first migration and a test, and list it wherever services are listed."""
    from orderflow import scaffold

    scaffold.create(name, subscribes_to or [])


@app.command()
def revision(
    service: ServiceArgument,
    message: Annotated[str, typer.Option("--message", "-m", help="What it changes.")],
    allow_drop: Annotated[bool, typer.Option("--allow-drop", help="What is dropped has not been renamed.")] = False,
) -> None:
    """Write a service's next migration, from the difference between its models and its history."""
    with local_stack():
        from orderflow.revision import write

        write(service, message, allow_drop=allow_drop)


@app.command()
def contracts(
    record: Annotated[bool, typer.Option("--record", help="Add new types and compatible changes.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Also exit 1 if there is something to record.")] = False,
) -> None:
    """Compare every event and job with its recorded schema. Exit 1: a change would break a reader or a stored one."""
    from orderflow.contracts import run

    raise typer.Exit(run(record=record, strict=strict))
