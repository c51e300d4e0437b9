"""Processes that die, freeze or restart at the worst moment."""

from concurrent.futures import ThreadPoolExecutor

from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.load import Load
from orderflow.shop.drills.scene import PLENTY, Scene, expect
from shared.testing.deployment import Replica
from shared.testing.ports import is_listening
from shared.testing.waiting import until

PUBLISHED = "outbox_messages WHERE published_at IS NOT NULL"
PROCESSED = "inbox_messages WHERE state = 'processed'"
LEASED = "outbox_messages WHERE lease_token IS NOT NULL"


def warm_up(scene: Scene, orders: Replica) -> None:
    """One whole order, which shows that every connection is up before the fault."""
    placed = scene.place(orders)
    scene.await_status("reserved", placed)
    # A marker can come after the answer, and the fault is not meant for this order.
    for name in ("orders", "warehouse"):
        scene.await_rows(name, f"{PUBLISHED} AND subject = '{placed[0]}'")


@drill()
def crash_after_commit(scene: Scene) -> None:
    """SIGKILL the order service after the commit, before any publish."""
    network, broker_url = scene.broker_proxy()
    network.holding_requests = True
    orders, warehouse = scene.spawn("orders", broker_url=broker_url), scene.spawn("warehouse")
    placed = scene.place(orders.ready())
    orders.kill()
    warehouse.ready()
    expect(scene.count("orders", "outbox_messages WHERE published_at IS NULL") == 1, "one unpublished event")
    expect(not scene.count("warehouse", "inbox_messages"), "nothing to have reached the warehouse")

    network.cut()
    network.holding_requests = False
    orders.start()
    scene.await_status("reserved", placed)
    scene.settle()


@drill()
def crash_before_marker(scene: Scene) -> None:
    """SIGKILL the order service after the broker's confirm, before the row is marked."""
    orders, _ = scene.start("orders", "warehouse")
    scene.await_consumers("warehouse")
    with scene.gate("orders", "UPDATE OF published_at ON outbox_messages") as held_up:
        scene.place(orders)
        marker = held_up()
        orders.kill()
        scene.await_backend_exit("orders", marker)
    scene.await_rows("warehouse", "reservations")
    expect(not scene.count("orders", PUBLISHED), "the event to be delivered but not marked")

    orders.start()
    scene.await_duplicates()
    scene.settle()


@drill()
def crash_before_ack(scene: Scene) -> None:
    """SIGKILL the warehouse after it has stored an event, before the ack; then in the middle of a handler."""
    network, broker_url = scene.broker_proxy()
    orders, warehouse = scene.spawn("orders"), scene.spawn("warehouse", broker_url=broker_url)
    warm_up(scene, orders.ready())

    network.holding_requests = True
    scene.place(orders)
    scene.await_rows("warehouse", PROCESSED, 2)
    warehouse.kill()
    network.cut()
    network.holding_requests = False
    warehouse.start()
    until("the redelivery", lambda: warehouse.logged("event duplicate"))

    with scene.gate("warehouse", "INSERT ON outbox_messages") as held_up:
        scene.place(orders)
        transaction = held_up()
        warehouse.kill()
        scene.await_backend_exit("warehouse", transaction)
    for table in ("reservations", PROCESSED, "outbox_messages"):
        expect(scene.count("warehouse", table) == 2, f"the interrupted transaction to leave nothing in {table}")
    warehouse.start()
    scene.settle()


@drill()
def lease_expiry(scene: Scene) -> None:
    """SIGSTOP a relay that holds a claim; another takes over; the first resumes."""
    network, broker_url = scene.broker_proxy()
    first = scene.spawn("orders", "relay", broker_url=broker_url)
    orders, _ = scene.spawn("orders", relay_mode="off"), scene.spawn("warehouse")
    warm_up(scene, orders.ready())

    network.holding_requests = True
    [order_id] = scene.place(orders)
    scene.await_rows("orders", LEASED)
    first.pause()
    scene.sql("orders", "SELECT 1 FROM outbox_messages FOR UPDATE NOWAIT")
    second = scene.spawn("orders", "relay").ready()
    scene.await_status("reserved", [order_id])
    expect(second.metric("outbox_lease_takeovers_total") == 1, "the second relay to take the lease over")
    orders.post(f"/orders/{order_id}/cancel")
    scene.await_status("cancelled", [order_id])
    scene.await_rows("orders", PUBLISHED, 3)

    rows = "SELECT * FROM outbox_messages ORDER BY id"
    before = scene.sql("orders", rows)
    network.holding_requests = False
    first.resume()
    until("the late write", lambda: len(first.logged("event published")) == 2 or first.logged("interrupted"))
    expect(scene.sql("orders", rows) == before, "the first relay's late write to change nothing")
    scene.settle()


@drill()
def frozen_replica(scene: Scene) -> None:
    """SIGSTOP a warehouse replica in mid-transaction; then hold one stock row locked."""
    scene.stock(TEE=PLENTY)
    orders, frozen = scene.start("orders", "warehouse")
    warm_up(scene, orders)
    # It is frozen while it waits for the stock row, and so gets the lock and keeps it.
    with scene.connect("warehouse") as holder:
        holder.execute("SELECT FROM stock WHERE sku = 'MUG' FOR UPDATE")
        placed = scene.place(orders, "MUG")
        scene.await_rows("warehouse", "pg_locks WHERE NOT granted")
        frozen.pause()
    scene.await_rows("warehouse", "pg_stat_activity WHERE state = 'idle in transaction'")
    scene.start("warehouse")
    scene.await_status("reserved", scene.place(orders, "TEE", times=10) + scene.place(orders, "MUG", times=3) + placed)
    frozen.resume()

    with scene.connect("warehouse") as holder:
        holder.execute("SELECT FROM stock WHERE sku = 'MUG' FOR UPDATE")
        blocked = scene.place(orders, "MUG", times=5)
        scene.await_status("reserved", scene.place(orders, "TEE", times=20))
        scene.await_rows("warehouse", "inbox_messages WHERE state = 'retrying'", len(blocked))
    scene.settle()
    scene.expect_no_attempt_used()


@drill()
def rolling_restart(scene: Scene) -> None:
    """SIGTERM each replica in turn, under load."""
    # A lease that was waited out rather than handed back would outlast the drill.
    replicas = scene.start("orders", "orders", "warehouse", "warehouse", relay_lease_seconds=600)
    with ThreadPoolExecutor() as pool:
        with scene.gate("orders", "INSERT ON orders") as held_up:
            in_flight = pool.submit(scene.place, replicas[0])
            held_up()
            stopping = pool.submit(replicas[0].stop)
            until("the port to close", lambda: not is_listening(replicas[0].port))
        expect(in_flight.result() and stopping.result() == 0, "the request in flight to get its 201")
    replicas[0].start()

    with Load(scene, replicas[:2], replicas[2:], per_second=60) as load:
        for replica in replicas:
            load.await_more(30)
            expect(replica.stop(seconds=15) == 0, "a clean exit within 15 s")
            replica.start()
    scene.settle()
    scene.expect_no_attempt_used()
