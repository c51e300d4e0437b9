"""More clients than a replica can serve, and a database that only reads."""

import asyncio
import json
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote

import psutil

from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.crowd import Crowd
from orderflow.shop.drills.scene import ORDERS, WAREHOUSE, Scene, expect, order_body
from shared.testing import postgres
from shared.testing.deployment import Replica
from shared.testing.waiting import until

CLIENTS = 1000
MIB = 2**20
# As in deploy/kubernetes.
MEMORY_LIMIT = 512 * MIB


def _start(scene: Scene) -> Replica:
    # With the usual lease, a duplicate means that the relay failed, not that the machine is slow.
    orders, _ = scene.start("orders", "warehouse", relay_lease_seconds=30)
    scene.await_status("reserved", scene.place(orders))
    return orders


async def _watch(orders: Replica, *work: Awaitable[object], relay_seconds: float = 5) -> int:
    """Checks the probes and metrics until the work is done. Returns the replica's greatest memory."""
    working, process, memory = asyncio.gather(*work), psutil.Process(orders.pid), 0

    def check() -> None:
        expect(orders.answers("/healthz") and orders.answers("/readyz"), "a busy replica to pass its probes")
        expect(orders.metric("database_up") == 1, "the metrics to show the database as up")
        age = orders.metric("outbox_oldest_unpublished_age_seconds") or 0
        expect(age < relay_seconds, f"no event to wait {relay_seconds} s for the relay, but one has for {age:.1f}")

    try:
        while not working.done():
            checking = asyncio.gather(asyncio.to_thread(check), asyncio.sleep(0.5))
            while not checking.done():
                memory = max(memory, process.memory_info().rss)
                await asyncio.wait([checking], timeout=0.02)
            checking.result()
    finally:
        working.cancel()
        with suppress(asyncio.CancelledError):
            await working
    return memory


@drill()
def overload(scene: Scene) -> None:
    """1,000 clients post orders to one replica at once, and obey `Retry-After`."""
    orders = _start(scene)
    crowd = Crowd(orders, scene.accepted)
    asyncio.run(_watch(orders, crowd.order(CLIENTS, each=3)))
    expect(crowd.slowest < 10, f"every answer within 10 s, but one took {crowd.slowest:.1f}")
    scene.settle()
    expect(not scene.logged("event duplicate"), "no event to be sent twice")
    scene.notes.append(f"{crowd.refusals} refusals; the slowest answer took {crowd.slowest:.1f} s")


@drill(slow=True)
def memory_pressure(scene: Scene) -> None:
    """The same overload, with 1,000 waiting calls, 400 stalled uploads, and full pages that are read or left unread."""
    orders = _start(scene)
    wide = order_body(*["MUG"] * 500)
    scene.accepted += [orders.post("/orders", wide)["id"] for _ in range(200)]
    scene.settle()
    [(newest,)] = scene.sql("orders", "SELECT max(created_at) FROM orders")
    pages = f"/orders?limit=500&created_before={quote(newest.isoformat())}"
    large = "INSERT INTO outbox_messages (id, type, subject, payload, published_at)"
    rows = "SELECT gen_random_uuid(), 'order.noted.v1', 'large', %s, now() FROM generate_series(1, 50)"
    scene.sql("orders", f"{large} {rows}", json.dumps({"note": "x" * 1_000_000}))
    # With the warehouse frozen, every waiting call waits to its end.
    scene.replicas[1].pause()
    [undecided] = scene.place(orders)
    crowd = Crowd(orders, scene.accepted)
    memory = asyncio.run(
        _watch(
            orders,
            crowd.order(CLIENTS, each=3),
            crowd.read(CLIENTS, f"/orders/{undecided}", "Prefer: wait=30"),
            crowd.stall_uploads(400),
            crowd.read(16, pages),
            crowd.leave_unread(100, "/ops/outbox?limit=500&subject=large"),
            # Building 16 full pages keeps the process's one thread from everything else for seconds.
            relay_seconds=30,
        )
    )
    scene.replicas[1].resume()
    scene.sql("orders", "DELETE FROM outbox_messages WHERE subject = 'large'")  # They were never sent.
    expect(memory < MEMORY_LIMIT, f"the replica to stay within 512 MiB, but it took {memory // MIB}")
    scene.settle()
    scene.notes.append(f"{memory // MIB} MiB at most; {crowd.refusals} refusals")


@contextmanager
def _old_primary_only_reads(scene: Scene) -> Iterator[None]:
    try:
        _administer(scene, "ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
        yield
    finally:
        _administer(scene, "ALTER SYSTEM RESET default_transaction_read_only", "SELECT pg_reload_conf()")


def _administer(scene: Scene, *statements: str) -> None:
    for statement in statements:
        postgres.query(f"{scene.servers.postgres.url()}?options=-cdefault_transaction_read_only%3Doff", statement)


@drill()
def read_only_failover(scene: Scene) -> None:
    """The database turns read-only; then new connections reach a writer, while those already open still only read."""
    orders = _start(scene)
    crowd = Crowd(orders, scene.accepted)
    asyncio.run(crowd.order(16, each=2))  # Fills the pool.
    scene.settle()
    with _old_primary_only_reads(scene):
        until("the replica not to be ready", lambda: orders.http.get("/readyz").status_code == 503)
        expect(orders.http.post("/orders", json=order_body()).status_code == 503, "an order to get 503")
        expect(orders.answers("/healthz") and orders.answers("/orders"), "the replica to live, and to read")
        # A database's own setting is read on connecting, and so passes over the connections that are open.
        for service in (ORDERS, WAREHOUSE):
            _administer(scene, f"ALTER DATABASE {service.name} SET default_transaction_read_only = off")
        until("the replica to be ready again", lambda: orders.answers("/readyz"))
        asyncio.run(crowd.order(16, each=2))
        scene.settle()
    scene.expect_no_attempt_used()
