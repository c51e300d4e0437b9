"""Several processes after the same thing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from orderflow.shop.drills import order_watch
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.scene import ORDERS, Scene, expect
from shared.testing.waiting import until


@drill()
def oversell(scene: Scene) -> None:
    """50 orders for 10 units, with two SKUs listed in opposite orders, on two replicas."""
    scene.stock(MUG=10, TEE=10)
    orders, *replicas = scene.start("orders", "warehouse", "warehouse")
    scene.await_consumers("warehouse", 2)
    # Each transaction lingers between reading the stock and writing it, so that the two replicas overlap.
    with (
        scene.trigger("warehouse", "INSERT ON reservations", "PERFORM pg_sleep(0.02);"),
        ThreadPoolExecutor(10) as pool,
    ):
        list(pool.map(lambda skus: scene.place(orders, *skus), [("MUG", "TEE"), ("TEE", "MUG")] * 25))
        scene.settle()
    expect(all(replica.logged("event processed") for replica in replicas), "both replicas to take part")
    statuses = dict(scene.sql("orders", "SELECT status, count(*) FROM orders GROUP BY 1"))
    expect(statuses == {"reserved": 10, "rejected": 40}, f"10 reserved and 40 rejected, not {statuses}")
    scene.expect_no_attempt_used()


@drill()
def cancel_or_ship(scene: Scene) -> None:
    """Cancel and ship race for each of 40 orders."""
    order_watch.start(scene)
    orders, warehouse = scene.start("orders", "warehouse")
    placed = scene.place(orders, times=42)
    scene.await_status("reserved", placed)
    ship_wins, cancel_wins, *contested = placed

    def ship(order_id: str) -> int:
        return warehouse.http.post(f"/reservations/{order_id}/ship").status_code

    def cancel(order_id: str) -> int:
        return orders.http.post(f"/orders/{order_id}/cancel").status_code

    # Each side is made to win once while the other is already under way.
    with scene.gate("orders", "UPDATE OF lease_token ON outbox_messages"):
        expect((cancel(ship_wins), ship(ship_wins)) == (202, 200), "a ship to beat a cancel that is on its way")
    cancel(cancel_wins)
    scene.await_rows("warehouse", "reservations WHERE status = 'released'")
    expect(ship(cancel_wins) == 409, "a ship to be refused after a cancel")

    with ThreadPoolExecutor(8) as pool:
        races = {order_id: (pool.submit(cancel, order_id), pool.submit(ship, order_id)) for order_id in contested}
    shipped = [
        ship_wins,
        *(order_id for order_id, (_, shipping) in races.items() if shipping.result() == 200),
    ]
    scene.await_status("shipped", shipped)
    scene.await_status("cancelled", [order_id for order_id in placed if order_id not in shipped])
    scene.settle()
    order_watch.expect_order_kept(scene)
    scene.notes.append(f"{len(shipped)} shipped and {len(placed) - len(shipped)} cancelled.")


@drill()
def migrate_race(scene: Scene) -> None:
    """Four `migrate` at once on an empty database."""
    scene.servers.postgres.drop_database(ORDERS.name)
    scene.servers.postgres.ensure_database(ORDERS.name, owner=ORDERS.name)
    environment = scene.environment | scene.variables("orders")

    def migrate(number: int) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "orderflow", "migrate", "orders"]
        named = environment | {"PGAPPNAME": f"migrate {number}"}
        return subprocess.run(command, env=named, cwd=scene.logs, capture_output=True, text=True, timeout=90)

    with ThreadPoolExecutor(4) as pool, scene.connect("orders") as starter:
        # An uncommitted table of the same name holds them all at the starting line.
        starter.execute("CREATE TABLE alembic_version ()")
        runs = [pool.submit(migrate, number) for number in range(4)]
        connected = "SELECT DISTINCT application_name FROM pg_stat_activity WHERE application_name ~ '^migrate'"
        until("all four to be under way", lambda: len(scene.sql("orders", connected)) == 4)
        starter.rollback()
    errors = [run.result().stderr for run in runs if run.result().returncode]
    expect(not errors, f"all to exit 0: {errors}")

    scene.place(scene.start("orders", "warehouse")[0])
    scene.settle()
