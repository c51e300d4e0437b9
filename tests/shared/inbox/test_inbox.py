"""Once and in order, however messages arrive."""

import asyncio
import json
from base64 import b64encode
from dataclasses import replace
from datetime import timedelta

import psycopg
import pytest

from shared.events import arriving
from shared.inbox import CannotHandle, Inbox, claims, repairs
from shared.inbox.joining import Subscription
from shared.inbox.messages import Message
from shared.inbox.ordering import FINGERPRINTED_EVENTS
from shared.inbox.queue import MAX_BYTES_IN_FLIGHT
from shared.runner.choice import Choice
from shared.runtime.retention import purge_batch
from shared.testing.waiting import until
from shared.values import now
from tests.shared.lab import RECEIVER, BatchedNote, Note, note
from tests.shared.lab.receiver import acts

LARGE = "x" * 1_000_000


def parse(body):
    return Message.arrived(*arriving.structured(body))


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


def test_suspects_whose_handler_has_gone_are_ignored_or_failed_like_any_other(receiver):
    messages = [parse(note(kind, type=kind)) for kind in ("note.torn.v1", "note.written.v2")]
    receiver.call(lambda _: receiver._handlers.store(messages))
    receiver.sql("UPDATE inbox_messages SET open_runs = 3")
    receiver.deliver()
    assert receiver.inbox_states() == ["ignored", "failed"]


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
            parse(note("bad", **attributes))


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
    monkeypatch.setattr(receiver._handlers, "subscription", late)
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
    old = parse(note("old topic", subject="one", sequence=2))
    old.become("ignored", "it is from before")
    receiver.call(lambda _: receiver._handlers.store([old]))
    receiver.deliver(*story("awaited"))
    assert applied(receiver) == ["awaited"]


@pytest.mark.parametrize("rival", ["another replica", "an operator"])
def test_call_that_loses_its_lease_leaves_no_effect(harness, rival):
    inbox = Inbox()

    @inbox.on(Note)
    async def overtaken(session, event):
        await acts.write(session, event.name)
        [(row_id,)] = service.sql("SELECT id FROM inbox_messages")
        if rival == "an operator":
            async with service.database.session() as other:
                await repairs.discard(other, row_id, "operator")
        else:
            service.sql("UPDATE inbox_messages SET lease_token = gen_random_uuid()")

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


def test_list_has_at_most_its_size_and_one_event_of_each_aggregate_and_those_behind_a_culprit_wait(harness):
    inbox, lists = Inbox(), []

    @inbox.on_batch(Note, size=3)
    async def record_all(session, batch):
        lists.append("".join(received.event.name for received in batch))
        if "b" in lists[-1]:
            raise CannotHandle("no good")

    service = harness("receiver", inbox)
    service.deliver(*story(*"abc"), *map(note, "xyz"))
    assert lists == ["axy", "z", "b"]
    assert service.inbox_states() == ["processed", "failed", "waiting"] + ["processed"] * 3
    assert service.sql("SELECT FROM inbox_messages WHERE open_runs > 0 OR lease_token IS NOT NULL") == []


def test_handler_has_its_own_seconds_and_attempts(harness):
    inbox = Inbox()
    inbox.on(Note, seconds=0.1, attempts=1)(acts.hang)
    inbox.on_batch(BatchedNote, seconds=0.2)(acts.hang)
    service = harness("receiver", inbox, handler_seconds=600)
    service.deliver(note("a"), note("b", kind=BatchedNote))
    assert service.sql("SELECT state, split_part(last_error, ',', 1) FROM inbox_messages ORDER BY event_id") == [
        ("failed", "TimeoutError: it took longer than 0.1 s"),
        ("retrying", "TimeoutError: it took longer than 0.2 s"),
    ]
    with pytest.raises(ValueError, match=r"^concurrency of note\.written\.v1 must be"):
        Inbox().on(Note, concurrency=0)(acts.hang)


@pytest.mark.parametrize("in_bulk", [False, True])
def test_ignored_event_that_is_retried_waits_for_a_later_one_that_is_running(harness, in_bulk):
    inbox, meanwhile = Inbox(), []

    @inbox.on(Note)
    async def retry_the_earlier_one(session, event):
        if event.name == "later":
            [(row_id,)] = service.sql("UPDATE inbox_messages SET type = %s WHERE sequence = 1 RETURNING id", Note.type)
            service.sql("UPDATE inbox_messages SET body = replace(body, 'note.torn', 'note.written')")
            async with service.database.session() as other:
                await (
                    repairs.retry_all(service.database, Choice("ignored")) if in_bulk else repairs.retry(other, row_id)
                )
            for _ in range(2):
                await service._scheduler.claim(service._handlers)
            meanwhile.append(len(service._handlers.in_flight))
        await acts.write(session, event.name)

    service = harness("receiver", inbox)
    service.deliver(*story("earlier", type="note.torn.v1"), *story("later", start=2))
    assert (meanwhile, applied(service)) == ([1], ["later", "earlier"])


