"""Servers that lose what they had confirmed, or would. The steps here are those of docs/runbook.md."""

from collections import Counter

from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.crashes import PUBLISHED
from orderflow.shop.drills.scene import ORDERS, PLENTY, WAREHOUSE, Scene, expect
from shared.testing.binaries import fetch_servers
from shared.testing.deployment import Replica
from shared.testing.postgres import Postgres
from shared.testing.rabbitmq import RabbitMQ
from shared.testing.waiting import until
from shared.values import now


@drill()
def broker_data_loss(scene: Scene) -> None:
    """A queue is purged with messages in it."""
    [orders] = scene.start("orders")
    since = now().isoformat()
    scene.place(orders, times=10)
    scene.await_rows("orders", PUBLISHED, 10)
    scene.servers.broker.purge(WAREHOUSE.queue)
    lost = {event_id for (event_id,) in scene.sql("orders", "SELECT id::text FROM outbox_messages")}
    scene.start("warehouse")
    scene.await_status("reserved", scene.place(orders, times=5))

    named = {difference.event_id for difference in scene.audit(grace=1) if difference.kind == "event-missing"}
    expect(named == lost, f"the audit to name the 10 lost events, not {len(named)}")
    expect(orders.post("/ops/outbox/replay", {"since": since}) == {"count": 15}, "15 events to be replayed")
    scene.await_duplicates(5)
    scene.settle()


def _copy_database(scene: Scene, replica: Replica, source: str, target: str) -> None:
    replica.stop()
    postgres = scene.servers.postgres
    postgres.copy_database(source, target, owner=replica.service.name)
    replica.start()


def _expect_named(scene: Scene, **counts: int) -> None:
    named = Counter(difference.kind.replace("-", "_") for difference in scene.audit())
    expect(named == counts, f"the audit to name {counts}, not {dict(named)}")


@drill()
def restore(scene: Scene) -> None:
    """The warehouse's database goes back to an earlier backup; then the order database."""
    orders, warehouse = scene.start("orders", "warehouse")
    shipped, cancelled, shipped_later = scene.place(orders, times=3)
    scene.settle()

    since = {"since": now().isoformat()}
    _copy_database(scene, warehouse, WAREHOUSE.name, "backup")
    scene.place(orders, times=3)
    orders.post(f"/orders/{cancelled}/cancel")
    warehouse.post(f"/reservations/{shipped}/ship")
    scene.settle()
    _copy_database(scene, warehouse, "backup", WAREHOUSE.name)
    _expect_named(scene, event_missing=4, reservation_missing=3, status_mismatch=2)
    orders.post("/ops/outbox/replay", since)
    warehouse.post(f"/reservations/{shipped}/ship")
    # The warehouse answers again, with new ids at sequences that the order service has already seen.
    scene.await_rows("orders", "inbox_messages WHERE state = 'failed'", 5)
    expect(orders.post("/ops/inbox/retry", {}) == {"count": 5}, "the 5 new answers to be kept for a retry")
    scene.settle()

    since = {"since": now().isoformat()}
    _copy_database(scene, orders, ORDERS.name, "backup")
    [forgotten] = scene.place(orders)
    warehouse.post(f"/reservations/{shipped_later}/ship")
    scene.settle()
    _copy_database(scene, orders, "backup", ORDERS.name)
    scene.accepted.remove(forgotten)
    _expect_named(scene, event_missing=2, order_missing=1, status_mismatch=1)
    warehouse.post(f"/reservations/{forgotten}/release")
    warehouse.post("/ops/outbox/replay", since)
    for _ in ("confirmed", "released"):
        [orphan] = until("an event for the lost order", lambda: orders.get("/ops/inbox", state="failed")["items"])
        expect(orphan["subject"] == forgotten, "only the lost order's events to fail")
        orders.post(f"/ops/inbox/{orphan['id']}/discard")
    scene.place(orders)
    scene.settle()


@drill(slow=True)
def old_servers(scene: Scene) -> None:
    """RabbitMQ 3.13, which would drop good messages, until it is replaced; CDC on PostgreSQL 14."""
    servers, programs = scene.servers, fetch_servers(postgresql="14", rabbitmq="3.13")
    old_broker = RabbitMQ(servers.folder / "old-rabbitmq", servers.broker.password, "old", programs=programs)
    servers.postgres = Postgres(servers.folder / "old-postgres", servers.postgres.password, programs=programs)
    for server in (old_broker, servers.postgres):
        scene.cleanup.callback(server.stop)
        server.start()
    for service in (ORDERS, WAREHOUSE):
        servers.migrate(service, service.name)
    scene.stock(MUG=PLENTY)
    orders, warehouse = scene.start("orders", "warehouse", broker_url=old_broker.url())

    scene.place(orders, times=10)
    until("several attempts", lambda: (orders.metric("outbox_publish_failures_total") or 0) >= 4)
    for replica in (orders, warehouse):
        tasks = sorted(entry["task"] for entry in replica.logged("interrupted") if "4.0 or later" in entry["error"])
        expect(tasks == ["consumer", "relay"], f"each task to name the least RabbitMQ once, not {tasks}")
    expect(not scene.count("orders", PUBLISHED), "every event to stay pending")
    expect(not old_broker.control("list_queues", "name", "--no-table-headers").strip(), "no queue to be declared")

    for replica in (orders, warehouse):
        replica.stop()
    orders, _ = scene.start("orders", "warehouse", relay_mode="cdc")
    scene.settle()
    scene.expect_no_attempt_used()
    expect(len(orders.logged("PostgreSQL 15 or later")) == 1, "one line that names the least PostgreSQL for CDC")
