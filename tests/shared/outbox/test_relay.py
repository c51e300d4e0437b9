import json

import psycopg
import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from orderflow.proxy import Proxy
from shared.testing.waiting import until
from tests.shared.lab import RECEIVER, SENDER
from tests.shared.producing import NOTES
from tests.shared.producing import producer as producer
from tests.support import insert_event

PUBLISHED = "outbox_messages WHERE state = 'published'"


def write(sender, name):
    return sender.post(f"/notebooks/{name}", {"name": name})


def await_published(deployment, count):
    until(f"{count} events to be published", lambda: deployment.count("sender", PUBLISHED) == count)


def test_message_is_a_persistent_cloud_event_with_the_rows_id(producer):
    producer.write("a", "note", "note")
    producer.relay()
    ids = producer.sql("SELECT id::text FROM outbox_messages ORDER BY sequence")
    for sequence, (row_id,) in enumerate(ids, start=1):
        message = producer.broker.take(NOTES.queue)
        event = JSONFormat().read(CloudEvent, message.body)
        assert event.get_id() == message.message_id == row_id
        assert (event.get_source(), event.get_subject(), event.get_data()) == ("/sender", "a", {})
        assert event.get_extension("aggregateseq") == sequence
        assert event.get_type() == message.routing_key == "note.x.v1"
        assert (message.delivery_mode, message.content_type) == (2, "application/cloudevents+json")
    assert isinstance(event.get_extension("aggregateafter"), str)


def test_row_is_not_marked_while_the_broker_has_not_confirmed(deployment):
    broker = deployment.servers.broker
    with Proxy(broker.port) as network:
        [sender] = deployment.start("sender", broker_url=broker.url(network.port))
        write(sender, "a")
        await_published(deployment, 1)
        network.holding_requests = True
        write(sender, "b")
        claimed = "outbox_messages WHERE lease_token IS NOT NULL OR published_at IS NOT NULL"
        until("the claim", lambda: deployment.count("sender", claimed) == 2)
        network.refusing = True
        network.cut()
        until("the relay to give up", lambda: any(each["task"] == "relay" for each in sender.logged("interrupted")))
        assert deployment.count("sender", PUBLISHED) == 1
        network.refusing = network.holding_requests = False
        await_published(deployment, 2)
    assert [json.loads(body)["subject"] for body in broker.drain(RECEIVER.queue)] == ["a", "b"]


@pytest.mark.slow
def test_nacked_events_stay_pending_and_flow_when_the_queue_has_room(deployment, request):
    broker = deployment.servers.broker
    broker.control("set_policy", "small", f"^{RECEIVER.queue}$", '{"max-length": 1}')
    request.addfinalizer(lambda: broker.control("clear_policy", "small"))
    [sender] = deployment.start("sender")
    names = []

    def nacked():
        names.append(write(sender, f"n{len(names)}")["name"])
        return deployment.count("sender", "outbox_messages WHERE last_error ~ 'nack' AND state = 'pending'")

    until("a nack", nacked)
    deployment.start("receiver")
    await_published(deployment, len(names))
    until("every effect", lambda: deployment.count("receiver", "effects") == len(names))


def test_rows_of_other_writers_go_out_in_order_through_three_relays(deployment):
    deployment.sql(
        "sender",
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload) SELECT gen_random_uuid(), 'note.x.v1',"
        " subject, sequence, '{}' FROM generate_series(1, 20) AS subject, generate_series(30, 1, -1) AS sequence",
    )
    for kind in ("note.x.v1", "nobody.listens.v1"):
        insert_event(deployment, "1", None, kind=kind, service="sender")
    for _ in range(3):
        deployment.spawn("sender", "relay")
    await_published(deployment, 602)
    sent = {}
    for event in map(json.loads, deployment.servers.broker.drain(RECEIVER.queue)):
        sent.setdefault(event["subject"] if "aggregateseq" in event else "none", []).append(event.get("aggregateseq"))
    assert sent == {"none": [None]} | {str(subject): list(range(1, 31)) for subject in range(1, 21)}


def test_event_whose_transaction_commits_late_is_not_skipped(deployment):
    [sender] = deployment.start("sender")
    with psycopg.connect(deployment.servers.database_url(SENDER)) as slow:
        slow.execute(
            "INSERT INTO outbox_messages (id, type, subject, sequence, payload)"
            " VALUES (gen_random_uuid(), 'note.x.v1', '0', 1, '{}')"
        )
        write(sender, "a")
        await_published(deployment, 1)
    await_published(deployment, 2)
    assert deployment.servers.broker.depth(RECEIVER.queue) == 2


def test_large_events_do_not_wait_for_the_next_poll(producer, monkeypatch):
    for pause in ("RELAY_POLL", "RELAY_STREAMING_SWEEP"):
        monkeypatch.setattr(f"shared.outbox.backlog.{pause}_SECONDS", 3600)
    producer.sql(
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload) SELECT gen_random_uuid(),"
        " 'nobody.listens.v1', n, 1, to_jsonb(repeat('x', 1000000)) FROM generate_series(1, 30) AS n"
    )
    producer.relay()
    assert producer.sql("SELECT DISTINCT state FROM outbox_messages") == [("published",)]
