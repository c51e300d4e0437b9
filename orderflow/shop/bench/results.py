"""What a run measured, and its lines in a table."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from orderflow.console import progress

Check = tuple[Literal["at least", "at most"], float]
# A check guards a promise: memory is bounded, and a table's size does not so much as double what its work costs.
BOUNDED_MEMORY: Check = ("at most", 200)
FLAT_TIME: Check = ("at most", 2)
FLAT_RATE: Check = ("at least", 0.5)

HEADINGS = ("part", "what", "median", "ratio (spread)", "compared with: what that guarantees")
_HOLDS = {"at least": operator.ge, "at most": operator.le}


@dataclass(eq=False)
class Row:
    """One figure, measured once in each round. Its round n is compared with round n of each row `beside` it."""

    part: str
    name: str
    unit: str
    beside: tuple["Row", ...] = ()
    # On the ratio, or on the figure itself when it stands alone.
    check: Check | None = None
    # Only a peer has this.
    guarantees: str = ""
    rounds: list[float] = field(default_factory=list)
    error: str | None = None

    def record(self, value: float) -> None:
        self.rounds.append(value)
        progress.print(f"  {self.name}, round {len(self.rounds)}: {figure(value)} {self.unit}")

    def summary(self) -> dict[str, Any]:
        ratios = {
            other.name: [round(ours / theirs, 3) for ours, theirs in zip(self.rounds, other.rounds, strict=False)]
            for other in self.beside
            if other.rounds and all(other.rounds)
        }
        judged = next(iter(ratios.values()), None) if self.beside else self.rounds
        return {
            "part": self.part,
            "name": self.name,
            "unit": self.unit,
            "guarantees": self.guarantees,
            "median": round(median(self.rounds), 3),
            "rounds": [round(value, 3) for value in self.rounds],
            "ratios": ratios,
            "check": self.check,
            "holds": _HOLDS[self.check[0]](median(judged), self.check[1]) if self.check and judged else None,
        }


def lines(rows: list[dict[str, Any]]) -> Iterator[list[str]]:
    """A line for each ratio, and one for each figure that is in no ratio. What a peer guarantees is said once."""
    baselines = {(row["part"], name) for row in rows for name in row["ratios"]}
    by_name = {(row["part"], row["name"]): row for row in rows}
    guarantees = {key: f": {row['guarantees']}" for key, row in by_name.items() if row["guarantees"]}
    for key, row in by_name.items():
        start = [*key, f"{figure(row['median'])} {row['unit']}"]
        verdict = ""
        if row["holds"] is not None:
            verdict = f" {'holds' if row['holds'] else 'FAILS'}: {' '.join(map(str, row['check']))}"
        for name, ratios in row["ratios"].items():
            other = (row["part"], name)
            ratio = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}){verdict}"
            yield [*start, ratio, f"{name}, {figure(by_name[other]['median'])}{guarantees.pop(other, '')}"]
            start = ["", "", ""]
        if not row["ratios"] and key not in baselines:
            yield [*start, verdict.strip(), ""]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
