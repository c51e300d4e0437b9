"""Draws the performance page's chart and table from a run's JSON: python -m orderflow.bench.page docs"""

import json
import re
import sys
from html import escape
from pathlib import Path
from typing import Any

from orderflow.bench.results import HEADINGS, cells, figure

_CHARTED = {"relay": "Relay, draining a backlog", "consumer": "Warehouse consumer", "api": "POST /orders"}
_LEFT, _BAR, _LINE = 200, 380, 26


def chart(rows: list[dict[str, Any]]) -> str:
    shapes, y = [], 0
    for part, title in _CHARTED.items():
        group = sorted((row for row in rows if row["part"] == part), key=lambda row: -row["median"])
        scale = _BAR / max(max(row["rounds"]) for row in group)
        y += _LINE + 8
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{title}, {group[0]["unit"]}</text>')
        for row in group:
            y += _LINE
            low, high = (_LEFT + round(pick(row["rounds"]) * scale) for pick in (min, max))
            colour = "#2f6fd0" if row["beside"] else "#aab2bd"
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(row["name"])}</text>',
                f'<rect x="{_LEFT}" y="{y - 14}" width="{row["median"] * scale:.0f}" height="18" fill="{colour}"/>',
                f'<path d="M{low} {y - 5}H{high}" stroke="#000"/>',
                f'<text x="{high + 6}" y="{y}">{figure(row["median"])}</text>',
            ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 {y + 16}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


def render(docs: Path) -> dict[Path, str]:
    """The new content of each generated file. The page's first table is the one that is replaced."""
    rows = json.loads((docs / "benchmark.json").read_text())["rows"]
    table = "".join(f"| {' | '.join(line)} |\n" for line in (HEADINGS, ["---"] * len(HEADINGS), *map(cells, rows)))
    page = docs / "performance.md"
    return {
        docs / "benchmark.svg": chart(rows),
        page: re.sub(r"(?m)(^\|.*\n)+", table, page.read_text(), count=1),
    }


if __name__ == "__main__":
    for path, content in render(Path(sys.argv[1])).items():
        path.write_text(content)
