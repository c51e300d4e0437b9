"""Once and in order, however messages arrive."""

import asyncio
import json
from base64 import b64encode
from dataclasses import replace
from datetime import timedelta

import psycopg
import pytest

from shared.events.envelope import MAX_BATCH_BYTES
from shared.inbox import CannotHandle, Inbox, claims, repairs, store
from shared.inbox.joining import Subscription
from shared.inbox.messages import FINGERPRINTED_EVENTS, Message
from shared.runner.choice import Choice
from shared.runner.places import SLOW_SECONDS
from shared.runtime.retention import purge_batch
from shared.values import now
from tests.shared.lab import RECEIVER, BatchedNote, Note, note
from tests.shared.lab.receiver import acts

LARGE = "x" * 1_000_000


@pytest.fixture
def receiver(harness):
    return harness("receiver")


def applied(service):
    return [name for (name,) in service.sql("SELECT name FROM effects ORDER BY turn")]


def story(*names, start=1, subject="one", **attributes):
    return [note(str(name), subject=subject, sequence=n, **attributes) for n, name in enumerate(names, start)]


def purge(service):
    service.call(lambda _: purge_batch(service.database, 0))
    assert service.inbox_states() == []


@pytest.mark.parametrize("sequence", [1, None])
def test_duplicate_has_no_second_effect_even_after_its_row_is_purged(receiver, sequence):
    message = note("any string will do", sequence=sequence)
    receiver.deliver(message, message)
    receiver.deliver(message)
    purge(receiver)
    receiver.deliver(message)
    assert (applied(receiver), receiver.inbox_states()) == (["any string will do"], [])


def test_known_id_under_another_subject_is_a_duplicate(receiver):
    for subject in ("one", "two"):
        receiver.deliver(note("a", subject=subject))
    assert applied(receiver) == ["a"]


def test_one_id_from_two_sources_is_two_events(receiver):
    receiver.deliver(*(note(name, sequence=None, id="1", source=name) for name in ("/a", "/b")))
    assert receiver.inbox_states() == ["processed", "processed"]


def test_type_with_no_handler_is_ignored_and_advances_the_position(receiver):
    receiver.deliver(*story("a"), *story("b", start=2, type="note.torn.v1"))
    receiver.deliver(*story("c", start=3))
    assert receiver.inbox_states() == ["processed", "ignored", "processed"]


def test_unknown_version_fails_but_unknown_fields_do_not(receiver):
    receiver.deliver(note("a", data={"name": "a", "gift": True}, colour="red"), note("b", type="note.written.v2"))
    assert receiver.inbox_states() == ["processed", "failed"]


def test_other_id_at_a_used_sequence_is_kept_for_an_operator(receiver):
    for name in ("before", "after a restore"):
        receiver.deliver(*story(name))
    assert receiver.inbox_states() == ["processed", "failed"]
    receiver.call(lambda _: repairs.retry_all(receiver.database, Choice()))
    receiver.deliver()
    assert applied(receiver) == ["before", "after a restore"]


def test_subject_that_is_used_again_after_retention_is_never_dropped_unseen(receiver):
    count = FINGERPRINTED_EVENTS + 1
    first, second = (story(*(f"{life}-{n}" for n in range(count))) for life in ("old", "new"))
    receiver.deliver(*first)
    purge(receiver)
    receiver.deliver(*first[:-1], second[1])
    receiver.deliver(second[0], *second[2:])
    assert receiver.inbox_states() == ["failed"] * count
    receiver.call(lambda _: repairs.retry_all(receiver.database, Choice()))
    receiver.deliver()
    assert applied(receiver)[count:] == [f"new-{n}" for n in range(count)]


def test_late_event_that_may_be_a_duplicate_has_no_effect_and_is_shown(receiver):
    receiver.sql("INSERT INTO inbox_positions (lane, source, applied) VALUES ('one', '/sender', 3)")
    receiver.deliver(*story("unknown"))
    assert (applied(receiver), receiver.inbox_states()) == ([], ["discarded"])


@pytest.mark.parametrize("kind", [Note, BatchedNote])
def test_long_run_of_waiting_events_is_applied_in_order(receiver, kind):
    messages = [note(str(n), subject="one", sequence=n, kind=kind) for n in range(1, 251)]
    receiver.deliver(*reversed(messages[1:]))
    receiver.deliver(messages[0])
    assert applied(receiver) == [str(n) for n in range(1, 251)]


def test_stray_sequence_is_discarded_without_giving_up_the_real_events(receiver):
    receiver.deliver(*story("stray", start=2))
    [(row_id,)] = receiver.sql("SELECT id FROM inbox_messages")
    receiver.call(lambda session: repairs.discard(session, row_id, "operator", stray=True))
    receiver.deliver(*story("a", "b"))
    assert applied(receiver) == ["a", "b"]


