"""The commands that run the services. Each imports what it uses when it runs, so that all start quickly."""

import asyncio
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orderflow import tooling
from orderflow.console import RelayMode, ServiceArgument, fail, local_stack, out, valid_settings
from shared.settings import DatabaseSettings, RelaySettings, Settings, TokenSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

HTTP_DRAIN_SECONDS = 7

app = typer.Typer(
    help="The transactional outbox and inbox, on PostgreSQL and RabbitMQ.",
    no_args_is_help=True,
    add_completion=False,
    # A pretty traceback can show local variables, and with them secrets.
    pretty_exceptions_enable=False,
)
app.add_typer(tooling.app)

HostOption = Annotated[str, typer.Option(help="The address to listen on.")]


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
    with local_stack():
        from orderflow.up import run

        run(folder.expanduser().resolve(), once, port, relay_mode)


@app.command()
def migrate(service: ServiceArgument) -> None:
    """Bring a service's database to the newest schema. A newer one is left alone."""
    from sqlalchemy.exc import DBAPIError

    from shared import schema
    from shared.errors import describe
    from shared.refusals import Unavailable

    with valid_settings():
        url = DatabaseSettings.load(service).database_url.get_secret_value()
    try:
        out.print(f"{service.name}: the schema is at revision {schema.migrate(service, url)}")
    except DBAPIError as error:
        fail(f"the database at {service.env_prefix}DATABASE_URL was not migrated. {describe(error)}")
    except Unavailable as error:
        fail(error.detail)


@app.command()
def serve(
    service: ServiceArgument,
    host: HostOption = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: the service's own.")] = None,
) -> None:
    """Run the API with its embedded relay and consumer."""
    with valid_settings():
        Settings.load(service)
    _run_http(f"{service.package}.main:app", host, port or service.port)


@app.command()
def relay(
    service: ServiceArgument,
    host: HostOption = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Serve probes and metrics here.")] = None,
) -> None:
    """Run the relay alone."""
    import uvloop

    from shared.runtime import Runtime

    with valid_settings():
        settings = RelaySettings.load(service)
    if settings.relay_mode == "off":
        # "off" is meant for the API that shares these settings.
        settings.relay_mode = "poll"
    if port:
        from shared.web.app import create_relay_app

        return _run_http(create_relay_app(service, settings), host, port)

    async def until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with Runtime(service, settings, inbox=None).running():
            await stop.wait()

    return uvloop.run(until_signalled())


@app.command()
def token(
    service: ServiceArgument,
    sub: Annotated[str, typer.Option(help="Who the caller is.")],
    scope: Annotated[str, typer.Option(help="Scopes, separated by spaces.")],
    seconds: Annotated[int, typer.Option(min=1, help="How long it is valid.")] = 3600,
) -> None:
    """Print a token signed with the service's JWT_SECRET."""
    from shared.web.auth import issue_token

    with valid_settings():
        settings = TokenSettings.load(service)
    try:
        print(issue_token(settings, sub, scope, seconds))
    except ValueError as error:
        fail(f"{service.env_prefix}JWT_SECRET: {error}", code=2)


def _run_http(application: "str | FastAPI", host: str, port: int) -> None:
    import uvicorn

    # uvicorn raises the signal again once it has drained. Exiting with 0 says that all went well.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.run(
        application,
        host=host,
        port=port,
        lifespan="on",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=HTTP_DRAIN_SECONDS,
    )
