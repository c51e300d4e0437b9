"""The mistakes that a fork's handlers make. Each stands in the middle of twenty good events in one batch."""

import json
import re
from typing import Annotated

import pytest
import sqlalchemy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BeforeValidator

from shared import outbox
from shared.database.engine import ServiceSession
from shared.events import Event
from shared.inbox import Inbox
from shared.runner import executor
from shared.testing.harness import cloud_event
from tests.shared.lab import BatchedNote, Counter, Note, Receipt, note
from tests.shared.lab.receiver import acts
from tests.shared.lab.receiver.acts import OUTCOMES

GOOD = [f"good-{number:02}" for number in range(20)]
EMPTY = "DELETE FROM inbox_messages; DELETE FROM inbox_positions; DELETE FROM outbox_messages; DELETE FROM effects"


@pytest.fixture(autouse=True)
def _no_retry_during_a_test(monkeypatch):
    monkeypatch.setattr(executor, "PAUSE_SECONDS", 3600)


def among_good(bad, kind=Note):
    return [*(note(name, kind=kind) for name in GOOD[:10]), bad, *(note(name, kind=kind) for name in GOOD[10:])]


def effects(service):
    """Checks that each has its one receipt."""
    names = sorted(name for (name,) in service.sql("SELECT name FROM effects"))
    assert sorted(event.data["name"] for event in service.outbox()) == names
    return names


def rows(service):
    found = service.sql("SELECT event_id, state, attempts, last_error FROM inbox_messages")
    return {name: tuple(row) for name, *row in found}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Note, BatchedNote])
def test_each_mistake_touches_its_own_event_alone(harness, subtests, kind):
    receiver = harness("receiver")
    for act, (state, suffixes, error) in OUTCOMES.items():
        with subtests.test(act):
            receiver.sql(EMPTY)
            receiver.deliver(
                *among_good(note("bad", act, kind=kind), kind), note("follower", subject="bad", sequence=2)
            )
            found = rows(receiver)
            bad, follower = found.pop("bad"), found.pop("follower")
            follows = ["follower"] if state == "processed" else []
            assert effects(receiver) == sorted([*(f"bad{suffix}" for suffix in suffixes), *follows, *GOOD])
            assert found == dict.fromkeys(GOOD, ("processed", 0, None))
            assert (bad[0], follower[0]) == (state, "processed" if follows else "waiting")
            assert error in bad[2] if error else bad[2] is None


@pytest.mark.slow
def test_effects_replies_and_rows_agree_however_handlers_misbehave(harness):
    receiver = harness("receiver")
    events = st.tuples(st.sampled_from([Note, BatchedNote]), st.sampled_from([*OUTCOMES, *["behave"] * 10]))

    @settings(max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.lists(events, min_size=1, max_size=3), min_size=2, max_size=6), st.randoms())
    def check(aggregates, dice):
        receiver.sql(EMPTY)
        messages, expected_effects, expected_states = [], [], {}
        for subject, history in enumerate(aggregates):
            is_blocked = False
            for sequence, (kind, act) in enumerate(history, 1):
                name, (state, suffixes, _) = f"{subject}.{sequence}", OUTCOMES[act]
                messages += [note(name, act, subject=f"s{subject}", sequence=sequence, kind=kind)] * dice.randint(1, 2)
                expected_states[name] = "waiting" if is_blocked else "processed" if state == "processed" else "stuck"
                expected_effects += [] if is_blocked else [name + suffix for suffix in suffixes]
                is_blocked |= state != "processed"
        dice.shuffle(messages)
        cut = dice.randint(0, len(messages))
        receiver.deliver(*messages[:cut])
        receiver.deliver(*messages[cut:])
        assert effects(receiver) == sorted(expected_effects)
        states = {
            name: row[0] if row[0] in ("waiting", "processed") else "stuck" for name, row in rows(receiver).items()
        }
        assert states == expected_states

    check()


