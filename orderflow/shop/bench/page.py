"""Draws the performance page's chart and table from a run's JSON: python -m orderflow.shop.bench.page docs"""

import json
import re
import sys
from html import escape
from pathlib import Path
from typing import Any

from orderflow.shop.bench.results import HEADINGS, cells

_CHARTED = {
    "relay": "Relay, draining a backlog",
    "consumer": "Batch consumer",
    "handlers": "A handler that updates one row",
    "jobs": "Jobs",
    "api": "POST /orders",
    "end-to-end": "From order to reserved",
}
_LEFT, _BAR, _LINE = 230, 400, 22
_GENERATED = re.compile(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end of generated -->)")


def chart(rows: list[dict[str, Any]]) -> str:
    """Each part's baselines in grey, and what is compared with them in blue. The figures are left to the table."""
    shapes, y = [], 0
    for part, title in _CHARTED.items():
        rates = [row for row in rows if row["part"] == part and row["unit"].endswith("/s")]
        baselines = {row["name"] for row in rates if not row["beside"]}
        # A row that compares orderflow with itself is left out, and so is whatever follows the last comparison.
        ours = [index for index, row in enumerate(rates) if row["beside"] in baselines]
        if not ours:
            continue
        group = [row for row in rates[: ours[-1] + 1] if row["beside"] in (None, *baselines)]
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
            ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 {y + 16}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


def render(docs: Path) -> dict[Path, str]:
    """The new content of each generated file."""
    run = json.loads((docs / "benchmark.json").read_text())
    lines = (HEADINGS, ["---"] * len(HEADINGS), *map(cells, run["rows"]))
    text = f"Measured on {run['machine']}, with `--events {run['events']}`.\n\n"
    text += "".join(f"| {' | '.join(line)} |\n" for line in lines)
    if unfinished := run.get("unfinished"):
        text += f"\nThese parts did not finish: {', '.join(unfinished)}.\n"
    page = docs / "performance.md"
    return {docs / "benchmark.svg": chart(run["rows"]), page: _GENERATED.sub(lambda _: f"{text}\n", page.read_text())}


if __name__ == "__main__":
    for path, content in render(Path(sys.argv[1])).items():
        path.write_text(content)
