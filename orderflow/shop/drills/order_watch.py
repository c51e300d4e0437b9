"""Watches the order of events from outside the services: on the wire, and as each inbox applies them."""

import json

from orderflow.shop.drills.scene import ORDERS, WAREHOUSE, Scene, expect
from shared.broker.connection import BrokerConnection
from shared.topology import EXCHANGE

TAP = "drill.tap"

_APPLIED_TABLE = """
CREATE TABLE drill_applied (turn serial, transaction xid8 DEFAULT pg_current_xact_id(), subject text, sequence bigint);
CREATE INDEX ON drill_applied (subject)
"""
_RECORD_APPLIED = "INSERT INTO drill_applied (subject, sequence) VALUES (NEW.subject, NEW.sequence)"
# Within one transaction, inbox rows are written in any order, so there the effects tell: see _OVERTAKEN.
_MISAPPLIED = """
drill_applied AS later WHERE sequence > 1 AND NOT EXISTS (
    SELECT FROM drill_applied WHERE subject = later.subject AND sequence = later.sequence - 1
        AND (turn < later.turn OR transaction = later.transaction))
"""
_RECORD_STATUS = "INSERT INTO drill_statuses VALUES (NEW.id, OLD.status, NEW.status)"
# The trace that a second event leaves when its handler runs before that of the first.
_OVERTAKEN = {
    # Released or shipped, and never reserved.
    "orders": "drill_statuses WHERE before = 'created' AND after IN ('cancelled', 'shipped')",
    # Cancelled before it was known.
    "warehouse": "reservations WHERE lines = '[]'",
}


def open_tap(scene: Scene) -> None:
    """A durable queue that gets a copy of every event."""

    async def declare(broker: BrokerConnection) -> None:
        tap = await broker.channel.declare_queue(TAP, durable=True, arguments={"x-queue-type": "quorum"})
        await tap.bind(EXCHANGE, "#")

    scene.servers.broker.call(declare)
    scene.cleanup.callback(_delete_tap, scene)


def _delete_tap(scene: Scene) -> None:
    if scene.servers.broker.process.running:
        scene.servers.broker.process.resume()
        scene.servers.broker.delete_queues(TAP)


def start(scene: Scene) -> None:
    open_tap(scene)
    scene.sql("orders", "CREATE TABLE drill_statuses (id uuid, before text, after text)")
    scene.after_each("orders", "UPDATE ON orders", "OLD.status <> NEW.status", _RECORD_STATUS)
    for service in (ORDERS, WAREHOUSE):
        scene.sql(service.name, _APPLIED_TABLE)
        scene.after_each(service.name, "INSERT OR UPDATE ON inbox_messages", "NEW.state = 'processed'", _RECORD_APPLIED)


def status_changes(scene: Scene) -> list[tuple[str, str]]:
    """Each order's id, with each status to which it has changed."""
    return sorted(scene.sql("orders", "SELECT id::text, after FROM drill_statuses"))


def expect_order_kept(scene: Scene) -> None:
    """Call it once the scene has settled."""
    reached: dict[tuple[str, str], int] = {}
    early = 0
    for event in map(json.loads, scene.servers.broker.drain(TAP)):
        lane = (event["source"], event["subject"])
        early += event["aggregateseq"] > reached.get(lane, 0) + 1
        reached[lane] = max(reached.get(lane, 0), event["aggregateseq"])
    published = scene.observed().published
    expect(sum(reached.values()) == published, f"all {published} events on the wire, not {sum(reached.values())}")
    expect(not early, f"no event to be sent before its predecessor, but {early} were")

    applied = 0
    for service in (ORDERS, WAREHOUSE):
        applied += scene.count(service.name, "drill_applied")
        expect(
            not scene.count(service.name, _MISAPPLIED) and not scene.count(service.name, _OVERTAKEN[service.name]),
            f"{service.name} to apply no event before its predecessor",
        )
    expect(applied == published, f"each of the {published} events to be applied once, not {applied} in all")
    scene.notes.append(f"Of {published} events, none was lost, applied twice, or sent or applied out of order.")
