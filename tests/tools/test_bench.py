"""The benchmark's own logic. No test judges speed."""

import json
from itertools import cycle

import pytest
import typer

from orderflow.shop.bench import page, rounds, runner
from orderflow.shop.bench.results import Row
from tests.support import ROOT


def test_a_part_that_fails_keeps_the_rows_of_the_others(monkeypatch, capsys):
    def broken(stand):
        stand.row("measured first", "s").record(1)
        stand.sql("orders", "SELECT FROM no_such_table")

    monkeypatch.setitem(runner.PARTS, "broken", broken)
    with pytest.raises(typer.Exit) as ended:
        runner.run(["broken", "consumer"], events=2000, rounds=1, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (ended.value.exit_code, list(report["unfinished"])) == (1, ["broken"])
    assert [row["name"] for row in report["rows"]] == ["measured first", "textbook consumer", "orderflow consumer"]
    assert report["rows"][-1]["ratio"] > 0


def test_floor_is_judged_on_ratios_within_a_round_to_the_faster_rival():
    slow, fast = Row("part", "slow", "/s", rounds=[1, 1, 1]), Row("part", "fast", "/s", rounds=[1, 10, 100])
    ours = [Row("part", "ours", "/s", (slow, fast), ("at least", 2), [2, 1, last]) for last in (199, 200)]
    assert [(row.summary()["beside"], row.summary()["holds"]) for row in ours] == [("fast", False), ("fast", True)]


@pytest.mark.parametrize(
    ("figures", "asked", "expected"),
    [([2], None, 3), ([0.5], None, 3), ([2, 0.5, 2, 2, 2], None, 5), ([2, 0.5], None, 15), ([2, 0.5], 2, 2)],
)
def test_only_a_ratio_that_is_too_close_to_call_gets_more_rounds(figures, asked, expected):
    baseline = Row("part", "baseline", "/s")
    noisy, clear = (Row("part", name, "/s", baseline, ("at least", 1)) for name in ("noisy", "clear"))
    rounds.take_turns({baseline: lambda: 1, noisy: cycle(figures).__next__, clear: lambda: 9}, asked)
    assert [len(row.rounds) for row in (baseline, noisy, clear)] == [expected, expected, asked or 3]


def test_performance_page_is_drawn_from_the_benchmarks_json():
    drawn = page.render(ROOT / "docs/shop")
    assert "| relay | orderflow relay |" in drawn[ROOT / "docs/shop/performance.md"]
    for path, content in drawn.items():
        assert path.read_text() == content