def test_envelope_is_read_as_the_specification_says(receiver):
    encoded = b64encode(json.dumps({"name": "encoded"}).encode()).decode()
    receiver.deliver(note("text", aggregateseq="1"), note("encoded", data=None, data_base64=encoded))
    assert applied(receiver) == ["text", "encoded"]
    for attributes in ({"specversion": "0.3"}, {"aggregateseq": "01"}, {"aggregateseq": True}):
        with pytest.raises(ValueError, match=next(iter(attributes))):
            Message.parse(note("bad", **attributes))


def after(*earlier):
    return json.dumps([(topic, sequence, time.isoformat()) for topic, sequence, time in earlier])


def test_event_does_not_wait_for_one_on_a_topic_that_never_comes_here(receiver):
    receiver.deliver(*story("z", start=3, aggregateafter=after(("note", 1, now()), ("invoice", 2, now()))))
    assert receiver.inbox_states() == ["waiting"]
    receiver.deliver(*story("x"))
    assert applied(receiver) == ["x", "z"]


def test_late_subscriber_applies_and_waits_for_nothing_from_before_it_and_everything_after(receiver, monkeypatch):
    late = Subscription(replace(RECEIVER, starts="now"))
    before = now() - timedelta(minutes=1)
    receiver.call(lambda _: late.begin(receiver.database))
    since = now()
    monkeypatch.setattr(receiver._handlers, "_subscription", late)
    old, first, second = (
        note("old", subject="one", sequence=5, time=before.isoformat()),
        note("first", subject="one", sequence=6, time=since.isoformat(), aggregateafter=after(("note", 5, before))),
        note("second", subject="one", sequence=7, time=since.isoformat(), aggregateafter=after(("note", 6, since))),
    )
    receiver.deliver(second)
    assert receiver.inbox_states() == ["waiting"]
    receiver.deliver(first, note("forgotten", sequence=9, aggregateafter="[]"))
    receiver.call(lambda _: late.begin(receiver.database))
    receiver.deliver(old, first, second, note("older", time=before.isoformat()))
    assert applied(receiver) == ["first", "forgotten", "second"]
    assert receiver.inbox_states() == ["processed"] * 3 + ["ignored"] * 2


def test_ignored_event_does_not_pass_one_that_is_still_awaited(receiver):
    old = Message.parse(note("old topic", subject="one", sequence=2))
    old.become("ignored")
    receiver.call(lambda _: receiver._handlers.store([old]))
    receiver.deliver(*story("awaited"))
    assert applied(receiver) == ["awaited"]


def test_due_message_whose_lane_is_held_is_not_claimed(receiver, servers_url):
    receiver.deliver(note("a", "give_up"))
    receiver.sql("UPDATE inbox_messages SET state = 'retrying', open_runs = 2, next_attempt_at = now()")
    with psycopg.connect(servers_url) as holder:
        holder.execute("SELECT FROM inbox_positions FOR UPDATE")
        receiver.deliver()
    assert receiver.sql("SELECT state, open_runs FROM inbox_messages") == [("retrying", 2)]


@pytest.mark.parametrize("rival", ["another replica", "a replica of the last release", "an operator"])
def test_call_that_loses_its_lease_leaves_no_effect(harness, rival):
    inbox = Inbox()

    @inbox.on(Note)
    async def overtaken(session, event):
        await acts.write(session, event.name)
        [(row_id,)] = service.sql("SELECT id FROM inbox_messages")
        if rival == "an operator":
            async with service.database.session() as other:
                await repairs.discard(other, row_id, "operator")
        elif rival == "another replica":
            service.sql("UPDATE inbox_messages SET lease_token = gen_random_uuid()")
        else:
            service.sql("UPDATE inbox_messages SET state = 'processed', finished_at = now(), next_attempt_at = NULL")

    service = harness("receiver", inbox)
    service.deliver(note("a"))
    assert (applied(service), service.sql("SELECT attempts, last_error FROM inbox_messages")) == ([], [(0, None)])


def test_sweep_finds_the_next_message_of_a_process_that_died_straight_after_its_commit(receiver, monkeypatch):
    monkeypatch.setattr(claims, "SWEEP_WINDOW", 2)
    receiver.deliver(*(note(name, sequence=2) for name in "abcde"))
    receiver.sql("UPDATE inbox_positions SET applied = 1 WHERE lane = 'e'")
    for _ in range(4):
        receiver.deliver()
    assert applied(receiver) == ["e"]


