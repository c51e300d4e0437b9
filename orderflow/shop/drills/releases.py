"""A release of a service that is in use."""

from concurrent.futures import ThreadPoolExecutor

from orderflow.shop.drills import next_release
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.load import SKUS, Load
from orderflow.shop.drills.scene import WAREHOUSE, Scene, expect
from shared.migrations import schema
from shared.runner.work_types import LIVE_SECONDS
from shared.testing.deployment import Replica
from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE

PER_SECOND = 15
ORDERS_A_STEP = 10
WRAPPED_A_STEP = 8

_TICKS = "worker_jobs WHERE type = 'schedule.count_wrappings'"
_REQUEST_WRAPPING = """
INSERT INTO outbox_messages (id, type, subject, payload)
SELECT gen_random_uuid(), %s, id, jsonb_build_object('order_id', id) FROM unnest(%s::text[]) AS id
"""


def _migrate_past_a_report(scene: Scene, load: Load, orders: Replica, warehouse: Replica) -> dict[str, str]:
    """Returns the environment of the next release."""
    history = scene.logs / "next-history"
    next_release.write_history(WAREHOUSE, history)
    with ThreadPoolExecutor(1) as pool:
        with scene.connect("warehouse") as report:
            report.execute("SELECT count(*) FROM reservations")
            url = scene.servers.database_url(WAREHOUSE)
            migration = pool.submit(schema.migrate, next_release.of(WAREHOUSE, history), url)
            scene.await_rows("warehouse", "pg_stat_activity WHERE wait_event = 'relation' AND query ~ '^ALTER'")
            warehouse.get("/reservations")
            load.await_more(ORDERS_A_STEP)
            scene.await_status("reserved", scene.place(orders, SKUS[0]))
            expect(not migration.done(), "the migration to wait for the report")
        migration.result()
    expect(warehouse.answers("/readyz"), "the old release to be ready on the new schema")
    return {
        SERVICES_VARIABLE: f"{next_release.__name__}.services:SERVICES",
        next_release.HISTORY_VARIABLE: str(history),
    }


def _request_wrapping(scene: Scene, orders: Replica) -> list[str]:
    """As the order service's own next release would."""
    placed = scene.place(orders, SKUS[0], times=WRAPPED_A_STEP)
    scene.await_status("reserved", placed)
    scene.sql("orders", _REQUEST_WRAPPING, next_release.WrappingRequested.type, placed)
    return placed


def _hand_over(load: Load, balancer: list[Replica], leaving: Replica) -> None:
    balancer.remove(leaving)
    load.await_more(ORDERS_A_STEP)
    expect(leaving.stop() == 0, "a replica to stop in good order")


@drill()
def rollout(scene: Scene) -> None:
    """Under load, a release with a new column, handler, schedule and bug is migrated, rolled out and rolled back."""
    orders, old = scene.start("orders", "warehouse")
    balancer = [old]
    with Load(scene, [orders], balancer, PER_SECOND) as load:
        load.await_more(ORDERS_A_STEP)
        new = scene.prepare("warehouse")
        new.env |= _migrate_past_a_report(scene, load, orders, old)

        balancer.append(new.start())
        scene.await_consumers("warehouse", 2)
        wrapped = _request_wrapping(scene, orders)
        scene.await_rows("warehouse", _TICKS)
        scene.sql("warehouse", "UPDATE worker_jobs SET run_at = now() WHERE type = 'schedule.count_wrappings'")
        scene.await_rows("warehouse", f"{_TICKS} AND state = 'done'")
        scene.await_rows("warehouse", "reservations WHERE wrappings > 0", len(wrapped))

        _hand_over(load, balancer, leaving=old)
        for order_id in wrapped:
            orders.post(f"/orders/{order_id}/cancel")
        scene.await_rows("warehouse", "inbox_messages WHERE state = 'retrying' AND attempts > 0", len(wrapped))

        balancer.append(old.start())
        _hand_over(load, balancer, leaving=new)
        scene.await_status("cancelled", wrapped)
    expect(not load.refusals, f"no 5xx, but there were {load.refusals}")
    scene.settle()
    once_each = scene.sql("warehouse", "SELECT order_id::text, wrappings FROM reservations WHERE wrappings > 0")
    expect(dict(once_each) == dict.fromkeys(wrapped, 1), "each event of the new type to be applied once")

    # This spares the drill the minute for which a release counts as live after its last replica has stopped.
    scene.sql(
        "warehouse", "UPDATE work_types SET seen_at = seen_at - %s * interval '1 s' WHERE type ~ 'wrap'", LIVE_SECONDS
    )
    until(
        "the new schedule's tick to go", lambda: not scene.count("warehouse", f"{_TICKS} AND finished_at IS NULL"), 60
    )
    retried = scene.count("warehouse", "inbox_messages WHERE attempts > 0")
    scene.notes.append(f"The bug met {retried} events, and the rollback applied them all.")
