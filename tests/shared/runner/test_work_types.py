"""Pauses, and two releases side by side."""

from datetime import timedelta
from typing import Literal

import pytest

from shared.database import execute
from shared.inbox import Inbox, RetryLater
from shared.jobs import Worker
from shared.refusals import NotFound
from shared.runner import work_types
from shared.runner.work_types import LIVE_SECONDS, WRITE_SECONDS
from tests.shared.inbox.test_inbox import applied, story
from tests.shared.jobs.test_jobs import HOUR, MINUTE, add, claim_once
from tests.shared.lab import BatchedNote, Note, note
from tests.shared.lab.receiver import acts
from tests.shared.lab.receiver.handlers import Chore


class NoteV2(Note):
    type = "note.written.v2"


class Torn(Note):
    type = "note.torn.v1"


async def write(session, work):
    await acts.write(session, work.name)


def handling(*contracts):
    inbox = Inbox()
    for contract in contracts:
        inbox.on(contract)(write)
    return inbox


def working(contract):
    worker = Worker()
    worker.on(contract)(write)
    return worker


def ticking(cron):
    worker = Worker()

    @worker.every(cron)
    async def tick(session):
        await execute(session, "INSERT INTO effects (name) VALUES (%(cron)s)", cron=cron)

    return worker


def pause(service, kind, contract):
    service.call(lambda _: work_types.pause(service.database, kind, contract.type, "test"))


def resume(service, kind, contract):
    service.call(lambda _: work_types.resume(service.database, kind, contract.type))


def let_time_pass(service, *, for_all):
    """As if the other release, or every replica, had not reported for longer than it counts as live."""
    service.sql(
        "UPDATE work_types SET seen_at = seen_at - %s, changed_at = changed_at - %s WHERE %s OR type <> ''",
        *[timedelta(seconds=LIVE_SECONDS + WRITE_SECONDS + 1)] * 2,
        for_all,
    )


@pytest.mark.parametrize("kind", [Note, BatchedNote])
def test_paused_events_wait_with_what_follows_them_and_are_applied_in_order(harness, replica, kind):
    service, other = harness("receiver"), BatchedNote if kind is Note else Note
    pause(service, "inbox", kind)
    service.deliver()
    service.deliver(*story("a", kind=other), *story("b", "c", start=2, kind=kind), *story("d", start=4, kind=other))
    service.deliver(note("unordered", sequence=None, kind=kind), note("other", kind=other))
    assert applied(service) == ["a", "other"]

    resume(service, "inbox", kind)
    replica(handling(Note, BatchedNote)).deliver()
    assert [name for name in applied(service) if len(name) == 1] == list("abcd")
    assert service.sql("SELECT DISTINCT state, attempts FROM inbox_messages") == [("processed", 0)]


def test_event_that_the_last_release_has_parked_runs_after_a_resume(harness):
    service = harness("receiver")
    pause(service, "inbox", Note)
    service.deliver(*story("a", "b"), note("unordered", sequence=None))
    service.sql("UPDATE inbox_messages SET next_attempt_at = now() + '10 minutes' WHERE next_attempt_at IS NOT NULL")
    resume(service, "inbox", Note)
    service.deliver()
    assert service.inbox_states() == ["processed"] * 3


def test_claimed_events_do_not_start_after_a_pause(harness):
    inbox = Inbox()

    @inbox.on(Note)
    async def pause_the_rest(session, event):
        await write(session, event)
        if event.name == "a":
            await work_types.pause(service.database, "inbox", Note.type, "test")
            await service._handlers.types.read()

    service = harness("receiver", inbox)
    service.deliver(*map(note, "abc"))
    assert service.inbox_states() == ["processed", "waiting", "waiting"]
    resume(service, "inbox", Note)
    service.deliver()
    assert sorted(applied(service)) == list("abc")


def test_handler_can_hold_its_type(harness):
    inbox, calls = Inbox(), []

    @inbox.on_batch(Note)
    async def be_refused(session, batch):
        calls.append(len(batch))
        raise RetryLater(HOUR, hold_type=True)

    service = harness("receiver", inbox)
    service.deliver(*map(note, "abc"))
    service.deliver(note("d"))
    assert (calls, service.sql("SELECT sum(attempts) FROM inbox_messages")) == ([3], [(0,)])