def test_batch_handler_gets_an_aggregates_events_in_one_list_and_those_behind_a_culprit_wait(harness):
    inbox, lists = Inbox(), []

    @inbox.on_batch(Note)
    async def record_all(session, batch):
        lists.append("".join(received.event.name for received in batch))
        if "c" in lists[-1]:
            raise CannotHandle("no good")

    service = harness("receiver", inbox)
    service.deliver(*story(*"abcde"))
    assert (lists[0], lists[-1]) == ("abcde", "c")
    assert service.inbox_states() == ["processed"] * 2 + ["failed"] + ["waiting"] * 2
    assert service.sql("SELECT FROM inbox_messages WHERE open_runs > 0 OR lease_token IS NOT NULL") == []


def test_lists_of_one_aggregate_shrink_to_what_the_handler_can_take(harness):
    inbox, sizes = Inbox(), []

    @inbox.on_batch(Note)
    async def take_a_tenth_of_a_second_each(session, batch):
        sizes.append(len(batch))
        await asyncio.sleep(len(batch) / 10)

    service = harness("receiver", inbox, handler_seconds=2.4)
    service.deliver(*story(*range(14)))
    assert (sizes[0], max(sizes[1:]) < 7, service.inbox_states()) == (14, True, ["processed"] * 14)


def test_list_that_was_slow_once_does_not_make_the_next_ones_tiny(harness):
    inbox, sizes = Inbox(), []

    @inbox.on_batch(Note)
    async def wait_for_a_busy_row_once(session, batch):
        sizes.append(len(batch))
        await asyncio.sleep(SLOW_SECONDS if len(sizes) == 1 else 0)

    service = harness("receiver", inbox)
    service.deliver(note("a"), note("b"))
    service.deliver(*(note(str(number)) for number in range(50)))
    assert sizes == [2, 50]


def test_lane_that_a_frozen_replica_is_adding_holds_up_no_other_delivery(receiver, servers_url):
    deliveries = [Message.parse(note(name)) for name in "abcde"]
    with psycopg.connect(servers_url) as frozen:
        frozen.execute("INSERT INTO inbox_positions (lane, source) VALUES ('c', '/sender')")
        assert receiver.call(lambda _: receiver._handlers.store(deliveries)) == [deliveries[2]]
    receiver.deliver()
    assert applied(receiver) == list("abde")


# Large events and long pile-ups cost no more memory or work than one batch.


def loaded_beside(service, message):
    async def load(session):
        return await store.lock(session, [Message.parse(message)], {}, skip_locked=False)

    return [stored for stored, _ in service.call(load).loaded]


def test_large_waiting_events_are_read_a_batch_at_a_time(receiver):
    first, *others = story(*range(21), padding=LARGE)
    for message in others:
        receiver.deliver(message)
    assert 0 < sum(len(each.body or "") for each in loaded_beside(receiver, first)) <= MAX_BATCH_BYTES
    receiver.deliver(first)
    assert receiver.inbox_states() == ["processed"] * 21


def test_many_ids_at_one_sequence_are_not_all_read_again(receiver):
    receiver.deliver(*(note(str(number), subject="one") for number in range(300)))
    assert receiver.inbox_states() == ["processed"] + ["failed"] * 299
    assert len(loaded_beside(receiver, note("one"))) <= store.EVENTS_PER_LANE + 1


@pytest.mark.parametrize("kind", [Note, BatchedNote])
def test_events_for_a_locked_row_use_no_attempt_and_do_not_each_wait_for_it(receiver, servers_url, monkeypatch, kind):
    receiver.sql("INSERT INTO notebooks VALUES ('hot')")
    receiver.sql("CREATE SEQUENCE long_waits")
    receiver.sql(
        "CREATE FUNCTION count_wait() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " PERFORM nextval('long_waits') WHERE current_setting('lock_timeout') <> '50ms'; RETURN NULL; END $$;"
        "CREATE TRIGGER count_wait BEFORE UPDATE ON notebooks EXECUTE FUNCTION count_wait()"
    )
    monkeypatch.setattr("shared.runner.places.HURRY_SECONDS", 3600)
    monkeypatch.setattr("shared.runner.executor.random.uniform", lambda *_: 3600)
    with psycopg.connect(servers_url) as holder:
        holder.execute("SELECT FROM notebooks FOR UPDATE")
        receiver.deliver(*(note(f"hot-{n}", "lock_two_notebooks", kind=kind) for n in range(12)), note("free"))
    assert receiver.sql("SELECT state, sum(attempts), count(*) FROM inbox_messages GROUP BY 1 ORDER BY 1") == [
        ("processed", 0, 1),
        ("retrying", 0, 12),
    ]
    assert receiver.sql("SELECT last_value FROM long_waits") == [(1,)]


@pytest.fixture
def servers_url(database_server):
    return database_server.database_url(RECEIVER)
