from types import SimpleNamespace

import pytest

from orderflow.shop.drills import chaos
from orderflow.shop.drills.catalogue import all_drills
from orderflow.shop.drills.scene import DrillFailed

DRILLS = all_drills()
IN_EVERY_RUN = ["crash-after-commit", "crash-before-marker", "duplicates", "reorder"]
OTHERS = [name for name, drill in DRILLS.items() if not drill.slow and name not in IN_EVERY_RUN]
ALSO_WITH_CDC = ["crash-after-commit", "crash-before-marker", "lease-expiry", "reorder", "broker-data-loss"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "poll") for name in IN_EVERY_RUN]
    + [pytest.param(name, "poll", marks=pytest.mark.slow) for name in OTHERS]
    + [pytest.param(name, "cdc", marks=pytest.mark.slow) for name in ALSO_WITH_CDC],
)
def test_guarantees_hold(scene, name, mode):
    scene.defaults["relay_mode"] = mode
    DRILLS[name].run(scene)
    observed = scene.observed()
    assert observed.published > 0
    assert observed.effects >= observed.accepted


def test_a_scene_with_a_lost_order_does_not_settle(scene):
    scene.stock(MUG=10)
    scene.place(scene.start("orders", "warehouse")[0])
    scene.settle()
    scene.sql("warehouse", "DELETE FROM reservations")
    with pytest.raises(DrillFailed, match="no reservation"):
        scene.settle(seconds=0)


def test_chaos_waits_for_a_slow_backlog_but_not_for_one_that_stands_still(monkeypatch):
    monkeypatch.setattr(chaos, "STANDSTILL_SECONDS", 0.1)
    counts = [2, 1, 1, 0, 0]
    chaos._await_none(SimpleNamespace(count=lambda *_: counts.pop(0)), "orders")
    assert not counts
    with pytest.raises(TimeoutError, match="fewer than 7 orders"):
        chaos._await_none(SimpleNamespace(count=lambda *_: 7), "orders")