def test_what_a_handler_commits_is_not_visible_before_its_inbox_row(harness):
    inbox, seen = Inbox(), []

    @inbox.on(Note)
    async def share_a_function_with_a_route(session, event):
        async with session.begin():
            await acts.write(session, event.name)
        seen.append(receiver.sql("SELECT name FROM effects UNION ALL SELECT subject FROM outbox_messages"))

    receiver = harness("receiver", inbox)
    receiver.deliver(note("one"))
    assert (seen, effects(receiver)) == ([[]], ["one"])


def test_list_handlers_rollback_before_any_flush_undoes_no_other_event(harness):
    inbox = Inbox()

    @inbox.on_batch(Note)
    async def reply_to_all(session, batch):
        for received in batch:
            outbox.add(session, Counter(received.event.name), Receipt(name=received.event.name))
            if received.event.name == "bad":
                await session.rollback()

    receiver = harness("receiver", inbox)
    receiver.deliver(*among_good(note("bad")))
    assert sorted(event.subject for event in receiver.outbox()) == GOOD


def test_services_own_session_hooks_fire_in_its_handlers(harness):
    def announce(session):
        outbox.add(session, Counter("hook"), Receipt(name="hook"))

    sqlalchemy.event.listen(ServiceSession, "before_commit", announce)
    try:
        receiver = harness("receiver")
        receiver.deliver(note("one"))
    finally:
        sqlalchemy.event.remove(ServiceSession, "before_commit", announce)
    assert [event.subject for event in receiver.outbox()] == ["one", "hook"]


def test_session_that_is_kept_cannot_be_used_afterwards(harness):
    inbox, kept = Inbox(), []

    @inbox.on(Note)
    async def keep(session, event):
        kept.append(session)
        await acts.write(kept[0], event.name)

    receiver = harness("receiver", inbox)
    receiver.deliver(note("first"), note("second"))
    assert effects(receiver) == ["first"]
    assert "permanently closed" in rows(receiver)["second"][2]


def _exit(_):
    raise SystemExit


def test_validator_that_raises_fails_its_message_alone(harness):
    class Shout(Event):
        type = "note.shouted.v1"
        word: Annotated[str, BeforeValidator(str.lower)] = ""
        last: Annotated[int, AfterValidator(_exit)] | None = None

    inbox = Inbox()

    @inbox.on(Shout)
    async def hear(session, event):
        await acts.write(session, event.word)

    receiver = harness("receiver", inbox)
    bodies = [{"word": "A"}, {"word": 7}, {"last": 1}, {"word": "B"}]
    receiver.deliver(*(cloud_event(Shout(), number, data=data) for number, data in enumerate(bodies)))
    assert (receiver.inbox_states(), effects(receiver)) == (["processed", "failed", "failed", "processed"], ["a", "b"])


def test_failure_logs_its_traceback_without_local_values(deployment):
    [receiver] = deployment.start("receiver", handler_attempts=1)
    deployment.start("sender")[0].post("/notebooks/one", {"name": "bad", "act": "raise_key_error"})
    receiver.wait_until("the failure", lambda: receiver.logged("event failed"))
    [entry] = receiver.logged("event failed")
    assert "in raise_key_error" in entry["traceback"]
    assert "hunter2" not in json.dumps(entry)


@pytest.mark.parametrize("kind", [Note, BatchedNote])
@pytest.mark.parametrize("act", ["hang", "hang_in_a_query"])
def test_handler_that_hangs_uses_an_attempt_and_holds_up_no_other(harness, act, kind):
    receiver = harness("receiver", handler_seconds=1, handler_attempts=1)
    receiver.deliver(*among_good(note("bad", act, kind=kind), kind))
    assert effects(receiver) == GOOD
    state, attempts, error = rows(receiver)["bad"]
    assert (state, attempts) == ("failed", 1)
    assert re.fullmatch(
        rf"TimeoutError: it took longer than 1 s, and was at line \d+ of {acts.__name__}, in {act}", error
    )


def test_one_failure_makes_no_other_handler_run_again(harness):
    receiver = harness("receiver")
    receiver.deliver(*(note(str(number), "give_up" if number == 100 else "behave") for number in range(200)))
    assert len(effects(receiver)) == 199
    # The sequence counts every call, those that were undone too.
    assert receiver.sql("SELECT last_value FROM effects_turn_seq") == [(200,)]