def test_paused_jobs_wait_even_for_a_replica_that_has_not_heard_yet(harness):
    service = harness("receiver")
    add(service, "a")
    pause(service, "jobs", Chore)
    claim_once(service)
    assert service.sql("SELECT state, lease_token, leased_until FROM worker_jobs") == [("scheduled", None, None)]
    service.advance(HOUR)
    assert service.job_states() == ["scheduled"]
    resume(service, "jobs", Chore)
    service.advance()
    assert applied(service) == ["a"]
    with pytest.raises(NotFound):
        pause(service, "jobs", Note)


@pytest.mark.parametrize("new_kind", [Torn, NoteV2])
def test_old_release_leaves_to_the_new_one_what_only_that_handles(harness, replica, new_kind):
    old = harness("receiver", handling(Note))
    old.deliver()
    new = replica(handling(Note, new_kind))
    # It arrives before the old release's next regular reading of the types.
    old.deliver(*story("a", type=new_kind.type), *story("b", "c", start=2))
    assert old.inbox_states() == ["waiting"] * 3
    new.deliver()
    assert applied(old) == list("abc")


def test_type_is_ignored_again_after_a_rollback_but_not_after_an_outage(harness, replica):
    old = harness("receiver", handling(Note))
    replica(handling(Note, Torn))
    let_time_pass(old, for_all=True)
    old.deliver(*story("a", type=Torn.type), *story("b", start=2))
    assert old.inbox_states() == ["waiting", "waiting"]
    let_time_pass(old, for_all=False)
    old.deliver()
    assert old.inbox_states() == ["ignored", "processed"]


def test_value_that_only_the_new_release_allows_is_left_to_it(harness, replica):
    class OldChore(Chore):
        name: Literal["old"]

    class OldNote(Note):
        name: Literal["old"]

    old, new = harness("receiver", handling(OldNote), working(OldChore)), replica(handling(Note), working(Chore))
    add(old, "new job")
    old.advance()
    old.deliver(note("new event"))
    assert old.job_states() + old.inbox_states() == ["retrying", "retrying"]
    new.sql("UPDATE inbox_messages SET next_attempt_at = now()")
    new.deliver()
    new.advance(MINUTE)
    assert applied(new) == ["new event", "new job"]

    # Once the new release has gone, such a value is simply wrong.
    old.advance()
    let_time_pass(old, for_all=False)
    add(old, "newer job")
    old.advance()
    assert old.job_states() == ["done", "failed"]


def test_job_with_a_field_that_only_the_new_release_has_is_left_to_it(harness, replica):
    class NewChore(Chore):
        is_a_dry_run: bool = False

    old, new = harness("receiver", worker=working(Chore)), replica(worker=working(NewChore))
    add(new, NewChore(name="new", is_a_dry_run=True), "old")
    old.advance()
    assert applied(old) == ["old"]
    new.advance(MINUTE)
    assert applied(new) == ["old", "new"]


def test_two_cron_lines_lose_no_tick_and_the_new_one_wins_once_it_is_alone(harness, replica):
    def next_tick():
        return old.sql("SELECT payload ->> 'cron' FROM worker_jobs WHERE state = 'scheduled'")

    old, new = harness("receiver", worker=ticking("* * * * *")), replica(worker=ticking("0 0 29 2 *"))
    for service in (new, old, new):
        service.advance()
    assert next_tick() == [("* * * * *",)]
    let_time_pass(new, for_all=False)
    new.sql("UPDATE worker_jobs SET run_at = now() + '30 s' WHERE state = 'scheduled'")
    new.advance()
    assert next_tick() == [("0 0 29 2 *",)]


def test_tick_of_a_removed_schedule_goes_once_no_replica_has_it(harness, replica):
    old, new = harness("receiver", worker=ticking("0 0 29 2 *")), replica(worker=Worker())
    old.advance()
    new.advance()
    assert new.job_states() == ["scheduled"]
    let_time_pass(new, for_all=False)
    new.advance()
    assert new.job_states() == []


def test_handler_that_raises_is_tried_for_half_an_hour_and_at_least_once_a_minute(harness):
    service, pauses = harness("receiver"), []
    service.deliver(note("a", "raise_key_error"))
    while service.inbox_states() == ["retrying"]:
        pauses += service.sql("SELECT extract(epoch FROM next_attempt_at - now()) FROM inbox_messages")[0]
        service.sql("UPDATE inbox_messages SET next_attempt_at = now()")
        service.deliver()
    assert (max(pauses) <= 60, 27 * 60 < sum(pauses) < 33 * 60, service.inbox_states()) == (True, True, ["failed"])