def test_row_that_was_spoilt_by_hand_fails_alone(receiver):
    receiver.call(lambda _: receiver._handlers.store([parse(note(name)) for name in "ab"]))
    receiver.sql("UPDATE inbox_messages SET body = 'erased' WHERE event_id = 'a'")
    receiver.deliver()
    assert receiver.inbox_states() == ["failed", "processed"]


def test_lane_that_a_frozen_replica_is_adding_holds_up_no_other_delivery(receiver, servers_url):
    deliveries = [parse(note(name)) for name in "abcde"]
    with psycopg.connect(servers_url) as frozen:
        frozen.execute("INSERT INTO inbox_positions (lane, source) VALUES ('c', '/sender')")
        assert receiver.call(lambda _: receiver._handlers.store(deliveries)) == [deliveries[2]]
    receiver.deliver()
    assert applied(receiver) == list("abde")


# Large events and long pile-ups cost no more memory or work than one batch.


def test_large_events_are_claimed_a_few_at_a_time(harness):
    inbox, claimed = Inbox(), []

    @inbox.on_batch(Note)
    async def count(session, batch):
        claimed.append(len(service._handlers.in_flight))

    service = harness("receiver", inbox)
    service.deliver(*(note(str(number), padding=LARGE) for number in range(12)))
    assert (max(claimed), service.inbox_states()) == (MAX_BYTES_IN_FLIGHT // len(LARGE) + 1, ["processed"] * 12)


def test_next_event_of_an_aggregate_costs_the_same_however_many_wait_behind_it(harness):
    def rows_read_for_ten(length):
        inbox, names = Inbox(), []

        @inbox.on(Note)
        async def stop_at_ten(session, event):
            names.append(event.name)
            if len(names) == 10:
                raise CannotHandle("enough")

        service = harness("receiver", inbox)
        # Its statistics are those of a quiet time, with nothing unfinished, and another type has a backlog too.
        service.deliver(*(note(f"old {n}", type="note.torn.v1") for n in range(500)))
        service.sql("ALTER TABLE inbox_messages SET (autovacuum_enabled = off); ANALYZE inbox_messages")
        service.sql("INSERT INTO work_types VALUES ('inbox', %s, '')", BatchedNote.type)
        others = [note(f"other {n}", kind=BatchedNote) for n in range(length)]
        messages = [parse(each) for each in (*others, *story(*range(length)))]
        service.call(lambda _: service._handlers.store(messages))
        before = rows_read(service)
        for _ in range(10):
            service.call(lambda _: service._scheduler.claim(service._handlers))
            service.call(lambda _: asyncio.gather(*service._scheduler.tasks))
        assert len(names) == 10
        return rows_read(service) - before

    def rows_read(service):
        # A connection reports what it has read when it closes.
        for pool in (service._handlers.database, service._scheduler.pool):
            service.call(lambda _, pool=pool: pool.close())
        others = "SELECT FROM pg_stat_activity WHERE usename = current_user AND pid <> pg_backend_pid()"
        until("the connections to close", lambda: not service.sql(others))
        return service.sql(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'inbox_messages'"
        )[0][0]

    assert 10 <= rows_read_for_ten(3000) < 1000


def test_many_ids_at_one_sequence_are_each_kept_and_can_be_discarded_together(receiver):
    receiver.deliver(*(note(str(number), subject="one") for number in range(30)))
    assert receiver.inbox_states() == ["processed"] + ["failed"] * 29
    assert receiver.call(lambda _: repairs.discard_all(receiver.database, Choice(), "ada")) == 29


@pytest.mark.parametrize("kind", [Note, BatchedNote])
def test_events_for_a_locked_row_use_no_attempt(harness, servers_url, monkeypatch, kind):
    receiver = harness("receiver", handler_seconds=2)
    receiver.sql("INSERT INTO notebooks VALUES ('hot')")
    monkeypatch.setattr("shared.runner.executor.random.uniform", lambda *_: 3600)
    with psycopg.connect(servers_url) as holder:
        holder.execute("SELECT FROM notebooks FOR UPDATE")
        receiver.deliver(note("hot-1", "lock_two_notebooks", kind=kind), note("free", kind=kind))
    assert receiver.sql("SELECT state, attempts FROM inbox_messages ORDER BY 1") == [("processed", 0), ("retrying", 0)]


@pytest.fixture
def servers_url(database_server):
    return database_server.database_url(RECEIVER)
