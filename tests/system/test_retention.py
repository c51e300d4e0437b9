import pytest

from orderflow.shop.drills.load import Load
from shared.testing.waiting import until


@pytest.mark.slow
def test_tables_stop_growing_under_load_and_the_audit_stays_right(scene):
    replicas = scene.start("orders", "orders", "warehouse", retention_seconds=1)

    def largest_table():
        return max(
            scene.count(name, f"{box}_messages") for name in ("orders", "warehouse") for box in ("outbox", "inbox")
        )

    with Load(scene, replicas[:2], replicas[2:], per_second=50) as load:
        load.await_more(200)
        assert scene.audit(grace=5) == []
        load.await_more(300)
        until("the tables to keep only recent rows", lambda: 0 < largest_table() < len(scene.accepted) / 2)
    until("every row to be removed", lambda: not largest_table())
    scene.settle()
