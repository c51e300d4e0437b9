from dataclasses import replace
from datetime import UTC, datetime

import pytest

from shared.ids import new_id
from shared.outbox import claims, repairs
from shared.refusals import Conflict
from shared.runtime import retention
from tests.shared.producing import BILLS, BOTH, LONG_AGO, NOTES
from tests.shared.producing import producer as producer

EVER = datetime(2000, 1, 1, tzinfo=UTC)
TO_ALL = {"notes": [1, 3], "bills": [2], "both": [1, 2, 3]}


@pytest.fixture
def history(producer):
    producer.write("a", "note", "bill", "note")
    assert producer.received() == TO_ALL
    return producer


async def repair(database, operation, *arguments):
    async with database.session() as session:
        await operation(session, *arguments)


def test_replay_reaches_one_subscriber_on_its_topics_and_a_new_event_still_reaches_all(history):
    history.write("a", "note", start=4)
    assert history.call(repairs.count_replay, EVER, NOTES) == history.call(repairs.replay, EVER, NOTES) == 2
    assert history.received() == {"notes": [1, 3, 4], "bills": [], "both": [4]}


def test_pending_replays_add_up_and_none_narrows_another(history):
    for subscriber in (NOTES, BOTH, NOTES):
        history.call(repairs.replay, EVER, subscriber)
    assert history.received() == TO_ALL | {"bills": []}
    for order in ((None, BILLS), (BILLS, None)):
        for subscriber in order:
            history.call(repairs.replay, EVER, subscriber)
        assert history.received() == TO_ALL


def test_discarding_a_pending_replay_ends_only_that_replay(history):
    history.call(repairs.replay, EVER)
    [(first,)] = history.sql("SELECT id FROM outbox_messages WHERE sequence = 1")
    history.call(repair, repairs.discard, first, "someone")
    assert history.received() == {"notes": [3], "bills": [2], "both": [2, 3]}
    assert history.call(repairs.replay, EVER) == 3
    assert history.received() == TO_ALL


def test_event_whose_replay_was_discarded_is_kept_for_one_more_retention(history):
    history.sql(f"UPDATE outbox_messages SET created_at = {LONG_AGO}, published_at = {LONG_AGO}")
    [(first,)] = history.sql("SELECT id FROM outbox_messages WHERE sequence = 1")
    history.call(repair, repairs.retry, first)
    history.call(repair, repairs.discard, first, "someone")
    history.call(retention.purge_batch, 3600)
    assert history.sql("SELECT id, state FROM outbox_messages") == [(first, "published")]
    history.call(retention.purge_batch, 0)
    assert history.sql("SELECT id FROM outbox_messages") == []


def test_replay_that_the_previous_release_discarded_can_be_made_again_but_an_unsent_event_cannot(history):
    discard_as_it_did = "UPDATE outbox_messages SET discarded_at = now(), discarded_by = 'x' WHERE state = 'pending'"
    history.write("a", "note", start=4)
    history.call(repairs.replay, EVER)
    history.sql(discard_as_it_did)
    assert history.call(repairs.replay, EVER, NOTES) == 2
    assert history.received() == {"notes": [1, 3], "bills": [], "both": []}
    [(replayed,), (unsent,)] = history.sql("SELECT id FROM outbox_messages WHERE state = 'discarded' ORDER BY sequence")
    history.call(repair, repairs.retry, replayed)
    with pytest.raises(Conflict, match="was discarded"):
        history.call(repair, repairs.retry, unsent)
    assert history.received() == {"notes": [], "bills": [2], "both": [2]}


def test_replay_for_a_subscriber_that_is_gone_holds_up_nothing(history):
    history.call(repairs.replay, EVER, replace(NOTES, name="gone"))
    history.write("a", "bill", start=4)
    assert history.received() == {"notes": [], "bills": [4], "both": [4]}


def test_since_means_the_first_publishing_which_is_kept(history):
    times = "SELECT coalesce(first_published_at, published_at), replayed_at IS NOT NULL FROM outbox_messages"
    first = [time for time, _ in history.sql(f"{times} ORDER BY sequence")]
    assert history.call(repairs.replay, first[1]) == 2
    assert history.sql(f"{times} ORDER BY sequence") == list(zip(first, (False, True, True), strict=True))
    for since, count in ((EVER, 3), (first[1], 2)):
        history.relay()
        assert history.call(repairs.replay, since) == count
    assert history.sql(f"{times} ORDER BY sequence") == [(time, True) for time in first]


def test_event_that_is_being_published_cannot_be_discarded_even_after_a_retry(producer):
    producer.write("a", "note")
    [row] = producer.call(claims.claim, ["a"], new_id(), 30)
    producer.call(repair, repairs.retry, row.id)
    [(event_id,)] = producer.sql("SELECT id FROM outbox_messages")
    with pytest.raises(Conflict, match="publishing the message now"):
        producer.call(repair, repairs.discard, event_id, "someone")
    producer.sql("UPDATE outbox_messages SET available_at = now()")
    producer.call(repair, repairs.discard, event_id, "someone")
    assert producer.sql("SELECT state FROM outbox_messages") == [("discarded",)]
