"""The benchmark's own logic. No test judges speed."""

import json
import shutil

import pytest
import typer

from orderflow.shop.bench import page, runner
from orderflow.shop.bench.results import FLAT_TIME, Row, lines
from tests.support import ROOT


@pytest.mark.slow
def test_a_row_or_a_part_that_fails_keeps_the_rows_of_the_others(monkeypatch, tmp_path):
    def broken(stand):
        def fail():
            stand.sql("orders", "SELECT FROM no_such_table")

        stand.compare({stand.row("failing", "s"): fail, stand.row("sound", "s"): lambda: 1})
        fail()

    monkeypatch.setitem(runner.PARTS, "broken", broken)
    monkeypatch.setitem(runner.PARTS, "later", lambda stand: stand.row("measured later", "s").record(2))
    shutil.copy(ROOT / "docs/shop/performance.md", tmp_path)
    with pytest.raises(typer.Exit) as ended:
        runner.run(["broken", "later"], events=2000, rounds=2, as_json=True, docs=tmp_path)
    report = json.loads((tmp_path / "benchmark.json").read_text())
    assert (ended.value.exit_code, list(report["unfinished"])) == (1, ["broken", "broken (failing)"])
    assert [(row["name"], row["rounds"]) for row in report["rows"]] == [("sound", [1, 1]), ("measured later", [2])]
    assert "| later | measured later | 2 s |" in (tmp_path / "performance.md").read_text()


def test_check_is_judged_on_the_ratios_within_each_round():
    small = Row("part", "small", "ms", rounds=[1, 10, 100])
    large = [Row("part", "large", "ms", (small,), FLAT_TIME, rounds=[1, 30, last]) for last in (200, 201)]
    assert [row.summary()["holds"] for row in large] == [True, False]


def test_table_has_a_line_for_each_peer_and_says_once_what_it_guarantees():
    safe = Row("jobs", "safe", "/s", guarantees="one effect", rounds=[1, 2])
    fast, failed = Row("jobs", "fast", "/s", rounds=[8, 8]), Row("jobs", "failed", "/s")
    ours = Row("jobs", "ours", "/s", (safe, failed, fast), rounds=[4, 4])
    listed = Row("jobs", "listed", "/s", (safe,), rounds=[9, 18])
    assert list(lines([row.summary() for row in (safe, fast, ours, listed)])) == [
        ["jobs", "ours", "4 /s", "3.00x (2.00-4.00)", "safe, 1.5: one effect"],
        ["", "", "", "0.50x (0.50-0.50)", "fast, 8"],
        ["jobs", "listed", "13.5 /s", "9.00x (9.00-9.00)", "safe, 1.5"],
    ]


def test_performance_page_is_drawn_from_the_benchmarks_json():
    drawn = page.render(ROOT / "docs/shop")
    assert "| relay | the relay |" in drawn[ROOT / "docs/shop/performance.md"]
    for path, content in drawn.items():
        assert path.read_text() == content
