"""What a large backlog of jobs does to other work: webhooks to a dead receiver, and expiries that come all at once."""

import time

from orderflow.shop.bench.crowd import shop
from orderflow.shop.bench.orders import customer_token, median_milliseconds
from orderflow.shop.bench.stand import Stand
from orderflow.shop.bench.workload import SKUS
from orderflow.shop.drills.scene import order_body
from orderflow.shop.drills.shop import Shop
from shared.testing.deployment import Replica
from shared.testing.ports import free_port
from shared.testing.waiting import until

TURN_SECONDS = 3
# Ample for a replica to see that a type has been paused or resumed.
SWITCH_SECONDS = 2
WEBHOOK, EXPIRY = "tell_shop.v1", "expire_reservation.v1"

_OLD_WEBHOOKS = f"""
INSERT INTO worker_jobs (id, type, payload, state, attempts, run_at)
SELECT uuidv7(), '{WEBHOOK}', jsonb_build_object('order_id', uuidv7(), 'body', '{{}}'), 'retrying', 1, now()
FROM generate_series(1, %s)
"""
_DUE_RESERVATIONS = f"""
WITH held AS (
    INSERT INTO reservations (order_id, status, lines, event_count)
    SELECT uuidv7(), 'reserved', '[{{"sku": "HOT", "quantity": 1}}]', 1 FROM generate_series(1, %s) RETURNING order_id
), counted AS (INSERT INTO stock SELECT 'HOT', count(*), count(*) FROM held)
INSERT INTO worker_jobs (id, type, subject, payload, run_at)
SELECT uuidv7(), '{EXPIRY}', order_id, jsonb_build_object('order_id', order_id), now() FROM held
"""


def _switch(replica: Replica, action: str, job_type: str) -> None:
    replica.post(f"/ops/jobs/{action}", {"type": job_type})
    time.sleep(SWITCH_SECONDS)


def _dead_receiver(stand: Stand) -> None:
    """Nothing listens on the receiver's port at first, which is the quickest way for a call to fail."""
    port, count = free_port(), stand.many // 10
    orders, warehouse = stand.spawn("orders", **Shop.settings_for(port)), stand.spawn("warehouse")
    stand.sql("orders", _OLD_WEBHOOKS, count)
    warehouse.ready()

    def trip(action: str) -> float:
        _switch(orders.ready(), action, WEBHOOK)
        return median_milliseconds(orders.port, customer_token(stand), waiting=True)

    calm = stand.row("webhooks paused", "ms")
    strained = stand.row(f"an order, {count:,} webhooks failing", "ms", calm)
    stand.compare({calm: lambda: trip("pause"), strained: lambda: trip("resume")})

    def fresh_webhook() -> float:
        started, order_id = time.perf_counter(), orders.post("/orders", order_body(SKUS[0]))["id"].encode()
        until("its webhook", lambda: any(order_id in call.body for call in receiver.calls), 600)
        return time.perf_counter() - started

    _switch(orders, "resume", WEBHOOK)
    with Shop(port) as receiver:
        stand.compare({stand.row("a new webhook, receiver back", "s"): fresh_webhook})
    for replica in (orders, warehouse):
        replica.stop()


def _expiries(stand: Stand) -> None:
    count = stand.many // 5
    orders, warehouse = stand.start("orders", "warehouse", relay_mode="off", consumer_enabled=False)
    for replica, job_type in ((orders, WEBHOOK), (warehouse, EXPIRY)):
        _switch(replica, "pause", job_type)
    stand.sql("warehouse", _DUE_RESERVATIONS, count)

    def sample() -> tuple[int, float]:
        return stand.sql("warehouse", "SELECT reserved FROM stock WHERE sku = 'HOT'")[0][0], time.perf_counter()

    def expire() -> float:
        _switch(warehouse, "resume", EXPIRY)
        before, started = sample()
        time.sleep(TURN_SECONDS)
        after, ended = sample()
        _switch(warehouse, "pause", EXPIRY)
        return (before - after) / (ended - started)

    def place(orders_to_place: int = stand.share(16)) -> float:
        return shop([orders.port], customer_token(stand), orders_to_place).per_second(0, orders_to_place)

    placing = stand.row("orders placed", "orders/s")
    expiring = stand.row(f"{count:,} expiries of one SKU", "orders/s", placing)
    stand.compare({placing: place, expiring: expire})


def backlogs(stand: Stand) -> None:
    stand.stock_up()
    _dead_receiver(stand)
    _expiries(stand)
