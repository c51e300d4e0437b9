"""What a run measured, and the ratios that must hold."""

import operator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from orderflow.console import progress

Bound = tuple[Literal["at least", "at most"], float]
HEADINGS = ("part", "what", "median", "spread", "rounds", "ratio", "floor")
# A floor is settled once the rounds on one side of it outnumber those on the other by this many.
LEAD = 3
_HOLDS = {"at least": operator.ge, "at most": operator.le}


@dataclass(eq=False)
class Row:
    """One figure, measured once in each round. Its round n is compared with its baseline's round n."""

    part: str
    name: str
    unit: str
    # Of several, the one with the highest median is the baseline.
    beside: "Row | tuple[Row, ...] | None" = None
    # On the ratio to the baseline, or on the figure itself when it stands alone.
    bound: Bound | None = None
    rounds: list[float] = field(default_factory=list)

    def record(self, value: float) -> None:
        self.rounds.append(value)
        progress.print(f"  {self.name}, round {len(self.rounds)}: {figure(value)} {self.unit}")

    @property
    def rivals(self) -> "tuple[Row, ...]":
        return (self.beside,) if isinstance(self.beside, Row) else self.beside or ()

    @property
    def baseline(self) -> "Row | None":
        return max((row for row in self.rivals if row.rounds), key=lambda row: median(row.rounds), default=None)

    @property
    def judged(self) -> list[float]:
        """What the bound is on, for each round."""
        if baseline := self.baseline:
            return [ours / theirs for ours, theirs in zip(self.rounds, baseline.rounds, strict=False)]
        return [] if self.beside else self.rounds

    @property
    def too_close_to_call(self) -> bool:
        verdicts = [self._holds(value) for value in self.judged]
        return bool(self.bound and verdicts) and abs(verdicts.count(True) - verdicts.count(False)) < LEAD

    def _holds(self, value: float) -> bool | None:
        return _HOLDS[self.bound[0]](value, self.bound[1]) if self.bound else None

    def summary(self) -> dict[str, Any]:
        baseline = self.baseline or next(iter(self.rivals), None)
        return {
            "part": self.part,
            "name": self.name,
            "unit": self.unit,
            "median": round(median(self.rounds), 3),
            "rounds": [round(value, 3) for value in self.rounds],
            "beside": baseline.name if baseline else None,
            "ratio": round(median(self.judged), 3) if self.baseline else None,
            "bound": self.bound,
            "holds": self._holds(median(self.judged)) if self.judged else None,
        }


def cells(row: dict[str, Any]) -> list[str]:
    verdict = {True: "holds", False: "MISSED", None: "not judged"}[row["holds"]]
    return [
        row["part"],
        row["name"],
        f"{figure(row['median'])} {row['unit']}",
        f"{figure(min(row['rounds']))} to {figure(max(row['rounds']))}" if len(row["rounds"]) > 1 else "",
        str(len(row["rounds"])),
        "" if row["ratio"] is None else f"{row['ratio']:.2f}x {row['beside']}",
        f"{row['bound'][0]} {row['bound'][1]:g}{'x' if row['beside'] else ''}: {verdict}" if row["bound"] else "",
    ]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
