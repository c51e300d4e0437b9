"""The commands that set up, check, break and measure the example."""

from pathlib import Path
from typing import Annotated

import psycopg
import typer

from orderflow.console import SERVICES, JsonOption, RelayMode, fail, local_stack, out, valid_settings
from shared.settings import DatabaseSettings
from shared.telemetry.errors import describe

app = typer.Typer()


@app.command()
def audit(
    as_json: JsonOption = False,
    grace: Annotated[float, typer.Option(min=0, help="Seconds that a difference may take to settle.")] = 5,
) -> None:
    """Reconcile the two databases. Exit 0: they agree; 1: they differ; 2: it could not check."""
    from orderflow.shop.audit.report import run

    with valid_settings():
        raise typer.Exit(run(grace, as_json))


@app.command()
def demo_prices() -> None:
    """List the example's three prices, if the shop has no price and no order yet."""
    from orderflow.shop.demo_prices import list_missing

    with valid_settings():
        url = DatabaseSettings.load(SERVICES["orders"]).database_url.get_secret_value()
    try:
        listed = list_missing(url, only_in_a_new_shop=True)
    except psycopg.Error as error:
        fail(f"no price was listed: {describe(error)}")
    out.print("Listed the example's prices." if listed else "The shop is in use, so its prices stay as they are.")


@app.command()
def drill(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Default: all.")] = None,
    as_json: JsonOption = False,
    list_only: Annotated[bool, typer.Option("--list", help="Name the drills.")] = False,
    relay_mode: Annotated[RelayMode, typer.Option(case_sensitive=False)] = RelayMode.POLL,
    seed: Annotated[int, typer.Option(help="For chaos.")] = 1,
    duration: Annotated[float, typer.Option(min=1, help="Seconds of chaos.")] = 45,
    upgrade_from: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, resolve_path=True, help="The last release's code, for chaos to begin on."
        ),
    ] = None,
) -> None:
    """Break a throwaway stack, and check that nothing is lost or doubled."""
    with local_stack():
        from orderflow.shop.drills import runner
        from orderflow.shop.drills.scene import Options

        if list_only:
            return runner.print_list(as_json)
        raise typer.Exit(runner.run(names or [], Options(relay_mode, seed, duration, upgrade_from), as_json))


@app.command()
def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="[PART]...", help="Default: all.")] = None,
    as_json: JsonOption = False,
    events: Annotated[
        int, typer.Option(min=2000, help="The relay's events in each round; the other sizes follow it.")
    ] = 20_000,
    rounds: Annotated[int, typer.Option(min=1, help="The turns that each contender takes.")] = 3,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Renew the performance page, its chart and its JSON here.")
    ] = None,
) -> None:
    """Measure speed beside baselines on a throwaway stack."""
    with local_stack():
        from orderflow.shop.bench import runner

        runner.run(names or [], events, rounds, as_json, save)


@app.command()
def remove_example() -> None:
    """Take out the orders and the warehouse, with all that is only theirs."""
    from orderflow.shop import removal

    removal.run()
