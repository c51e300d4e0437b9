import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from aio_pika import Message

from shared.ops.letters import MAX_ROUND
from shared.testing.waiting import until
from tests.shared.lab import RECEIVER, Note, note
from tests.support import bearer, problem

QUEUE = RECEIVER.dead_letter_queue


def look(replica, **query):
    return [letter["body"] for letter in replica.get("/ops/dead-letters", **query)["items"]]


def kill(pair, count):
    bodies = [f"not json {number}" for number in range(count)]
    pair.kill_letters(*(body.encode() for body in bodies))
    return bodies


@contextmanager
def policy(pair, definition):
    pair.servers.broker.control("set_policy", "strict", f"^{QUEUE}$", json.dumps(definition), "--apply-to", "queues")
    try:
        yield
    finally:
        pair.servers.broker.control("clear_policy", "strict")


@pytest.mark.slow
def test_no_delivery_limit_is_used_up_by_looking_even_under_a_memory_alarm(pair):
    bodies = kill(pair, 3)
    first = pair.receiver.get("/ops/dead-letters")
    assert all(letter["message_id"] and letter["dead_at"] for letter in first["items"])
    with policy(pair, {"delivery-limit": 2}):
        for _ in range(6):
            assert pair.receiver.get("/ops/dead-letters") == first
        with pair.memory_alarm():
            until("the alarm", lambda: pair.receiver.metric("broker_blocked") == 1)
            assert pair.receiver.get("/ops/status")["broker"]["connected"]
            for _ in range(4):
                assert problem(pair.receiver.http.get("/ops/dead-letters"), 503)["type"] == "/problems/broker-blocked"
        until("the alarm to end", lambda: pair.receiver.metric("broker_blocked") == 0)
        assert look(pair.receiver) == bodies


def test_looks_at_once_on_two_replicas_each_see_the_whole_list(pair):
    bodies = kill(pair, 25)
    [second] = pair.start("receiver", consumer_enabled=False)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(look, [pair.receiver, second] * 3)) == [bodies] * 6
    second.kill()


def test_cursor_reaches_every_letter_of_a_short_queue_and_of_a_long_one(pair):
    for count, limit in ((5, 2), (MAX_ROUND + 10, 200)):
        pair.purge()
        bodies, seen, page = kill(pair, count), [], {"next_cursor": ""}
        while page["next_cursor"] is not None:
            page = pair.receiver.get("/ops/dead-letters", limit=limit, cursor=page["next_cursor"])
            seen += [letter["body"] for letter in page["items"]]
        assert (sorted(seen), page["total"], pair.dead()) == (sorted(bodies), count, count)


def test_look_keeps_the_publishers_headers_and_sends_no_copy_elsewhere(pair):
    letter = Message(b"?", app_id="culprit", headers={"origin": "batch 7", "CC": ["sender.events.dead"]})
    pair.servers.broker.put(QUEUE, letter)
    assert look(pair.receiver) == look(pair.receiver) == ["?"]
    kept = pair.servers.broker.take(QUEUE)
    assert (kept.app_id, kept.headers["origin"], kept.delivery_mode) == ("culprit", "batch 7", 2)
    assert pair.servers.broker.drain("sender.events.dead") == [b"?"]


def test_requeue_applies_what_can_be_stored_and_the_rest_comes_back(pair):
    bodies = kill(pair, 1)
    pair.servers.broker.put(QUEUE, Message(note("good")))
    assert pair.receiver.post("/ops/dead-letters/requeue") == {"count": 2}
    pair.await_rows("receiver", "effects")
    until("the other to come back", lambda: look(pair.receiver) == bodies)


@pytest.mark.slow
def test_what_a_full_queue_refuses_to_take_back_is_held_by_the_broker(pair):
    broker = pair.servers.broker

    def stored():
        listed = json.loads(broker.control("list_queues", "name", "messages", "--formatter=json"))
        return sum(queue["messages"] for queue in listed if queue["name"].startswith(RECEIVER.queue))

    kill(pair, 5)
    with policy(pair, {"delivery-limit": 1, "max-length": 2, "overflow": "reject-publish"}):
        for _ in range(6):
            look(pair.receiver)
        # The broker's counts lag, so ten more letters show that they are from after the looks.
        broker.publish(Note.type, [b"?"] * 10)
        until("all to be counted", lambda: stored() >= 15, 20)
    # The broker would offer the held ones again minutes from now, in some other test.
    broker.delete_queues(RECEIVER.queue)


def test_discard_drops_only_the_letters_that_an_operator_was_shown(pair):
    receiver, bodies = pair.receiver, kill(pair, 4)
    receiver.http.get("/ops/dead-letters", headers=bearer(pair.token("receiver", "v", "ops:read"))).raise_for_status()
    assert receiver.post("/ops/dead-letters/discard") == {"count": 0}
    _, second, _ = receiver.get("/ops/dead-letters", limit=3)["items"]
    pair.kill_letters(b"late")
    assert receiver.post("/ops/dead-letters/discard", {"message_ids": []}) == {"count": 0}
    assert receiver.post("/ops/dead-letters/discard", {"message_ids": [second["message_id"]]}) == {"count": 1}
    assert receiver.post("/ops/dead-letters/discard") == {"count": 2}
    assert look(receiver) == [bodies[3], "late"]
