"""Large events and long pile-ups cost no more memory or work than one batch."""

import asyncio
from uuid import UUID

import psutil
import psycopg

from orderflow.drills.crashes import warm_up
from shared.contracts.services import SERVICES
from shared.events import MAX_BATCH_BYTES
from shared.ids import new_id
from shared.inbox import processor, store
from shared.inbox.messages import Message
from shared.outbox import backlog
from shared.outbox.relay import Relay
from shared.settings import RelaySettings
from shared.testing.harness import cloud_event
from shared.testing.waiting import until
from tests.support import order_created

LARGE = "x" * 1_000_000


def noted(subject, sequence, **attributes):
    return cloud_event(order_created(UUID(int=0)), subject, sequence, type="order.noted.v1", **attributes)


def loaded_beside(service, message):
    snapshot = service.call(lambda session: store.lock(session, [Message.parse(message)], window=50))
    return [stored for stored, _ in snapshot.loaded]


def test_large_waiting_events_are_read_a_batch_at_a_time(harness):
    warehouse = harness("warehouse")
    for sequence in range(2, 22):
        warehouse.deliver(noted("one", sequence, padding=LARGE))
    assert 0 < sum(len(each.body or "") for each in loaded_beside(warehouse, noted("one", 1))) <= MAX_BATCH_BYTES
    warehouse.deliver(noted("one", 1))
    assert warehouse.inbox_states() == ["ignored"] * 21


def test_many_ids_at_one_sequence_are_not_all_read_again(harness):
    warehouse = harness("warehouse")
    warehouse.deliver(*(noted("one", 1) for _ in range(300)))
    assert warehouse.inbox_states() == ["ignored"] + ["failed"] * 299
    assert len(loaded_beside(warehouse, noted("one", 1))) <= 51


def test_orders_for_a_locked_sku_do_not_each_wait_for_it(harness, servers, monkeypatch):
    warehouse = harness("warehouse")
    warehouse.sql("INSERT INTO stock VALUES ('HOT', 1000, 0), ('MUG', 1, 0)")
    waits, open_session = [], warehouse.database.session
    monkeypatch.setattr(warehouse.database, "session", lambda wait: waits.append(wait) or open_session(wait))
    monkeypatch.setattr(processor, "PARK_SECONDS", 3600)
    orders = [order_created(new_id(), HOT=1) for _ in range(150)] + [order_created(new_id())]
    with psycopg.connect(servers.database_url(SERVICES["warehouse"])) as holder:
        holder.execute("SELECT FROM stock WHERE sku = 'HOT' FOR UPDATE")
        warehouse.deliver(*(cloud_event(order, order.order_id) for order in orders))
    assert warehouse.inbox_states() == ["retrying"] * 150 + ["processed"]
    assert sum(waits) < 4


def test_consumer_that_is_held_up_leaves_large_events_at_the_broker(scene):
    scene.stock(MUG=10)
    orders, warehouse = scene.start("orders", "warehouse")
    warm_up(scene, orders)
    memory = psutil.Process(warehouse.pid).memory_info
    before = memory().rss
    warehouse.pause()
    for _ in range(6):
        scene.servers.broker.publish("order.noted.v1", [noted(new_id(), 1, padding=LARGE) for _ in range(25)])
    warehouse.resume()
    sizes = []
    until("all to be stored", lambda: sizes.append(memory().rss) or scene.count("warehouse", "inbox_messages") > 150)
    # Reading ahead would cost the 150 MB that were sent, and more. Working on one batch costs a third of that.
    assert max(sizes) - before < 100e6


async def relay_all(relay, database):
    stop = asyncio.Event()
    running = asyncio.create_task(relay.run(stop))
    try:
        async with asyncio.timeout(30):
            while await database.query("SELECT 1 FROM outbox_messages WHERE state = 'pending' LIMIT 1"):
                assert not running.done()
    finally:
        stop.set()
        await running


def test_large_events_do_not_wait_for_the_next_poll(deployment, harness, monkeypatch):
    for pause in ("POLL_SECONDS", "STREAMING_SWEEP_SECONDS"):
        monkeypatch.setattr(backlog, pause, 3600)
    orders = harness("orders")
    orders.sql(
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload)"
        " SELECT uuidv7(), 'nobody.listens.v1', n, 1, to_jsonb(%s::text) FROM generate_series(1, 30) AS n",
        LARGE,
    )
    settings = RelaySettings(database_url="postgres://", broker_url=deployment.servers.broker.url())
    orders.call(lambda _: relay_all(Relay(SERVICES["orders"], settings, orders.database), orders.database))
    assert orders.sql("SELECT DISTINCT state FROM outbox_messages") == [("published",)]
