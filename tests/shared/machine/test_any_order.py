"""The promises of docs/model.md, on the real code and a real database, whatever happens in whatever order.

`EXAMPLES=2000 pytest tests/shared/machine` tries that many new sequences in place of the usual ones.
"""

import asyncio
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import wraps
from uuid import UUID

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from shared import jobs
from shared.database import Database
from shared.inbox import gaps
from shared.inbox import repairs as inbox_repairs
from shared.jobs import repairs as job_repairs
from shared.outbox import repairs as outbox_repairs
from shared.refusals import Conflict, NotFound
from shared.runner import work_types
from shared.runner.choice import Choice
from shared.runtime import retention
from tests.shared.lab import RECEIVER, SENDER
from tests.shared.machine import replica as stand_ins
from tests.shared.machine.work import ERRORS, EVENTS, JOBS, LimitedJob
from tests.shared.machine.world import World

EXAMPLES = os.getenv("EXAMPLES")
REPAIRS = {"outbox": outbox_repairs, "inbox": inbox_repairs, "jobs": job_repairs}
UNFINISHED = ("pending", "waiting", "scheduled", "running", "retrying", "failed")
MAX_ROUNDS = 60

RELAY_FAULTS = ["freeze before publishing", "freeze after publishing", "nack", "lose the confirm"]
CONSUMER_FAULTS = ["freeze before storing", "freeze before the ack"]
CALL_FAULTS = ["freeze before the call", "freeze after a checkpoint", *ERRORS]

replicas = st.sampled_from([0, 1])
kinds = st.sampled_from(["inbox", "jobs"])
tables = st.sampled_from(list(REPAIRS))
events = st.tuples(st.sampled_from("ab"), st.sampled_from(EVENTS))
# Picks one of whatever there is at the time, so that what is drawn never depends on the database.
picks = st.integers(0, 11)


def faults(*names):
    return st.sampled_from([None, *names])


def pick(choices, number):
    return [choices[number % len(choices)]] if choices else []


def step(method):
    """Runs it with its `fault`, and waits until all is at rest. A repair may be refused."""

    @wraps(method)
    def run(self, **arguments):
        async def to_rest():
            self.world.steps.fault = arguments.get("fault")
            with suppress(Conflict, NotFound):
                await method(self, **arguments)
            await self.world.look()

        self.runner.run(to_rest())

    return run


