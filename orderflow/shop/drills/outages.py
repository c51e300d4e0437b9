"""Servers that are down, blocked, slow or silent."""

import time

from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.crashes import LEASED, PUBLISHED, warm_up
from orderflow.shop.drills.scene import SHORT_LEASE, WAREHOUSE, Scene, expect, order_body
from shared.outbox.backlog import RELAY_POLL_SECONDS
from shared.testing.deployment import Replica
from shared.testing.waiting import until

# A handler's five attempts take 15 s, which is the longest retry schedule.
LONG_OUTAGE_SECONDS = 17
QUEUE_AGE_SECONDS = 2


def let_queues_age() -> None:
    """A broker killed within a second of declaring a queue can lose it, and gives no sign of when it is safe."""
    time.sleep(QUEUE_AGE_SECONDS)


def await_oldest_age(orders: Replica, seconds: float) -> None:
    age = "outbox_oldest_unpublished_age_seconds"
    until(f"the oldest event to be {seconds} s old", lambda: (orders.metric(age) or 0) > seconds)


def expect_prompt_503(replica: Replica, method: str, path: str, body: object) -> None:
    # The contract's bound, not a measure of speed.
    response = replica.http.request(method, path, json=body, timeout=10)
    expect(
        response.status_code == 503 and "retry-after" in response.headers,
        f"a 503, not {response.status_code}",
    )


@drill()
def broker_outage(scene: Scene) -> None:
    """SIGKILL the broker for longer than any retry schedule, and start services meanwhile."""
    orders, warehouse = scene.start("orders", "warehouse")
    warm_up(scene, orders)
    let_queues_age()
    scene.servers.broker.process.kill()

    scene.place(orders, times=10)
    warehouse.stop()
    warehouse.start()
    [late] = scene.start("orders")
    scene.place(late, times=10)
    await_oldest_age(orders, LONG_OUTAGE_SECONDS)
    for replica in (orders, late, warehouse):
        expect(replica.answers("/readyz") and replica.answers("/healthz"), "the probes to stay 200")
    status = orders.get("/ops/status")
    expect(
        status["outbox"]["pending"] == 20 and not status["broker"]["connected"],
        f"20 pending events: {status}",
    )
    expect(orders.metric("outbox_publish_failures_total"), "the failures to be counted")

    scene.servers.broker.start()
    scene.settle()
    scene.expect_no_attempt_used()


@drill()
def broker_blocked(scene: Scene) -> None:
    """A memory alarm for longer than the lease, with a SIGTERM during it."""
    broker = scene.servers.broker
    leaving, staying = scene.start("orders", "orders")
    scene.place(leaving, times=10)
    scene.await_rows("orders", PUBLISHED, 10)

    broker.control("set_vm_memory_high_watermark", "absolute", "1")
    try:
        until("the alarm", lambda: "memory" in broker.control("eval", "rabbit_alarm:get_alarms()."))
        scene.place(leaving, times=10)
        scene.await_rows("orders", LEASED)
        scene.start("warehouse")
        scene.await_rows("warehouse", "reservations", 10)
        emptied = [WAREHOUSE.queue, "0"]
        until(
            "the acks",
            lambda: emptied in map(str.split, broker.control("list_queues", "name", "messages").splitlines()),
        )
        await_oldest_age(staying, 2 * SHORT_LEASE)
        expect(leaving.stop(seconds=15) == 0, "a clean exit within 15 s")
        scene.place(staying, times=10)
        expect(scene.count("orders", PUBLISHED) == 10, "nothing to be marked published during the alarm")
    finally:
        broker.control("set_vm_memory_high_watermark", "0.6")
    scene.settle()
    scene.expect_no_attempt_used()


