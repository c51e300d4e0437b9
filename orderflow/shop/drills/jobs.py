"""Jobs whose worker dies or freezes, and timers that race with people."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

from orderflow.shop.drills import order_watch
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.scene import Scene, expect
from orderflow.shop.drills.shop import Shop, status
from shared.testing.waiting import until

# The drill makes each timer due at the moment that it needs.
NEVER = 3600
EXPIRED = "orders WHERE status = 'cancelled' AND reason = 'expired'"
_QUEUED_FOR_A_ROW = "pg_locks WHERE NOT granted AND locktype IN ('transactionid', 'tuple')"


def _make_due(scene: Scene, *order_ids: str) -> None:
    statement = "UPDATE worker_jobs SET run_at = now() WHERE payload ->> 'order_id' = ANY (%s)"
    scene.sql("warehouse", statement, list(order_ids))


def _expect_expired_once(scene: Scene, shop: Shop, order_id: str) -> None:
    scene.await_rows("orders", EXPIRED)
    scene.await_jobs()
    scene.settle()
    expect(shop.messages() == [(order_id, "cancelled"), (order_id, "reserved")], f"two messages: {shop.messages()}")
    first, *others = (call for call in shop.calls if call.order["status"] == "reserved")
    expect([(each.id, each.body) for each in others] == [(first.id, first.body)], "the first message twice, alike")
    expect(scene.sql("warehouse", "SELECT reserved FROM stock") == [(0,)], "the unit to come back once")


@drill()
def job_crash(scene: Scene) -> None:
    """SIGKILL between a webhook's call and its commit, and between an expiry's writes and its commit."""
    shop = scene.cleanup.enter_context(Shop())
    orders, warehouse = scene.start("orders", "warehouse", reservation_seconds=NEVER, **shop.settings)
    completion = ("UPDATE ON worker_jobs", "NEW.state = 'done'")
    with scene.gate("orders", *completion) as held_up:
        [order_id] = scene.place(orders)
        backend = held_up()
        orders.kill()
        scene.await_backend_exit("orders", backend)
    expect(len(shop.calls) == 1, "the shop to have been called before the kill")
    with scene.gate("warehouse", *completion) as held_up:
        _make_due(scene, order_id)
        backend = held_up()
        warehouse.kill()
        scene.await_backend_exit("warehouse", backend)
    expect(scene.count("warehouse", "reservations WHERE status = 'reserved'"), "the killed expiry to leave nothing")
    orders.spawn()
    warehouse.spawn()
    _expect_expired_once(scene, shop, order_id)


@drill()
def frozen_worker(scene: Scene) -> None:
    """Workers freeze in a webhook's call and in an expiry, and wake after others have done their jobs."""
    shop, woken = scene.cleanup.enter_context(Shop()), threading.Event()
    settings = {"reservation_seconds": NEVER, **shop.settings}
    orders, warehouse = frozen = scene.start("orders", "warehouse", **settings)

    def fail_late(request: BaseHTTPRequestHandler) -> None:
        woken.wait(120)
        status(500)(request)

    shop.answer = fail_late
    [order_id] = scene.place(orders)
    until("the first call", lambda: shop.calls)
    orders.pause()
    shop.answer = status(204)
    with scene.connect("warehouse") as holder:
        # The expiry gets the reservation's lock, and then this one, which a frozen process cannot give back.
        holder.execute("SELECT FROM stock FOR UPDATE")
        _make_due(scene, order_id)
        scene.await_rows("warehouse", _QUEUED_FOR_A_ROW)
        warehouse.pause()
    scene.start("orders", "warehouse", **settings)
    scene.await_rows("warehouse", "reservations WHERE reason = 'expired'")
    scene.await_rows("orders", "worker_jobs WHERE state = 'done'")

    finished = "SELECT id, state, attempts, finished_at FROM worker_jobs WHERE state = 'done'"
    before = {name: set(scene.sql(name, finished)) for name in ("orders", "warehouse")}
    woken.set()
    for replica in frozen:
        replica.resume()
        # Shutting down waits for the calls under way, so by then they have done whatever harm they can.
        replica.stop()
    for name, rows in before.items():
        expect(rows and rows <= set(scene.sql(name, finished)), f"the woken {name} to leave finished jobs alone")
    _expect_expired_once(scene, shop, order_id)


@drill()
def expiry_race(scene: Scene) -> None:
    """Expiry, cancel and ship race for each of 40 orders."""
    order_watch.start(scene)
    orders, warehouse = scene.start("orders", "warehouse", reservation_seconds=NEVER)
    placed = scene.place(orders, times=43)
    scene.await_status("reserved", placed)
    expiry_wins, ship_wins, cancel_wins, *contested = placed

    def ship(order_id: str) -> int:
        while (code := warehouse.http.post(f"/reservations/{order_id}/ship").status_code) == 503:
            pass
        return code

    def cancel(order_id: str) -> int:
        return orders.http.post(f"/orders/{order_id}/cancel").status_code

    with ThreadPoolExecutor(16) as pool:
        # Each of the three is made to win once, while another already waits for its lock.
        with scene.gate("warehouse", "UPDATE ON reservations") as held_up:
            _make_due(scene, expiry_wins)
            held_up()
            late = pool.submit(ship, expiry_wins)
            scene.await_rows("warehouse", _QUEUED_FOR_A_ROW)
        expect(late.result() == 409, "a ship to be refused after the expiry")
        for order_id, act in ((ship_wins, ship), (cancel_wins, cancel)):
            # With its key changed, the timer cannot be stopped, and only the lock decides.
            scene.sql("warehouse", "UPDATE worker_jobs SET key = key || '!' WHERE key = %s", f"expire-{order_id}")
            with scene.gate("warehouse", "UPDATE ON reservations") as held_up:
                early = pool.submit(act, order_id)
                held_up()
                _make_due(scene, order_id)
                scene.await_rows("warehouse", _QUEUED_FOR_A_ROW)
            expect(early.result() in (200, 202), f"the {act.__name__} to be accepted")

        dice, ships = random.Random(scene.options.seed), {}
        with scene.trigger("warehouse", "UPDATE ON reservations", "PERFORM pg_sleep(0.01);"):
            _make_due(scene, *contested)
            for order_id in dice.sample(contested, len(contested)):
                pool.submit(cancel, order_id)
                time.sleep(dice.uniform(0, 0.04))
                ships[order_id] = pool.submit(ship, order_id)
            shipped = [ship_wins, *(order_id for order_id, answer in ships.items() if answer.result() == 200)]

    scene.await_status("shipped", shipped)
    scene.await_status("cancelled", [order_id for order_id in placed if order_id not in shipped])
    scene.await_jobs()
    scene.settle()
    order_watch.expect_order_kept(scene)
    ends = dict(scene.sql("orders", "SELECT id::text, coalesce(reason, status) FROM orders"))
    expect((ends[expiry_wins], ends[cancel_wins]) == ("expired", "cancelled"), "each winner to give its own reason")
    expect(not scene.count("warehouse", "reservations WHERE event_count <> 2"), "one ending for each reservation")
    scene.notes.append(", ".join(f"{count} {end}" for end, count in sorted(Counter(ends.values()).items())) + ".")
