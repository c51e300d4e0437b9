"""Runs the parts one after another, and reports. A part that fails costs only the rows that it had not yet measured."""

import json
import os
import platform
import re
import time
from contextlib import suppress
from pathlib import Path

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
    page,
    pressure,
    relays,
    upkeep,
)
from orderflow.shop.bench.baselines import queue_names
from orderflow.shop.bench.results import HEADINGS, lines
from orderflow.shop.bench.specimen import SPECIMEN
from orderflow.shop.bench.stand import Stand, failure
from shared.testing.postgres import query
from shared.testing.servers import Servers, throwaway

PARTS = {
    "relay": relays.relay,
    "consumer": consumers.consumer,
    "handlers": handlers.handlers,
    "jobs": jobs.jobs,
    "api": orders.api,
    "overload": orders.overload,
    "round-trip": orders.round_trip,
    "end-to-end": end_to_end.end_to_end,
    "busy": pressure.busy_aggregate,
    "slow": pressure.slow_handlers,
    "limits": limits.limits,
    "cdc": cdc.cdc,
    "big-tables": relays.big_tables,
    "upkeep": upkeep.upkeep,
    "growth": growth.growth,
    "backlogs": backlogs.backlogs,
}
# These take long and have no peer, so they get half the rounds, rounded up.
_LONG_PARTS = ("overload", "big-tables", "upkeep", "growth", "backlogs")


def run(names: list[str], events: int, rounds: int, as_json: bool, docs: Path | None = None) -> None:
    """Reports what it has, after Ctrl-C too. Exits with 1 unless all was measured and every check holds."""
    if unknown := [name for name in names if name not in PARTS]:
        fail(f"there is no part called {', '.join(unknown)}; choose from {', '.join(PARTS)}", code=2)
    if docs and not (docs / page.PAGE).is_file():
        fail(f"there is no {page.PAGE} in {docs}", code=2)
    names = list(dict.fromkeys(names or PARTS))
    unfinished = dict.fromkeys(names, "interrupted")
    stands: list[Stand] = []
    with suppress(KeyboardInterrupt), throwaway() as servers:
        for number, name in enumerate(names, start=1):
            progress.print(f"[{number}/{len(names)}] {name}")
            started = time.monotonic()
            turns = (rounds + 1) // 2 if name in _LONG_PARTS else rounds
            stands.append(Stand(servers, servers.folder / name, name, events, turns))
            try:
                _clear(servers)
                with stands[-1] as stand:
                    stand.list_prices()
                    PARTS[name](stand)
            except Exception as error:
                unfinished[name] = failure(error)
            else:
                del unfinished[name]
            progress.print(f"  {name} took {time.monotonic() - started:.0f} s")
    rows = [row.summary() for stand in stands for row in stand.rows if row.rounds]
    unfinished |= {f"{row.part} ({row.name})": row.error for stand in stands for row in stand.rows if row.error}
    report = {"machine": _machine(), "events": events, "rounds": rounds, "rows": rows, "unfinished": unfinished}
    if docs:
        page.save(docs, report)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        table, out.width = Table(*HEADINGS, box=None), max(out.width, 180)
        for line in lines(rows):
            table.add_row(*line)
        out.print(table, f"{report['machine']}; {events:,} events.")
    if faults := [*unfinished, *(row["name"] for row in rows if row["holds"] is False)]:
        progress.print(f"error: these did not finish, or failed their check: {'; '.join(faults)}")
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
