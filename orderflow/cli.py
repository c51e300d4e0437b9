"""The commands that run the services. Each imports what it uses when it runs, so that all start quickly."""

import logging
from importlib.metadata import version
from typing import Annotated

import typer

from orderflow import developing, serving
from orderflow.console import ServiceArgument, fail, of_the_example, out, progress, valid_settings
from shared import PROJECT
from shared.settings import DatabaseSettings, TokenSettings

app = typer.Typer(
    help="The transactional outbox and inbox, on PostgreSQL and RabbitMQ.",
    no_args_is_help=True,
    add_completion=False,
    # A pretty traceback can show local variables, and with them secrets.
    pretty_exceptions_enable=False,
)
app.add_typer(serving.app)
app.add_typer(developing.app)
if shop := of_the_example("commands"):
    app.add_typer(shop.app)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(PROJECT, version(PROJECT))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Holds the options that belong to no command."""
    # It logs each failed connection, which the command reports in its own words.
    logging.getLogger("aiormq").setLevel(logging.CRITICAL)


@app.command()
def migrate(
    service: ServiceArgument,
    again: Annotated[bool, typer.Option("--again", help="Run a half-done revision from its first line.")] = False,
) -> None:
    """Bring a service's database to the newest schema. A newer one is left alone."""
    import psycopg
    from alembic.util import CommandError
    from sqlalchemy.exc import DBAPIError

    from shared.migrations import schema
    from shared.migrations.traffic import Stopped
    from shared.refusals import Unavailable
    from shared.telemetry.errors import describe

    with valid_settings():
        url = DatabaseSettings.load(service).database_url.get_secret_value()
    try:
        revision = schema.migrate(service, url, lambda news: progress.print(f"{service.name}: {news}"), again=again)
        out.print(f"{service.name}: the schema is at revision {revision}")
    except (DBAPIError, psycopg.Error) as error:
        fail(f"the database at {service.env_prefix}DATABASE_URL was not migrated. {describe(error)}")
    except (Stopped, Unavailable) as error:
        fail(f"the database at {service.env_prefix}DATABASE_URL was not migrated. {error}")
    except CommandError as error:
        fail(f"the migrations of {service.name} do not form a history. {error}")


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
