"""The relay's statements, one at a time."""

import re
from datetime import timedelta

import pytest

from shared import outbox
from shared.ids import new_id
from shared.outbox import backlog, claims, repairs
from shared.values import now
from tests.shared.lab import Counter, Note


@pytest.fixture
def sender(harness):
    return harness("sender")


def write(sender, book):
    async def add(session):
        async with session.begin():
            outbox.add(session, book, Note(name="a"))

    sender.call(add)
    return book


def claim(sender, book, lease=30):
    token = new_id()
    return token, sender.call(lambda _: claims.claim(sender.database, [book.subject], token, lease))


def mark(sender, rows):
    return sender.call(lambda _: claims.mark_published(sender.database, rows))


def test_second_event_cannot_be_claimed_until_the_first_is_marked(sender):
    book = write(sender, Counter("one"))
    write(sender, book)
    _, first = claim(sender, book)
    assert [row.sequence for row in first] == [1]
    assert claim(sender, book)[1] == []
    assert mark(sender, first) == [book.subject]
    assert [row.sequence for row in claim(sender, book)[1]] == [2]


def test_relay_that_lost_its_lease_may_mark_but_not_fail_or_reschedule(sender):
    book = write(sender, Counter("one"))
    lost, rows = claim(sender, book, lease=0)
    current, [taken] = claim(sender, book)
    assert taken.taken_over
    sender.call(lambda _: claims.fail(sender.database, lost, {taken.id: "late"}))
    sender.call(lambda _: claims.give_back(sender.database, lost, {taken.id: "late"}, refused=True))
    assert sender.sql("SELECT state, lease_token, attempts FROM outbox_messages") == [("pending", current, 0)]
    mark(sender, rows)
    assert sender.sql("SELECT state FROM outbox_messages") == [("published",)]


def test_confirm_from_before_a_replay_does_not_mark_the_row(sender):
    book = write(sender, Counter("one"))
    _, rows = claim(sender, book)
    mark(sender, rows)
    assert sender.call(lambda _: repairs.replay(sender.database, now() - timedelta(hours=1))) == 1
    mark(sender, rows)
    assert sender.sql("SELECT state FROM outbox_messages") == [("pending",)]


def test_sweep_reads_one_window_of_a_backlog_that_the_planner_has_not_seen(sender):
    sender.sql("ALTER TABLE outbox_messages SET (autovacuum_enabled = false)")
    sender.sql("""
        INSERT INTO outbox_messages (id, type, subject, sequence, payload)
        SELECT gen_random_uuid(), 'note.v1', n, 1, to_jsonb(repeat('x', 300)) FROM generate_series(1, 10000) AS n""")
    step = "EXPLAIN ANALYZE " + backlog._SWEEP_STEP.format(after=">=")
    plan = sender.call(lambda _: sender.database.query(step, cursor="", window=backlog.SWEEP_WINDOW))
    assert (
        max(map(int, re.findall(r"actual \S+ rows=(\d+)", " ".join(line for (line,) in plan)))) == backlog.SWEEP_WINDOW
    )
