"""What a run measured, and the ratios that must hold."""

import operator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from orderflow.console import progress

Bound = tuple[Literal["at least", "at most"], float]
HEADINGS = ("part", "what", "median", "spread", "ratio", "floor")
_HOLDS = {"at least": operator.ge, "at most": operator.le}


@dataclass
class Row:
    part: str
    name: str
    unit: str
    beside: "Row | None" = None
    # On the ratio to `beside`, or on the figure itself when it stands alone.
    bound: Bound | None = None
    rounds: list[float] = field(default_factory=list)

    def record(self, value: float) -> None:
        self.rounds.append(value)
        progress.print(f"  {self.name}, round {len(self.rounds)}: {figure(value)} {self.unit}")

    def summary(self) -> dict[str, Any]:
        middle = median(self.rounds)
        ratio = middle / median(self.beside.rounds) if self.beside and self.beside.rounds else None
        judged = ratio if self.beside else middle
        return {
            "part": self.part,
            "name": self.name,
            "unit": self.unit,
            "median": round(middle, 3),
            "rounds": [round(value, 3) for value in self.rounds],
            "beside": self.beside.name if self.beside else None,
            "ratio": None if ratio is None else round(ratio, 3),
            "bound": self.bound,
            "holds": _HOLDS[self.bound[0]](judged, self.bound[1]) if self.bound and judged is not None else None,
        }


def cells(row: dict[str, Any]) -> list[str]:
    verdict = {True: "holds", False: "MISSED", None: "not judged"}[row["holds"]]
    return [
        row["part"],
        row["name"],
        f"{figure(row['median'])} {row['unit']}",
        f"{figure(min(row['rounds']))} to {figure(max(row['rounds']))}",
        "" if row["ratio"] is None else f"{row['ratio']:.2f}x",
        f"{row['bound'][0]} {row['bound'][1]:g}{'x' if row['beside'] else ''}: {verdict}" if row["bound"] else "",
    ]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
