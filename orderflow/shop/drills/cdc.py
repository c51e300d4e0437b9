"""Faults of the change stream. These run in CDC mode whatever the option says."""

from collections.abc import Sequence

from orderflow.shop.drills import order_watch
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.crashes import PUBLISHED, warm_up
from orderflow.shop.drills.load import Load
from orderflow.shop.drills.scene import ORDERS, Scene, expect
from shared.testing.deployment import Replica
from shared.testing.postgres import query
from shared.testing.waiting import until

SLOTS = "pg_replication_slots WHERE database = current_database()"
# Shorter than the pause between an idle reader's sweeps, so only the stream can have found the row.
STREAMED_SECONDS = 10


def _insert_events(scene: Scene, count: int) -> None:
    """In one transaction, by plain SQL, with a type that the warehouse records and ignores."""
    scene.sql(
        "orders",
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload)"
        " SELECT gen_random_uuid(), 'order.noted.v1', gen_random_uuid(), 1, to_jsonb(n)"
        " FROM generate_series(1, %s) AS n",
        count,
    )


def _await_reader(replicas: Sequence[Replica]) -> Replica:
    def reader() -> Replica | None:
        gauges = [replica.metric("outbox_cdc_streaming") for replica in replicas]
        return replicas[gauges.index(1)] if gauges.count(1) == 1 else None

    return until("one replica to stream", reader)


def _expect_streamed(scene: Scene) -> None:
    _insert_events(scene, 1)
    pending = "outbox_messages WHERE state = 'pending'"
    until("a plain insert to be published", lambda: not scene.count("orders", pending), STREAMED_SECONDS)


@drill()
def cdc_crash(scene: Scene) -> None:
    """SIGKILL the relay in the middle of a 10,000-event transaction; more events while it is down."""
    relay = scene.spawn("orders", "relay", relay_mode="cdc")
    scene.start("orders", "warehouse", relay_mode="off")
    _await_reader([relay.ready()])
    with scene.gate("orders", "UPDATE OF published_at ON outbox_messages", when="NEW.payload = '5000'") as held_up:
        _insert_events(scene, 10_000)
        marker = held_up()
        scene.await_rows("orders", PUBLISHED)
        relay.kill()
        scene.await_backend_exit("orders", marker)
    done = scene.count("orders", PUBLISHED)
    expect(done < 10_000, "the kill to land before the last event")
    until("the slot to go with its reader", lambda: not scene.count("orders", SLOTS))

    _insert_events(scene, 100)
    relay.start()
    scene.await_rows("warehouse", "inbox_messages", 10_100)
    scene.settle()
    scene.notes.append(f"Killed after {done} events.")


@drill()
def cdc_stream_lost(scene: Scene) -> None:
    """The replication connection is ended; then PostgreSQL restarts."""
    relay = scene.spawn("orders", "relay", relay_mode="cdc")
    orders, _ = scene.spawn("orders", relay_mode="off"), scene.spawn("warehouse", relay_mode="cdc")
    _await_reader([relay.ready()])
    orders.ready()

    relay.pause()
    expect(
        scene.sql("orders", f"SELECT pg_terminate_backend(active_pid, 5000) FROM {SLOTS}") == [(True,)],
        "a stream to end",
    )
    missed = scene.place(orders, times=10)
    relay.resume()
    scene.await_status("reserved", missed)
    _await_reader([relay])
    _expect_streamed(scene)

    expect(scene.servers.postgres.stop() == 0, "the stream not to hold up a fast shutdown")
    relay.pause()
    scene.servers.postgres.start()
    _insert_events(scene, 10)
    relay.resume()
    _await_reader([relay])
    _expect_streamed(scene)
    scene.settle()


