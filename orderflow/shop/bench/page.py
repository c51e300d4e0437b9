"""Draws the performance page's chart and table from a run's JSON."""

import json
import re
from html import escape
from pathlib import Path
from typing import Any

from orderflow.shop.bench.results import HEADINGS, lines

PAGE, _JSON = "performance.md", "benchmark.json"
_CHARTED = {
    "relay": "Relay, draining a backlog",
    "consumer": "Batch consumer",
    "handlers": "A handler that updates one row",
    "jobs": "Jobs",
    "api": "POST /orders",
    "end-to-end": "From order to reserved",
}
_LEFT, _BAR, _LINE = 270, 360, 22
_GENERATED = re.compile(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end of generated -->)")


def chart(rows: list[dict[str, Any]]) -> str:
    """Each part's peers in grey, and what is compared with them in blue. The figures are left to the table."""
    shapes, y = [], 0
    for part, title in _CHARTED.items():
        rates = [row for row in rows if row["part"] == part and row["unit"].endswith("/s")]
        peers = {row["name"] for row in rates if row["guarantees"]}
        if not (group := [row for row in rates if peers & {row["name"], *row["ratios"]}]):
            continue
        scale = _BAR / max(max(row["rounds"]) for row in group)
        y += _LINE + 8
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{title}, {group[0]["unit"]}</text>')
        for row in group:
            y += _LINE
            low, high = (_LEFT + round(pick(row["rounds"]) * scale) for pick in (min, max))
            colour = "#2f6fd0" if row["ratios"] else "#aab2bd"
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(row["name"])}</text>',
                f'<rect x="{_LEFT}" y="{y - 14}" width="{row["median"] * scale:.0f}" height="18" fill="{colour}"/>',
                f'<path d="M{low} {y - 5}H{high}" stroke="#000"/>',
            ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 {y + 16}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


def render(docs: Path) -> dict[Path, str]:
    """The new content of each generated file."""
    run = json.loads((docs / _JSON).read_text())
    table = (HEADINGS, ["---"] * len(HEADINGS), *lines(run["rows"]))
    text = f"Measured on {run['machine']}, with `--events {run['events']} --rounds {run['rounds']}`.\n\n"
    text += "".join(f"| {' | '.join(line)} |\n" for line in table)
    if unfinished := run["unfinished"]:
        text += f"\nThese did not finish: {', '.join(unfinished)}.\n"
    page = docs / PAGE
    return {docs / "benchmark.svg": chart(run["rows"]), page: _GENERATED.sub(lambda _: f"{text}\n", page.read_text())}


def save(docs: Path, run: dict[str, Any]) -> None:
    (docs / _JSON).write_text(json.dumps(run, indent=1) + "\n")
    for path, content in render(docs).items():
        path.write_text(content)
