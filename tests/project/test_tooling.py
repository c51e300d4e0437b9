import json
import re

from orderflow.bench import page
from orderflow.bench.results import Row
from orderflow.drills.catalogue import all_drills
from shared.settings import Settings
from tests.support import ROOT, orderflow

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_drill_command_reports_what_it_observed(tmp_path):
    done = orderflow("drill", "crash-before-marker", "--json", cwd=tmp_path)
    [result] = json.loads(done.stdout)["drills"]
    assert (done.returncode, result["passed"]) == (0, True)
    assert (result["observed"]["accepted"], result["observed"]["duplicates"], result["observed"]["effects"]) == (
        1,
        1,
        1,
    )
    assert orderflow("drill", "no-such", cwd=tmp_path).returncode == 2


def test_benchmark_runs_each_relay_and_consumer(tmp_path):
    done = orderflow("bench", "relay", "consumer", "--events=3000", "--rounds=1", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [row["part"] for row in json.loads(done.stdout)["rows"]] == ["relay"] * 4 + ["consumer"] * 2


def test_floor_is_judged_on_the_ratio_of_medians():
    baseline = Row("part", "baseline", "events/s", rounds=[1, 10, 1000])
    rows = [Row("part", "ours", "events/s", baseline, ("at least", 2), [0, middle, 99]) for middle in (19, 20)]
    assert [row.summary()["holds"] for row in rows] == [False, True]


def test_performance_page_is_drawn_from_the_benchmarks_json():
    for path, content in page.render(ROOT / "docs").items():
        assert path.read_text() == content


def test_docs_link_to_files_that_exist():
    links = [(path, link) for path in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", path.read_text())]
    assert links
    assert [link for path, link in links if not (path.parent / link).exists()] == []


def test_docs_name_every_setting_and_only_real_drills():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in reference] == []
    named = re.findall(r"`([a-z]+(?:-[a-z]+)*)`", (ROOT / "docs/guarantees.md").read_text())
    assert set(named) - {"reserved"} <= all_drills().keys()
