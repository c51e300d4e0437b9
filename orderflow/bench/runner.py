"""Runs the parts one after another, and reports."""

import json
import os
import platform
from typing import Any

from rich.table import Table

from orderflow.bench import cdc, consumers, orders, relays, upkeep
from orderflow.bench.results import HEADINGS, cells
from orderflow.bench.stand import Stand
from orderflow.console import fail, out, progress
from shared.testing.servers import throwaway

PARTS = {
    "relay": relays.relay,
    "consumer": consumers.consumer,
    "api": orders.api,
    "round-trip": orders.round_trip,
    "cdc": cdc.cdc,
    "end-to-end": orders.end_to_end,
    "big-tables": relays.big_tables,
    "upkeep": upkeep.upkeep,
}


def run(names: list[str], events: int, rounds: int, as_json: bool) -> None:
    if unknown := [name for name in names if name not in PARTS]:
        fail(f"there is no part called {', '.join(unknown)}; choose from {', '.join(PARTS)}", code=2)
    rows: list[dict[str, Any]] = []
    with throwaway() as servers:
        for number, name in enumerate(names or PARTS, start=1):
            progress.print(f"[{number}/{len(names or PARTS)}] {name}")
            servers.reset()
            with Stand(servers, servers.folder / f"{number}-{name}", name, events, rounds) as stand:
                PARTS[name](stand)
            rows += [row.summary() for row in stand.rows if row.rounds]
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    if as_json:
        print(json.dumps({"machine": machine, "events": events, "rounds": rounds, "rows": rows}, indent=1))
    else:
        out.width = max(out.width, 130)
        out.print(
            table(rows), f"{machine}; {events:,} events, {rounds} rounds. A ratio is to the nearest baseline above."
        )


def table(rows: list[dict[str, Any]]) -> Table:
    result = Table(*HEADINGS, box=None)
    for row in rows:
        result.add_row(*cells(row), style="red" if row["holds"] is False else None)
    return result
