"""Messages that are bad, repeated or early."""

from typing import Any

from aio_pika import Message
from pamqp.commands import Basic

from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.crashes import PUBLISHED
from orderflow.shop.drills.scene import PLENTY, WAREHOUSE, Scene, expect
from shared.ids import new_id
from shared.testing.deployment import Replica
from shared.testing.waiting import until

_BROKER_LIMIT_BYTES = 16 * 1024 * 1024


def _intercept(scene: Scene, events: int) -> list[bytes]:
    """Takes what the order service has published out of the warehouse's queue, in order."""
    scene.await_rows("orders", PUBLISHED, events)
    return scene.servers.broker.drain(WAREHOUSE.queue)


def _failed(replica: Replica, box: str) -> Any:
    return until(f"a failed row in the {box}", lambda: replica.get(f"/ops/{box}", state="failed")["items"])


def _place_cursed_among_good(scene: Scene) -> tuple[Replica, list[str], str]:
    scene.stock(CURSED=PLENTY)
    [orders] = scene.start("orders")
    good = scene.place(orders, times=10)
    [bad] = scene.place(orders, "CURSED")
    return orders, good + scene.place(orders, times=10), bad


@drill()
def poison(scene: Scene) -> None:
    """The handler always raises for one order, in a batch of good ones."""
    orders, good, bad = _place_cursed_among_good(scene)
    orders.post(f"/orders/{bad}/cancel")
    scene.await_rows("orders", PUBLISHED, 22)

    curse = "IF NEW.lines::text ~ 'CURSED' THEN RAISE 'this order is cursed'; END IF;"
    with scene.trigger("warehouse", "INSERT ON reservations", curse):
        [warehouse] = scene.start("warehouse", handler_attempts=3)
        scene.await_status("reserved", good)
        [failed] = _failed(warehouse, "inbox")
    expect(failed["subject"] == bad and "cursed" in failed["last_error"], "that order to be kept with its error")
    expect(warehouse.get("/ops/status")["inbox"]["waiting"] == 1, "its cancel to wait behind it")

    warehouse.post(f"/ops/inbox/{failed['id']}/retry")
    scene.await_status("cancelled", [bad])
    scene.settle()


@drill()
def deadly_message(scene: Scene) -> None:
    """The warehouse is killed whenever its handler reaches one order, in a batch of good ones."""
    _, good, bad = _place_cursed_among_good(scene)
    scene.await_rows("orders", PUBLISHED, 21)

    with scene.gate("warehouse", "INSERT ON reservations", "NEW.lines::text ~ 'CURSED'"):
        warehouse, deaths = scene.spawn("warehouse", handler_attempts=2), []

        def kill_at_the_gate() -> int:
            for (pid,) in scene.sql(
                "warehouse", "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
            ):
                warehouse.kill()
                scene.await_backend_exit("warehouse", pid)
                deaths.append(pid)
                # Saves waiting out the leases, which crash-before-ack does.
                scene.sql(
                    "warehouse", "UPDATE inbox_messages SET next_attempt_at = now() WHERE lease_token IS NOT NULL"
                )
                warehouse.spawn()
            return scene.count("warehouse", "inbox_messages WHERE state = 'failed'")

        until("it to be failed", kill_at_the_gate, 120)
        scene.await_status("reserved", good)
    [failed] = _failed(warehouse.ready(), "inbox")
    expect(failed["subject"] == bad and "died" in failed["last_error"], f"that order to be kept as deadly: {failed}")
    expect(scene.count("warehouse", "inbox_messages WHERE attempts > 0") == 1, "no other order to use an attempt")
    scene.notes.append(f"It was failed after {len(deaths)} deaths.")

    warehouse.post(f"/ops/inbox/{failed['id']}/retry")
    scene.settle()


