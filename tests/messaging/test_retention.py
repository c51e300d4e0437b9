from orderflow.drills.load import Load
from shared.retention import purge_batch
from shared.testing.waiting import until

OLD = "now() - interval '2 hours'"


def test_only_rows_that_finished_long_ago_are_removed(harness):
    orders = harness("orders")
    for subject, column, moment in [
        ("pending", "available_at", OLD),
        ("failed", "failed_at", OLD),
        ("published", "published_at", OLD),
        ("discarded", "discarded_at", OLD),
        ("just published", "published_at", "now()"),
    ]:
        orders.sql(
            f"INSERT INTO outbox_messages (id, type, subject, payload, created_at, {column})"
            f" VALUES (uuidv7(), 't', %s, '1', {OLD}, {moment})",
            subject,
        )
    for state in ("waiting", "retrying", "failed", "processed", "ignored", "discarded"):
        orders.sql(
            "INSERT INTO inbox_messages (id, source, event_id, type, body, state, created_at, finished_at)"
            f" VALUES (uuidv7(), 's', 'e', 't', '', %s, {OLD}, CASE WHEN %s THEN {OLD} END)",
            state,
            state in ("processed", "ignored", "discarded"),
        )
    orders.call(lambda _: purge_batch(orders.database, 3600))
    assert [event.subject for event in orders.outbox()] == ["pending", "failed", "just published"]
    assert orders.inbox_states() == ["waiting", "retrying", "failed"]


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