@drill()
def cdc_switch(scene: Scene) -> None:
    """From polling to CDC and back, with a backlog, old and new replicas running together."""
    order_watch.start(scene)
    orders, warehouse = scene.spawn("orders", relay_mode="off"), scene.spawn("warehouse")
    with Load(scene, [orders.ready()], [warehouse.ready()], per_second=80) as load:
        load.await_more(100)
        expect(not scene.count("orders", PUBLISHED), "a backlog")
        old = scene.spawn("orders", "relay", relay_mode="poll").ready()
        for mode in ("cdc", "poll"):
            new = scene.spawn("orders", "relay", relay_mode=mode).ready()
            load.await_more(50)
            old.stop()
            until(f"the {mode} relay to publish", lambda: new.logged("event published"))  # noqa: B023
            old = new
    scene.settle()
    expect(not scene.count("orders", SLOTS), "no slot once all are polling")
    order_watch.expect_order_kept(scene)


@drill()
def cdc_idle(scene: Scene) -> None:
    """No orders while another table writes 200 MB of log."""
    orders, _ = scene.start("orders", "warehouse", relay_mode="cdc")
    _await_reader([orders])
    [(before,)] = scene.sql("orders", "SELECT pg_current_wal_lsn()")
    # A vacuum would write the whole table to the log once more, at a time of its own choosing.
    noise = "CREATE TABLE noise WITH (autovacuum_enabled = false)"
    scene.sql("orders", f"{noise} AS SELECT repeat('x', 1000) FROM generate_series(1, 205000)")
    [(written,)] = scene.sql("orders", "SELECT pg_current_wal_lsn() - %s::pg_lsn", before)
    expect(written > 200e6, f"200 MB of log, not {written} bytes")

    def kept() -> int:
        # The server moves a slot's restart point only at a record such as a checkpoint writes.
        query(scene.servers.postgres.url(), "CHECKPOINT")
        return int(scene.sql("orders", f"SELECT pg_current_wal_lsn() - restart_lsn FROM {SLOTS}")[0][0])

    until("the slot to let go of the log", lambda: kept() < 1e6)
    # The log is the whole server's, so anything else that writes shows as lag for a moment.
    until("no lag in /ops/status", lambda: orders.get("/ops/status")["relay"]["lag_bytes"] < 1e6)
    expect(not orders.logged("interrupted"), "the same stream to have lasted throughout")
    warm_up(scene, orders)
    scene.settle()


@drill()
def cdc_standby(scene: Scene) -> None:
    """Two replicas in CDC mode; the reader is cut off from the broker, then killed."""
    network, url = scene.broker_proxy()
    reader = _await_reader(scene.start("orders", relay_mode="cdc", broker_url=url))
    other, _ = scene.start("orders", "warehouse", relay_mode="cdc")
    until("the other to stand by", lambda: other.get("/ops/status")["relay"]["stream"] == "standby")
    for replica in (reader, other):
        warm_up(scene, replica)
    network.refusing = True
    network.cut()
    scene.await_status("reserved", scene.place(reader))
    reader.kill()
    _await_reader([other])
    _expect_streamed(scene)
    warm_up(scene, other)
    scene.settle()


@drill()
def cdc_misconfigured(scene: Scene) -> None:
    """The role may not replicate; then wal_level is not logical."""
    postgres = scene.servers.postgres
    scene.spawn("warehouse", relay_mode="poll")

    def expect_advice(words: str) -> None:
        [orders] = scene.start("orders", relay_mode="cdc")
        advice = until("advice", lambda: orders.get("/ops/status")["relay"]["advice"])
        warm_up(scene, orders)
        expect(words in advice and len(orders.logged(words)) == 1, f"one message about {words}, not: {advice}")
        scene.settle()
        orders.stop()

    def restart_with(wal_level: str) -> None:
        postgres.stop()
        postgres.settings["wal_level"] = wal_level
        postgres.start()

    query(postgres.url(), f"ALTER ROLE {ORDERS.name} NOREPLICATION")
    scene.cleanup.callback(query, postgres.url(), f"ALTER ROLE {ORDERS.name} REPLICATION")
    expect_advice("ALTER ROLE orders REPLICATION")
    scene.cleanup.callback(restart_with, "logical")
    restart_with("replica")
    expect_advice("wal_level = logical")