@drill()
def oversize(scene: Scene) -> None:
    """One event above the broker's size limit, among 50."""
    orders, _ = scene.spawn("orders", relay_mode="off"), scene.spawn("warehouse")
    scene.place(orders.ready(), times=25)
    scene.sql(
        "orders",
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload)"
        " VALUES (%s, 'order.noted.v1', 'huge', 1, jsonb_build_object('note', repeat('x', %s)))",
        new_id(),
        _BROKER_LIMIT_BYTES,
    )
    scene.place(orders, times=24)
    scene.spawn("orders", "relay")
    scene.await_status("reserved", scene.accepted)
    [failed] = _failed(orders, "outbox")
    expect(
        failed["subject"] == "huge" and "too large" in failed["last_error"],
        "that one alone to fail, for its size",
    )
    orders.post(f"/ops/outbox/{failed['id']}/discard")
    scene.settle()


class _BrokenProperties(Basic.Properties):
    def marshal(self) -> bytes:
        return super().marshal().replace(b"????", b"\xff\xfe\xfd\xfc")


class _BrokenMessage(Message):
    @property
    def properties(self) -> Basic.Properties:
        return _BrokenProperties(message_id="????", delivery_mode=2)


@drill()
def undecodable(scene: Scene) -> None:
    """A message whose id is not UTF-8, which the AMQP client cannot parse, among good ones."""
    broker = scene.servers.broker
    [orders] = scene.start("orders")
    scene.place(orders, times=10)
    scene.await_rows("orders", PUBLISHED, 10)

    broker.put(WAREHOUSE.queue, _BrokenMessage(b"broken"))
    scene.place(orders, times=10)
    scene.await_rows("orders", PUBLISHED, 20)
    [warehouse] = scene.start("warehouse")
    scene.await_status("reserved", scene.accepted)
    [letter] = until("a dead letter", lambda: warehouse.get("/ops/dead-letters")["items"])
    expect(
        letter["body"] == "broken" and "decoded" in letter["error"],
        f"that one alone to be dead-lettered: {letter}",
    )
    until("it to be back after the look", lambda: broker.depth(WAREHOUSE.dead_letter_queue) == 1)
    broker.purge(WAREHOUSE.dead_letter_queue)
    scene.settle()


@drill()
def duplicates(scene: Scene) -> None:
    """20 copies of one event at once, to two warehouse replicas."""
    [orders] = scene.start("orders")
    scene.place(orders)
    [event] = _intercept(scene, 1)
    replicas = scene.start("warehouse", "warehouse")
    scene.await_consumers("warehouse", 2)
    scene.servers.broker.publish("order.created.v1", [event] * 20)
    scene.await_duplicates(19)
    expect(all(replica.logged("event duplicate") for replica in replicas), "both replicas to get copies")
    scene.settle()
    expect(scene.sql("warehouse", "SELECT reserved FROM stock") == [(1,)], "one unit to be reserved")


@drill()
def reorder(scene: Scene) -> None:
    """A cancel arrives before its order; then 30 such pairs at once, on two replicas."""
    broker = scene.servers.broker
    [orders] = scene.start("orders")
    for order_id in scene.place(orders, times=31):
        orders.post(f"/orders/{order_id}/cancel")
    events = _intercept(scene, 62)
    pairs = [[event for event in events if order_id.encode() in event] for order_id in scene.accepted]
    expect(all(b"order.created" in created for created, _ in pairs), "the relay to have sent each pair in order")
    scene.start("warehouse", "warehouse")
    scene.await_consumers("warehouse", 2)

    (created, cancel), *others = pairs
    broker.publish("order.cancel_requested.v1", [cancel])
    scene.await_rows("warehouse", "inbox_messages WHERE state = 'waiting'")
    expect(not scene.count("warehouse", "reservations"), "the early cancel to have no effect yet")
    broker.publish("order.created.v1", [created])
    broker.publish("order.any", [event for pair in others for event in reversed(pair)])

    scene.await_status("cancelled", scene.accepted)
    scene.settle()
    confirmed = scene.count("warehouse", "outbox_messages WHERE type = 'reservation.confirmed.v1' AND sequence = 1")
    expect(confirmed == len(pairs), "each order to be reserved first and released second")
    expect(scene.sql("warehouse", "SELECT reserved FROM stock") == [(0,)], "nothing to stay reserved")