class Machine(RuleBasedStateMachine):
    def __init__(self, runner, url, database):
        super().__init__()
        self.runner, self.database, self.world = runner, database, World(url, database)

    # The services.

    @initialize(first=st.lists(events, min_size=4, max_size=6), sent=st.integers(0, 4))
    @step
    async def begin(self, first, sent):
        await self.world.open()
        for event in first:
            await self.world.add_event(*event)
        for kind in (*JOBS, *JOBS):
            await self.world.add_job(kind)
        for _ in range(sent):
            await self.world.replicas[0].relay()
            await self.world.look()

    @rule(event=events, job=st.sampled_from(JOBS), is_for_later=st.booleans())
    @step
    async def add_work(self, event, job, is_for_later):
        await self.world.add_event(*event)
        await self.world.add_job(job, timedelta(days=is_for_later))

    @rule(replica=replicas, fault=faults(None, *RELAY_FAULTS))
    @step
    async def relay(self, replica, fault):
        await self.world.replicas[replica].relay()

    @rule(
        replica=replicas,
        chosen=st.lists(picks, min_size=1, max_size=4),
        repeats=st.booleans(),
        fault=faults(*CONSUMER_FAULTS, *CALL_FAULTS),
    )
    @step
    async def deliver(self, replica, chosen, repeats, fault):
        queue, batch = self.world.queue, []
        for number in chosen:
            for message in pick(queue, number):
                batch.append(message)
                if not repeats:
                    queue.remove(message)
        if batch:
            self.world.replicas[replica].consume(batch)
            await self.world.look()
            await self.world.replicas[replica].look_for_work("inbox")

    @rule(replica=replicas, is_later=st.booleans(), fault=faults(*CALL_FAULTS))
    @step
    async def look_for_work(self, replica, is_later, fault):
        if is_later:
            await self.world.let_time_pass()
        for kind in ("inbox", "jobs"):
            await self.world.replicas[replica].look_for_work(kind)

    @rule(which=picks)
    @step
    async def cancel_job(self, which):
        for name in pick(list(self.world.jobs), which):
            async with self.database.session() as session, session.begin():
                await jobs.cancel(session, name)

    @rule()
    @step
    async def remove_finished_rows(self):
        self.world.waived |= self.world.named("inbox", "ignored")
        await retention.purge_batch(self.database, 0)

    # What befalls them.

    @rule()
    @step
    async def let_time_pass(self):
        await self.world.let_time_pass()

    @rule(which=picks, fault=faults(*CALL_FAULTS))
    @step
    async def wake(self, which, fault):
        for frozen in pick(self.world.steps.frozen, which):
            await self._wake(frozen)

    async def _wake(self, frozen):
        world = self.world
        held = {(row.id, row.token) for rows in world.rows.values() for row in rows.values()}
        is_stale = frozen.claims and not any((UUID(claim.id), claim.token) in held for claim in frozen.claims)
        before = world.effects
        world.steps.wake(frozen)
        await world.look()
        assert not is_stale or world.effects == before, "a call that had lost its lease took effect"

    @rule(replica=replicas, fault=faults(*CALL_FAULTS))
    @step
    async def freeze_and_be_taken_over(self, replica, fault):
        """Other rules in a row, which chance would seldom put together."""
        world = self.world
        world.steps.fault = "freeze before the call"
        await self._take_all_there_is(world.replicas[replica])
        world.steps.fault = fault
        await world.let_time_pass()
        await self._take_all_there_is(world.replicas[1 - replica])

    @rule(replica=replicas, upgrade=st.booleans())
    @step
    async def crash(self, replica, upgrade):
        await self.world.restart(replica, upgrade=upgrade)

    # The operator.

    @rule(kind=st.sampled_from(EVENTS + JOBS))
    @step
    async def pause_or_resume(self, kind):
        await self._pause_or_resume(kind)

    async def _pause_or_resume(self, kind):
        named = self.database, "jobs" if kind in JOBS else "inbox", kind.type
        await (work_types.resume(*named) if kind.type in self.world.paused else work_types.pause(*named, "ada"))
        self.world.paused ^= {kind.type}
        await self.world.spread_news()

    @rule(table=tables, which=picks)
    @step
    async def retry(self, table, which):
        for row in pick(list(self.world.rows[table].values()), which):
            async with self.database.session() as session:
                await REPAIRS[table].retry(session, row.id)

    @rule(table=tables, which=picks, as_stray=st.booleans())
    @step
    async def discard(self, table, which, as_stray):
        # A stray's sequence stays free, so the same event may take it after all once its row has been removed.
        operator, options = ("stray", {"stray": True}) if as_stray and table == "inbox" else ("ada", {})
        for name in pick(sorted(self.world.named(table, *UNFINISHED)), which):
            async with self.database.session() as session:
                await REPAIRS[table].discard(session, self.world.rows[table][name].id, operator, **options)

    @rule(kind=kinds, state=st.sampled_from(["failed", "retrying", "ignored"]))
    @step
    async def retry_all(self, kind, state):
        await REPAIRS[kind].retry_all(self.database, Choice(state))

    @rule(kind=st.sampled_from(EVENTS + JOBS), state=st.sampled_from(["failed", "retrying", "ignored"]))
    @step
    async def discard_all(self, kind, state):
        await REPAIRS["jobs" if kind in JOBS else "inbox"].discard_all(self.database, Choice(state, kind.type), "ada")

    @rule(to=st.sampled_from([None, RECEIVER]))
    @step
    async def replay(self, to):
        await outbox_repairs.replay(self.database, datetime.fromtimestamp(0, UTC), to)

    @rule(subject=st.sampled_from([None, "a", "b"]), through=st.none() | st.integers(1, 5))
    @step
    async def skip_gaps(self, subject, through):
        self.world.waived |= await self._skip_gaps(subject, through)

    async def _skip_gaps(self, subject, through):
        """Returns the events that the operator was told would be given up."""
        choice = self.database, SENDER.source, subject, through
        listed = await gaps.list_gaps(*choice, after=("", 0), limit=1000)
        await gaps.skip_gaps(*choice)
        return {f"{gap.subject}/{sequence}" for gap in listed for sequence in range(gap.first, gap.last + 1)}

    # The promises.

    @invariant()
    def promises_hold(self):
        self._note_what_was_given_up()
        self._nothing_is_lost()
        self._one_effect_in_order()
        world = self.world
        assert not world.started_while_paused
        leased = [name[0] for name, row in world.rows["inbox"].items() if row.token]
        assert len(leased) == len(set(leased)), "two events of one aggregate are claimed at once"
        assert sum(isinstance(world.jobs[name], LimitedJob) for name in world.named("jobs", "running")) <= 1
        for name in world.named("jobs", "done"):
            assert world.count_effects(name) == world.jobs[name].parts, f"{name} is done without all its effects"
        for name, count in world.effects_at_end.items():
            assert world.count_effects(name) == count, f"{name} took effect after it was discarded or cancelled"

    def _note_what_was_given_up(self):
        world = self.world
        for table, rows in world.rows.items():
            for name, row in rows.items():
                if row.discarded_by or row.state == "cancelled":
                    world.waived.add(name)
                    # An event that is discarded in the outbox may have left already, unconfirmed.
                    if table != "outbox" and row.discarded_by != "stray":
                        world.effects_at_end.setdefault(name, world.count_effects(name))

    def _nothing_is_lost(self):
        world = self.world
        kept = world.at_the_broker() | world.waived
        for table in world.rows:
            kept |= world.named(table, *UNFINISHED, "ignored")
        assert not self._without_effect() - kept, "it is lost"

    def _without_effect(self):
        world = self.world
        unfinished_jobs = {name for name, job in world.jobs.items() if world.count_effects(name) < job.parts}
        return set(world.events).difference(world.effects) | unfinished_jobs

    def _one_effect_in_order(self):
        world, last = self.world, {}
        assert len(set(world.effects)) == len(world.effects), "an effect is doubled"
        for name in (each for each in world.effects if each not in world.once_ignored):
            lane, _, number = name.partition("/")
            assert int(number) > last.get(lane, 0), f"{name} took effect after a later one"
            passed = {f"{lane}/{each}" for each in range(last.get(lane, 0) + 1, int(number))}
            assert passed <= world.waived | world.once_ignored, f"{name} took effect before an earlier one"
            last[lane] = int(number)

    def teardown(self):
        try:
            if not sys.exception() and self.world.replicas:
                self.runner.run(self._everything_settles())
        finally:
            self.runner.run(self.world.close())

    async def _everything_settles(self):
        """The faults end. The operator resumes, retries what is left to an operator, and gives up nothing more."""
        world = self.world
        await self._crawl_backwards()
        for kind in (each for each in EVENTS + JOBS if each.type in world.paused):
            await self._pause_or_resume(kind)
        if not any(replica.is_upgraded for replica in world.replicas):
            await world.restart(0, upgrade=True)
        await self.database.query("UPDATE worker_jobs SET run_at = now() WHERE state = 'scheduled'")
        await self._every_message_makes_progress()
        for _ in range(MAX_ROUNDS):
            await self._one_calm_round()
            if not (world.queue or any(world.named(table, *UNFINISHED, "ignored") for table in world.rows)):
                return
            for kind, state in (("inbox", "failed"), ("inbox", "ignored"), ("jobs", "failed")):
                if world.named(kind, state):
                    await REPAIRS[kind].retry_all(self.database, Choice(state))
            if not (world.queue or world.named("outbox", "pending")):
                assert await self._skip_gaps(None, None) <= world.waived, "the gap is of nobody's making"
        raise AssertionError(f"it does not settle: {world.rows}")

    async def _one_calm_round(self):
        await self.world.let_time_pass()
        for replica in self.world.replicas:
            await self._take_all_there_is(replica)
        self.promises_hold()

    async def _every_message_makes_progress(self):
        """With no repair at all, each is at last applied, ignored or failed, or has a reason to wait."""
        for _ in range(MAX_ROUNDS):
            await self._one_calm_round()
            gaps_listed = await gaps.list_gaps(self.database, SENDER.source, None, None, after=("", 0), limit=1000)
            blocks = [(gap.subject, gap.message_sequence) for gap in gaps_listed]
            blocks += [(name[0], int(name[2:])) for name in self.world.named("inbox", "failed")]
            unexplained = [
                name
                for name in self.world.named("inbox", "waiting", "retrying")
                if not any(name[0] == subject and int(name[2:]) >= sequence for subject, sequence in blocks)
            ]
            if not unexplained:
                return
        raise AssertionError(f"these wait for no reason: {unexplained}")

    async def _crawl_backwards(self):
        """Delivers what is left, the newest first, and checks the promises at each point where a process could die."""
        world = self.world

        async def crawl():
            await world.look()
            while world.steps.frozen:
                self.promises_hold()
                await self._wake(world.steps.frozen[0])

        world.steps.fault = "freeze everywhere"
        await crawl()
        for _ in range(2):
            await world.replicas[0].relay()
            await crawl()
        while world.queue:
            (replica := world.replicas[len(world.queue) % 2]).consume([world.queue.pop()])
            await crawl()
            await replica.look_for_work("inbox")
            await crawl()
        world.steps.fault = None

    async def _take_all_there_is(self, replica):
        world = self.world
        await replica.relay()
        await world.look()
        if world.queue:
            replica.consume(world.queue)
            world.queue = []
            await world.look()
        for kind in ("inbox", "jobs"):
            await replica.look_for_work(kind)
        await world.look()


@pytest.mark.slow
def test_promises_hold_whatever_happens_in_whatever_order(database_server, monkeypatch):
    database_server.reset_database(RECEIVER)
    url = database_server.database_url(RECEIVER)
    monkeypatch.setattr("shared.outbox.relay.publish", stand_ins.publish)
    with asyncio.Runner() as runner:
        database = Database(url, pool_size=4)
        try:
            run_state_machine_as_test(
                lambda: Machine(runner, url, database),
                settings=settings(
                    max_examples=int(EXAMPLES or 10),
                    stateful_step_count=50,
                    derandomize=not EXAMPLES,
                    database=None,
                    deadline=None,
                    report_multiple_bugs=False,
                    suppress_health_check=list(HealthCheck),
                ),
            )
        finally:
            runner.run(database.close())
