"""A subscriber that joins a running system."""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime

from orderflow.shop.drills import newcomer
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.load import SKUS, Load
from orderflow.shop.drills.newcomer import NAME, Start
from orderflow.shop.drills.scene import Scene, expect
from shared.testing.deployment import Replica
from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE
from shared.values import now

OLD_ORDERS = 10
ORDERS_A_STEP = 20
PER_SECOND = 30


def _announce(scene: Scene, starts: Start) -> Replica:
    """Starts an order replica that lists the newcomer, beside one that does not, as in a rolling deployment."""
    scene.services = newcomer.beside(map(replace, scene.services), starts)
    scene.environment[SERVICES_VARIABLE] = f"{newcomer.__name__}.services:{starts}"
    service = scene.services[NAME]
    scene.servers.reset_database(service)
    scene.cleanup.callback(scene.servers.broker.delete_queues, service.queue, service.dead_letter_queue)
    return scene.start("orders")[0]


def _place_old_orders(scene: Scene, orders: Replica, load: Load) -> list[str]:
    old = scene.place(orders, SKUS[0], times=OLD_ORDERS)
    load.await_more(ORDERS_A_STEP)
    scene.await_status("reserved", old)
    return old


def _cancel_old_orders(scene: Scene, orders: Replica, old: list[str], state: str) -> None:
    """Their cancels come to that state in the newcomer's inbox."""
    for order_id in old:
        orders.post(f"/orders/{order_id}/cancel")
    cancels = "inbox_messages WHERE state = %s AND sequence = 2 AND subject = ANY (%s)"
    until(f"old orders' cancels to be {state}", lambda: scene.count(NAME, cancels, state, old) == len(old))


def _cause_redelivery(scene: Scene, orders: Replica, frozen: Replica) -> None:
    """The broker goes on dealing to a frozen replica, so the other meets cancels ahead of their orders."""
    until("both replicas to consume", lambda: scene.servers.broker.consumers(frozen.service.queue) == 2)
    frozen.pause()
    placed = scene.place(orders, SKUS[0], times=OLD_ORDERS)
    for order_id in placed[::-1]:
        orders.post(f"/orders/{order_id}/cancel")
    scene.await_status("cancelled", placed)
    frozen.kill()
    frozen.start()


def _expect_noted(scene: Scene, none_before: datetime, all_from: datetime) -> None:
    """Every event from some moment between the two is noted once and in order, and none is left waiting."""
    scene.settle()
    events = scene.sql("orders", "SELECT id::text, subject, created_at FROM outbox_messages ORDER BY created_at")
    finished = "inbox_messages WHERE state IN ('processed', 'ignored')"
    until("the newcomer to finish every event", lambda: scene.count(NAME, finished) == len(events))
    noted = [event_id for (event_id,) in scene.sql(NAME, "SELECT event_id FROM noted ORDER BY turn")]
    due = events[len(events) - len(noted) :]
    expect(sorted(noted) == sorted(event[0] for event in due), "each event since its start to be noted once")
    expect(all(time >= none_before for *_, time in due), "nothing from before its start to be noted")
    expect(all(time < all_from for *_, time in events[: -len(due)]), "nothing since its start to be passed over")
    turns = defaultdict(list)
    for event_id, subject, _ in due:
        turns[subject].append(noted.index(event_id))
    expect(all(each == sorted(each) for each in turns.values()), "each order's events to be noted in order")
    expect(not scene.count(NAME, "inbox_messages WHERE attempts > 0"), "no attempt to be used")
    scene.notes.append(f"The newcomer applied {len(noted)} of {len(events)} events.")


@drill()
def join_now(scene: Scene) -> None:
    """Two replicas of a subscriber that starts "now" join under load, and one dies; then history is replayed."""
    began = now()
    orders, warehouse = scene.start("orders", "warehouse")
    with Load(scene, [orders], [warehouse], PER_SECOND) as load:
        old = _place_old_orders(scene, orders, load)
        # This binds the queue, so the newcomer also finds events in it from before its time.
        informed = _announce(scene, "now")
        old += _place_old_orders(scene, informed, load)
        before = now()
        replicas = scene.start(NAME, NAME)
        joined = now()
        _cancel_old_orders(scene, orders, old, "processed")
        _cause_redelivery(scene, orders, replicas[0])
        informed.post("/ops/outbox/replay", {"since": began.isoformat()})
        load.await_more(ORDERS_A_STEP)
    _expect_noted(scene, none_before=before, all_from=joined)


@drill()
def join_beginning(scene: Scene) -> None:
    """Two replicas of a subscriber join under load, and one dies; history is replayed to it alone."""
    began = now()
    orders, warehouse = scene.start("orders", "warehouse")
    with Load(scene, [orders], [warehouse], PER_SECOND) as load:
        old = _place_old_orders(scene, orders, load)
        informed = _announce(scene, "beginning")
        replicas = scene.start(NAME, NAME)
        _cancel_old_orders(scene, orders, old, "waiting")
        _cause_redelivery(scene, orders, replicas[0])
        seen_twice = len(warehouse.logged("event duplicate"))
        replayed = informed.post("/ops/outbox/replay", {"since": began.isoformat(), "to": NAME})["count"]
        load.await_more(ORDERS_A_STEP)
    _expect_noted(scene, none_before=began, all_from=began)
    # A lease that runs out on a busy machine repeats a few events, but not the history.
    again = len(warehouse.logged("event duplicate")) - seen_twice
    expect(again < replayed / 2, f"the warehouse to be spared the replay, but it got {again} of {replayed}")
