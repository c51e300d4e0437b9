"""Runs drills one after another, and reports what was observed."""

import json
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import psycopg
from rich.table import Table

from orderflow.console import fail, out, progress
from orderflow.shop.drills.catalogue import Drill, all_drills
from orderflow.shop.drills.scene import Observed, Options, Scene
from shared.telemetry.errors import describe
from shared.testing.servers import Servers, throwaway


@dataclass
class Result:
    name: str
    fault: str
    passed: bool = False
    seconds: float = 0
    observed: Observed | None = None
    detail: str = ""


def print_list(as_json: bool) -> None:
    faults = {each.name: each.fault for each in all_drills().values()}
    out.print(
        json.dumps(faults, indent=2) if as_json else "\n".join(f"{name:22}{fault}" for name, fault in faults.items())
    )


def run(names: list[str], options: Options, as_json: bool) -> int:
    """Returns the exit code."""
    catalogue = all_drills()
    if unknown := [name for name in names if name not in catalogue]:
        fail(f"there is no drill called {', '.join(unknown)}; `orderflow drill --list` names them", code=2)
    chosen = [catalogue[name] for name in names or catalogue]
    results = []
    with ExitStack() as stack:
        servers = None
        for number, each in enumerate(chosen, start=1):
            progress.print(f"[{number}/{len(chosen)}] {each.name}: {each.fault}")
            servers = servers or stack.enter_context(throwaway())
            result = _run_one(each, servers, options)
            results.append(result)
            progress.print(f"  {'held' if result.passed else 'FAILED'} in {result.seconds} s. {result.detail}")
            if each.slow or not result.passed:
                stack.close()
                servers = None
    passed = all(result.passed for result in results)
    if as_json:
        print(json.dumps({"ok": passed, **asdict(options), "drills": list(map(asdict, results))}, indent=2))
    else:
        _print_table(results)
    return 0 if passed else 1


def _run_one(drill: Drill, servers: Servers, options: Options) -> Result:
    result, started = Result(drill.name, drill.fault), time.monotonic()
    servers.reset()
    with Scene(servers, servers.folder / f"{drill.name}-{started}", options) as scene:
        try:
            drill.run(scene)
            result.passed, result.detail = True, " ".join(scene.notes)
        except Exception as error:
            kept = shutil.copytree(scene.logs, Path(tempfile.mkdtemp(prefix="orderflow-logs-")) / drill.name)
            result.detail = f"{describe(error)}. The services' logs are in {kept}"
        with suppress(psycopg.Error):
            result.observed = scene.observed()
    result.seconds = round(time.monotonic() - started, 1)
    return result


def _print_table(results: list[Result]) -> None:
    table = Table(box=None, caption="published: events of both services; effects: reservations", caption_justify="left")
    table.add_column("drill", no_wrap=True)
    table.add_column("fault", min_width=24)
    for heading in ("accepted", "published", "duplicates", "effects", "verdict"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        counts = map(str, astuple(result.observed) if result.observed else "????")
        table.add_row(
            result.name,
            result.fault,
            *counts,
            "held" if result.passed else "FAILED",
            style=None if result.passed else "red",
        )
    out.width = max(out.width, 120)
    out.print(table)
