import json

from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from orderflow.drills.crashes import PUBLISHED, warm_up
from orderflow.drills.scene import WAREHOUSE
from shared.testing.waiting import until
from tests.support import insert_event


def test_message_is_a_persistent_cloud_event_with_the_rows_id(scene):
    [order_id] = scene.place(scene.start("orders")[0])
    scene.await_rows("orders", PUBLISHED)
    message = scene.servers.broker.call(lambda link: link.channel.basic_get(WAREHOUSE.queue, no_ack=True))
    event, properties = JSONFormat().read(CloudEvent, message.body), message.header.properties
    assert (
        [(event.get_id(),)] == [(properties.message_id,)] == scene.sql("orders", "SELECT id::text FROM outbox_messages")
    )
    assert (event.get_source(), event.get_subject(), event.get_extension("aggregateseq")) == ("/orders", order_id, 1)
    assert event.get_type() == message.routing_key == "order.created.v1"
    assert event.get_data()["lines"] == [{"sku": "MUG", "quantity": 1, "unit_price_minor": 500}]
    assert (properties.delivery_mode, properties.content_type) == (2, "application/cloudevents+json")


def test_row_is_not_marked_while_the_broker_has_not_confirmed(scene):
    scene.stock(MUG=10)
    network, url = scene.broker_proxy()
    orders, _ = scene.spawn("orders", broker_url=url), scene.spawn("warehouse")
    warm_up(scene, orders.ready())
    scene.await_rows("orders", PUBLISHED)
    network.holding_requests = True
    scene.place(orders)
    scene.await_rows("orders", "outbox_messages WHERE lease_token IS NOT NULL OR published_at IS NOT NULL", 2)
    network.refusing = True
    network.cut()
    until("the relay to give up", lambda: any(each["task"] == "relay" for each in orders.logged("interrupted")))
    assert scene.count("orders", PUBLISHED) == 1
    network.refusing = network.holding_requests = False
    scene.settle()


def test_nacked_events_stay_pending_and_flow_when_the_queue_has_room(scene):
    scene.stock(MUG=100)
    broker = scene.servers.broker
    broker.control("set_policy", "small", f"^{WAREHOUSE.queue}$", '{"max-length": 1}')
    scene.cleanup.callback(broker.control, "clear_policy", "small")
    [orders] = scene.start("orders")
    until("a nack", lambda: scene.place(orders) and scene.count("orders", "outbox_messages WHERE last_error ~ 'nack'"))
    scene.start("warehouse")
    scene.settle()
    scene.expect_no_attempt_used()


def test_rows_of_other_writers_go_out_in_order_through_three_relays(deployment):
    deployment.sql(
        "orders",
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload) SELECT gen_random_uuid(), 'order.noted.v1',"
        " subject, sequence, '{}' FROM generate_series(1, 20) AS subject, generate_series(30, 1, -1) AS sequence",
    )
    insert_event(deployment, "1", None)
    insert_event(deployment, "1", None, kind="nobody.listens.v1")
    for _ in range(3):
        deployment.spawn("orders", "relay")
    until("all to be published", lambda: deployment.count("orders", PUBLISHED) == 602)
    sent = {}
    for event in map(json.loads, deployment.servers.broker.drain(WAREHOUSE.queue)):
        sent.setdefault(event["subject"] if "aggregateseq" in event else "none", []).append(event.get("aggregateseq"))
    assert sent == {"none": [None]} | {str(subject): list(range(1, 31)) for subject in range(1, 21)}


def test_event_whose_transaction_commits_late_is_not_skipped(scene):
    [orders] = scene.start("orders")
    with scene.connect("orders") as slow:
        slow.execute(
            "INSERT INTO outbox_messages (id, type, subject, sequence, payload)"
            " VALUES (uuidv7(), 'order.noted.v1', '0', 1, '{}')"
        )
        scene.place(orders)
        scene.await_rows("orders", PUBLISHED, 1)
    scene.await_rows("orders", PUBLISHED, 2)
    assert scene.servers.broker.depth(WAREHOUSE.queue) == 2
