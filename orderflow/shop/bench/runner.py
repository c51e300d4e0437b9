"""Runs the parts one after another, and reports. A part that fails costs only the rows that it had not yet measured."""

import json
import os
import platform
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
from rich.table import Table

from orderflow.console import fail, out, progress
from orderflow.shop.bench import (
    backlogs,
    cdc,
    consumers,
    end_to_end,
    growth,
    handlers,
    jobs,
    limits,
    orders,
    relays,
    upkeep,
)
from orderflow.shop.bench.baselines import queue_names
from orderflow.shop.bench.results import HEADINGS, LEAD, cells
from orderflow.shop.bench.specimen import SPECIMEN
from orderflow.shop.bench.stand import Stand
from shared.testing.postgres import query
from shared.testing.servers import Servers, throwaway

PARTS = {
    "relay": relays.relay,
    "consumer": consumers.consumer,
    "handlers": handlers.handlers,
    "jobs": jobs.jobs,
    "limits": limits.limits,
    "api": orders.api,
    "overload": orders.overload,
    "round-trip": orders.round_trip,
    "end-to-end": end_to_end.end_to_end,
    "cdc": cdc.cdc,
    "big-tables": relays.big_tables,
    "upkeep": upkeep.upkeep,
    "growth": growth.growth,
    "backlogs": backlogs.backlogs,
}


def run(names: list[str], events: int, rounds: int | None, as_json: bool) -> None:
    """Reports what it has, after Ctrl-C too. Exits with 1 unless every part ran to its end."""
    if unknown := [name for name in names if name not in PARTS]:
        fail(f"there is no part called {', '.join(unknown)}; choose from {', '.join(PARTS)}", code=2)
    names = list(dict.fromkeys(names or PARTS))
    unfinished = dict.fromkeys(names, "interrupted")
    stands: list[Stand] = []
    with suppress(KeyboardInterrupt), throwaway() as servers:
        for number, name in enumerate(names, start=1):
            progress.print(f"[{number}/{len(names)}] {name}")
            started = time.monotonic()
            stands.append(Stand(servers, servers.folder / name, name, events, rounds))
            try:
                _clear(servers)
                with stands[-1] as stand:
                    stand.list_prices()
                    PARTS[name](stand)
            except Exception as error:
                unfinished[name] = f"{type(error).__name__}: {error}".splitlines()[0]
                progress.print(f"  failed: {type(error).__name__}: {error}")
            else:
                del unfinished[name]
            progress.print(f"  {name} took {time.monotonic() - started:.0f} s")
    rows = [row.summary() for stand in stands for row in stand.rows if row.rounds]
    report = {"machine": _machine(), "events": events, "rounds": rounds or LEAD, "rows": rows, "unfinished": unfinished}
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        out.width = max(out.width, 180)
        out.print(table(rows), f"{report['machine']}; {events:,} events.")
    if unfinished:
        progress.print(f"error: these parts did not finish: {', '.join(unfinished)}")
        raise typer.Exit(1)


def _clear(servers: Servers) -> None:
    """Nothing of the part before is left for the servers to look after."""
    servers.start()
    leftovers = "SELECT datname FROM pg_database WHERE datname !~ 'template|^postgres$'"
    for (database,) in query(servers.postgres.url(), leftovers):
        servers.postgres.drop_database(database)
    servers.broker.delete_queues(SPECIMEN.queue, *queue_names.ALL)
    servers.reset()


def _machine() -> str:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return f"{os.cpu_count()} cores, {processor}, Python {platform.python_version()}"


def table(rows: list[dict[str, Any]]) -> Table:
    result = Table(*HEADINGS, box=None)
    for row in rows:
        result.add_row(*cells(row), style="red" if row["holds"] is False else None)
    return result
