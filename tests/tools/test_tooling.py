import json
import re

import pytest

from orderflow.shop.drills.catalogue import all_drills
from shared.settings import Settings
from tests.support import ROOT, orderflow


@pytest.mark.slow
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


def test_docs_name_every_setting_and_only_real_drills():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in reference] == []
    named = re.findall(r"`([a-z]+(?:-[a-z]+)+)`", (ROOT / "docs/shop/drills.md").read_text().partition("\n## ")[0])
    assert named
    assert set(named) <= all_drills().keys()
