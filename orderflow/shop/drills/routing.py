"""Queues and bindings that are missing or wrong."""

from orderflow.shop.drills import order_watch
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.crashes import PUBLISHED, warm_up
from orderflow.shop.drills.scene import WAREHOUSE, Scene, expect
from shared.testing.waiting import until
from shared.topology import EXCHANGE


@drill()
def unroutable(scene: Scene) -> None:
    """Orders before the warehouse has ever run, beside a catch-all queue; then its binding is removed."""
    broker = scene.servers.broker
    order_watch.open_tap(scene)
    [orders] = scene.start("orders")
    scene.place(orders, times=10)
    scene.await_rows("orders", PUBLISHED, 10)
    expect(broker.depth(WAREHOUSE.queue) == 10, "the warehouse's queue to have all 10 events")

    broker.on_queue(WAREHOUSE.queue, lambda queue: queue.unbind(EXCHANGE, "order.#"))
    broker.publish("order.probe", [b"{}"])
    expect(broker.depth(WAREHOUSE.queue) == 10, "the binding to be gone")
    scene.place(orders, times=10)
    scene.await_rows("orders", PUBLISHED, 20)
    expect(broker.depth(WAREHOUSE.queue) == 20, "the warehouse's queue to have all 20 events")
    scene.start("warehouse")
    scene.settle()


@drill()
def queue_deleted(scene: Scene) -> None:
    """The empty queue is deleted under a running consumer."""
    orders, warehouse = scene.start("orders", "warehouse")
    warm_up(scene, orders)
    scene.servers.broker.delete_queues(WAREHOUSE.queue)
    until("the consumer to notice", lambda: warehouse.logged("interrupted"))
    scene.await_consumers("warehouse")
    scene.place(orders, times=10)
    scene.settle()


@drill()
def queue_mismatch(scene: Scene) -> None:
    """The warehouse's queue already exists with other arguments."""
    broker = scene.servers.broker
    broker.call(lambda connection: connection.channel.declare_queue(WAREHOUSE.queue, durable=True))
    orders, warehouse = scene.start("orders", "warehouse")
    scene.place(orders, times=10)
    until("several attempts", lambda: (orders.metric("outbox_publish_failures_total") or 0) >= 4)
    for replica in (orders, warehouse):
        errors = [entry["error"] for entry in replica.logged("interrupted")]
        expect(
            len(errors) == 1 and WAREHOUSE.queue in errors[0] and "inequivalent arg" in errors[0],
            f"one message that names the queue and the difference, not {errors}",
        )
    expect(
        scene.count("orders", "outbox_messages WHERE state = 'pending'") == 10,
        "all 10 events to stay pending",
    )
    broker.delete_queues(WAREHOUSE.queue)
    scene.settle()
    scene.expect_no_attempt_used()