@drill(slow=True)
def slow_confirm(scene: Scene) -> None:
    """Confirms take longer than the lease, with two relays."""
    network, broker_url = scene.broker_proxy()
    # The rival polls in either mode: a CDC standby would seldom look between a lease's end and the confirm.
    relays = [
        scene.spawn("orders", "relay", broker_url=broker_url),
        scene.spawn("orders", "relay", broker_url=broker_url, relay_mode="poll"),
    ]
    orders, _ = scene.spawn("orders", relay_mode="off"), scene.spawn("warehouse")
    warm_up(scene, orders.ready())
    for relay in relays:
        relay.ready()

    placed: list[str] = []

    def publish_and_count_takeovers(times: int) -> float:
        placed.extend(scene.place(orders, times=times))
        scene.await_rows("orders", PUBLISHED, len(scene.accepted))
        return sum(relay.metric("outbox_lease_takeovers_total") or 0 for relay in relays)

    network.answer_delay = SHORT_LEASE + RELAY_POLL_SECONDS + 0.5
    # One order at a time leaves the other relay free to take it over.
    until("a lease to run out", lambda: publish_and_count_takeovers(1))
    publish_and_count_takeovers(20)
    network.answer_delay = 0
    for relay in relays:
        relay.stop()
    scene.settle()
    expect(scene.logged("event duplicate") <= len(placed), "each relay to send each event at most once")


@drill()
def database_outage(scene: Scene) -> None:
    """The warehouse's database is down with 100 messages queued; then the order database."""
    (orders_network, orders_url), (warehouse_network, warehouse_url) = map(
        scene.database_proxy, ("orders", "warehouse")
    )
    orders, warehouse = (
        scene.spawn("orders", database_url=orders_url),
        scene.spawn("warehouse", database_url=warehouse_url),
    )
    warm_up(scene, orders.ready())

    warehouse_network.refusing = True
    warehouse_network.cut()
    scene.place(orders, times=100)
    until("the consumer to hand everything back", lambda: scene.servers.broker.depth(WAREHOUSE.queue) == 100)
    expect_prompt_503(warehouse, "PUT", "/stock/TEE", {"on_hand": 1})
    expect(not warehouse.answers("/readyz") and warehouse.answers("/healthz"), "it to be alive but not ready")
    expect(warehouse.metric("inbox_failed_messages") is None, "no healthy zero in the metrics")
    # Each task backs off by itself. Among so many attempts one has made five, and so paused for 0.75 s at least.
    attempts = 5 * len(warehouse.logged("started")[0]["tasks"])
    seen, started = warehouse_network.connections_seen, time.monotonic()
    until("more attempts to connect", lambda: warehouse_network.connections_seen >= seen + attempts)
    expect(time.monotonic() - started > 0.7, "a back-off between attempts to connect")

    orders_network.refusing = True
    orders_network.cut()
    warehouse_network.refusing = False
    scene.await_rows("warehouse", PUBLISHED, 101)
    expect_prompt_503(orders, "POST", "/orders", order_body())
    orders_network.refusing = False
    scene.settle()
    scene.expect_no_attempt_used()


@drill()
def dead_socket(scene: Scene) -> None:
    """Open connections to the databases, then to the broker, go silent while new ones work."""
    broker_network, broker_url = scene.broker_proxy()
    databases = {name: scene.database_proxy(name) for name in ("orders", "warehouse")}
    orders, _ = [scene.spawn(name, broker_url=broker_url, database_url=url) for name, (_, url) in databases.items()]
    warm_up(scene, orders.ready())

    for network, _ in databases.values():
        network.silence()
    # It may be given a silent connection or a new one, but it must be answered.
    response = orders.http.post("/orders", json=order_body(), timeout=10)
    expect(response.status_code in (201, 503), f"a 201 or 503, not {response.status_code}")
    scene.accepted += [response.json()["id"]] if response.is_success else []
    until("the silence to be noticed", lambda: response.is_error or orders.logged("interrupted"))
    until("the database to be back", lambda: orders.answers("/readyz"))
    warm_up(scene, orders)

    connections = broker_network.connections_seen
    broker_network.silence()
    warm_up(scene, orders)
    expect(broker_network.connections_seen >= connections + 4, "both relays and both consumers to reconnect")
    scene.settle()
    scene.expect_no_attempt_used()
