"""The consumer as a real process: messages that are bad, large, slow or deadly."""

import json

import psutil
import psycopg
import pytest

from shared.broker import queues
from shared.testing.waiting import until
from tests.shared.lab import RECEIVER, note


def publish(deployment, *messages):
    deployment.servers.broker.call(lambda connection: queues.declare(connection, RECEIVER))
    deployment.servers.broker.publish("note.any", messages)


def count(deployment, state):
    return deployment.count("receiver", "inbox_messages WHERE state = %s", state)


def await_effects(deployment, number):
    until(f"{number} effects", lambda: deployment.count("receiver", "effects") >= number)
    assert deployment.sql("receiver", "SELECT count(*), count(DISTINCT name) FROM effects") == [(number, number)]


@pytest.mark.slow
def test_message_that_kills_the_process_ends_failed_and_no_other_uses_an_attempt(deployment):
    good = [note(f"good-{number}") for number in range(20)]
    publish(deployment, *good[:10], note("deadly", "kill_the_process"), *good[10:])
    receiver, deaths = deployment.spawn("receiver", handler_attempts=2), []

    def supervise():
        if not receiver.running:
            deaths.append(receiver.pid)
            # Saves waiting out the leases.
            deployment.sql(
                "receiver", "UPDATE inbox_messages SET next_attempt_at = now() WHERE lease_token IS NOT NULL"
            )
            receiver.spawn()
        return count(deployment, "failed") and count(deployment, "processed") == 20

    until("all to be settled", supervise, 120)
    await_effects(deployment, 20)
    charged = deployment.sql("receiver", "SELECT event_id, attempts, last_error FROM inbox_messages WHERE attempts > 0")
    assert charged == [("deadly", 2, "CannotHandle: the process died each time that this ran")]
    # Twice among the others, and then alone for each of its attempts.
    assert len(deaths) == 4


def test_messages_that_came_back_again_and_again_are_applied_with_no_attempt_used(deployment):
    publish(deployment, *(note(str(number), subject="one", sequence=number) for number in range(1, 11)))

    async def take_and_die(connection):
        queue = await connection.channel.get_queue(RECEIVER.queue)
        for _ in range(10):
            while not await queue.get(fail=False):
                pass

    for _ in range(8):
        deployment.servers.broker.call(take_and_die)
    deployment.start("receiver", handler_attempts=1)
    await_effects(deployment, 10)
    assert deployment.sql("receiver", "SELECT name::int FROM effects ORDER BY turn") == [(n,) for n in range(1, 11)]
    assert not deployment.count("receiver", "inbox_messages WHERE attempts > 0")


def test_handlers_that_lock_rows_in_any_order_side_by_side_use_no_attempt(deployment):
    deployment.sql("receiver", "INSERT INTO notebooks SELECT generate_series(0, 9)")
    publish(deployment, *(note(f"{n % 10}-{n * 7 % 10}-{n}", "lock_two_notebooks") for n in range(200)))
    # Several short waits can add up to a call's time, and running out of that does use an attempt.
    deployment.start("receiver", handler_seconds=600)
    await_effects(deployment, 200)
    assert deployment.sql("receiver", "SELECT sum(event_count) FROM notebooks") == [(400,)]
    assert not deployment.count("receiver", "inbox_messages WHERE attempts > 0")


def test_consumer_that_makes_no_progress_shows_in_the_metrics_and_holds_up_no_other_lane(deployment):
    [receiver] = deployment.start("receiver")
    publish(deployment, note("first", subject="one"))
    await_effects(deployment, 1)
    until("it to be idle", lambda: receiver.metric("inbox_stalled_seconds") == 0)
    with psycopg.connect(deployment.servers.database_url(RECEIVER)) as frozen_replica:
        frozen_replica.execute("SELECT FROM inbox_positions FOR UPDATE")
        publish(deployment, note("second", subject="one", sequence=2))
        until("the stall to show", lambda: receiver.metric("inbox_stalled_seconds") > 1)
        publish(deployment, note("other"))
        await_effects(deployment, 2)
    await_effects(deployment, 3)
    until("the stall to clear", lambda: receiver.metric("inbox_stalled_seconds") == 0)


@pytest.mark.slow
def test_consumer_that_is_held_up_leaves_large_events_at_the_broker(deployment):
    [receiver] = deployment.start("receiver")
    publish(deployment, note("warm-up"))
    await_effects(deployment, 1)
    memory = psutil.Process(receiver.pid).memory_info
    before = memory().rss
    receiver.pause()
    for batch in range(6):
        publish(deployment, *(note(f"{batch}-{number}", padding="x" * 1_000_000) for number in range(25)))
    receiver.resume()
    sizes = []
    until("all to be stored", lambda: sizes.append(memory().rss) or count(deployment, "processed") > 150)
    # Reading ahead would cost the 150 MB that were sent, and more. Working on one batch costs a third of that.
    assert max(sizes) - before < 100e6


def test_each_unstorable_message_is_dead_lettered_and_those_behind_it_flow(deployment):
    def raw(**attributes):
        return json.dumps(json.loads(note("bad")) | attributes).encode()

    unstorable = [
        *(raw(**{name: text}) for name in ("id", "subject", "source", "type") for text in ("\x00", "\ud800", "")),
        *(raw(aggregateseq=number) for number in (0, 2**63, 1.5, "one")),
        raw(data={"name": "\ud800"}),
        raw(data="DATA").replace(b'"DATA"', b"[" * 1000 + b"]" * 1000),
        raw(subject=None),
        raw(specversion="0.3"),
        raw(padding="x" * 2**21),
        *(raw()[:50], b"[" * 100_000, b"\xff\xfe", b"null", b""),
    ]
    unusual = [
        b"\xef\xbb\xbf" + json.dumps(json.loads(note("bom")), indent=1).replace("\n", "\r\n").encode(),
        note("long", id="x" * 10_000),
        note("vague", time="yesterday", traceparent=7, aggregateafter="{"),
        note("nul", comment="\x00"),
    ]
    publish(deployment, *unstorable, *unusual)
    [receiver] = deployment.start("receiver")
    await_effects(deployment, len(unusual))
    until("the dead letters", lambda: deployment.servers.broker.depth(RECEIVER.dead_letter_queue) == len(unstorable))
    assert not receiver.logged("interrupted")
