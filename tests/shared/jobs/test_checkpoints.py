"""Long jobs, which commit as they go."""

import asyncio
import re
from contextlib import suppress

import pytest

from shared import jobs
from shared.database import execute
from shared.jobs import Worker, claims
from shared.runner import work_types
from tests.shared.jobs.test_jobs import HOUR, MINUTE, add
from tests.shared.lab.receiver import acts
from tests.shared.lab.receiver.handlers import Chore
from tests.shared.runner.test_fork_handlers import effects


def running(harness, function, **options):
    worker = Worker()
    worker.on(Chore, **options)(function)
    service = harness("receiver", worker=worker)
    add(service, "a", key="k")
    return service


def test_checkpoint_commits_frees_locks_and_is_where_the_next_attempt_begins(harness):
    began_at = []

    async def count(session, _):
        began_at.append(done := jobs.current(session).progress)
        for step in range(done["step"] + 1 if done else 1, 5):
            await execute(session, "SELECT pg_advisory_xact_lock(1)")
            await acts.write(session, str(step))
            await session.commit()
            assert (step, len(began_at)) != (3, 1)
            await jobs.checkpoint(session, {"step": step})
            assert jobs.current(session).progress == {"step": step}
            assert len(effects(service)) == len(service.outbox()) == step
            assert service.sql("SELECT FROM pg_locks WHERE locktype = 'advisory'") == []

    service = running(harness, count)
    service.advance(MINUTE)
    assert (began_at, effects(service), service.job_states()) == ([None, {"step": 2}], list("1234"), ["done"])


@pytest.mark.parametrize(("gets_further", "state"), [(True, "done"), (False, "failed")])
def test_progress_gives_a_job_fresh_attempts(harness, gets_further, state):
    async def fail_after_each_step(session, _):
        done = jobs.current(session).progress or 0
        await jobs.checkpoint(session, done + 1 if gets_further else 1)
        assert done == 5

    service = running(harness, fail_after_each_step, attempts=2)
    service.advance(HOUR)
    assert service.job_states() == [state]


def test_checkpoint_renews_the_lease(harness):
    async def outlast_the_lease(session, _):
        assert jobs.current(session).progress is None
        service.sql("UPDATE worker_jobs SET leased_until = now()")
        await jobs.checkpoint(session, 1)
        await claims.take_back_abandoned(service.database, [])

    service = running(harness, outlast_the_lease)
    service.advance()
    assert service.job_states() == ["done"]
    assert service.sql("SELECT leased_until > finished_at FROM worker_jobs") == [(True,)]


def test_isolation_level_outlasts_checkpoints(harness):
    levels = []

    async def look(session, _):
        await session.connection(execution_options={"isolation_level": "SERIALIZABLE"})
        for step in range(3):
            levels.extend(await execute(session, "SHOW transaction_isolation"))
            await jobs.checkpoint(session, step)

    service = running(harness, look)
    service.advance()
    assert (levels, service.job_states()) == ([("serializable",)] * 3, ["done"])


def test_job_that_gets_further_is_a_suspect_no_longer(harness):
    seen = []

    async def look(session, _):
        for progress in (1, 2):
            await jobs.checkpoint(session, progress)
            seen.append((service._scheduler._suspect.is_suspect, *service.sql("SELECT open_runs FROM worker_jobs")[0]))

    service = running(harness, look)
    service.sql("UPDATE worker_jobs SET state = 'running', leased_until = now(), open_runs = 2, progress = '1'")
    service.advance()
    assert seen == [(True, 3), (False, 1)]


def test_each_checkpoint_starts_the_time_anew_and_a_time_out_says_where_it_was(harness):
    async def dawdle_then_hang(session, _):
        for step in range(6):
            await asyncio.sleep(0.25)
            await jobs.checkpoint(session, step)
        await acts.hang(session, "")

    service = running(harness, dawdle_then_hang, seconds=1, attempts=1)
    service.advance()
    [(progress, error)] = service.sql("SELECT progress, last_error FROM worker_jobs")
    assert progress == 5
    assert re.search(r"longer than 1 s, and was at line \d+ of \S+acts, in hang\. .*jobs\.checkpoint", error)


@pytest.mark.parametrize("rival", ["state = 'cancelled', lease_token = NULL", "lease_token = gen_random_uuid()"])
def test_nothing_commits_after_the_lease_is_lost_even_if_the_job_swallows_the_error(harness, rival):
    async def go_on_regardless(session, _):
        await acts.write(session, "kept")
        await jobs.checkpoint(session, 1)
        service.sql(f"UPDATE worker_jobs SET {rival}")
        for step in (2, 3):
            with suppress(Exception):
                await acts.write(session, f"lost {step}")
                await jobs.checkpoint(session, step)

    service = running(harness, go_on_regardless)
    service.advance()
    assert (effects(service), service.sql("SELECT progress, attempts FROM worker_jobs")) == (["kept"], [(1, 0)])


def test_job_that_swallows_a_failed_checkpoint_is_not_done(harness):
    async def skip_a_part(session, _):
        await execute(session, "INSERT INTO pages VALUES ('of no notebook')")
        with suppress(Exception):
            await jobs.checkpoint(session, 1)
        await session.rollback()
        await acts.write(session, "the rest")

    service = running(harness, skip_a_part, attempts=1)
    service.advance()
    assert (effects(service), service.job_states()) == ([], ["failed"])


def test_pause_stops_a_long_job_at_its_next_checkpoint(harness):
    async def count(session, _):
        for step in range(jobs.current(session).progress or 0, 3):
            await acts.write(session, str(step))
            if step == 1:
                await work_types.pause(service.database, "jobs", Chore.type, "test")
                await service._jobs.types.read()
            await jobs.checkpoint(session, step + 1)

    service = running(harness, count, attempts=1)
    service.advance(HOUR)
    assert (effects(service), service.job_states()) == (["0", "1"], ["scheduled"])
    service.call(lambda _: work_types.resume(service.database, "jobs", Chore.type))
    service.advance()
    assert (effects(service), service.job_states()) == (["0", "1", "2"], ["done"])


def test_job_that_adds_its_successor_before_a_checkpoint_is_still_unfinished(harness):
    async def add_successor_and_fail(session, chore):
        if jobs.current(session).progress is None:
            jobs.add(session, chore, key="k", after=HOUR)
            await jobs.checkpoint(session, True)
            raise ConnectionError

    service = running(harness, add_successor_and_fail)
    service.advance(MINUTE)
    assert service.sql("SELECT state, attempts FROM worker_jobs ORDER BY state") == [("done", 1), ("scheduled", 0)]


def test_tick_that_replaces_a_failed_one_goes_on_from_its_checkpoint(harness):
    worker, began_at = Worker(), []

    @worker.every("* * * * *")
    async def tick(session):
        began_at.append(jobs.current(session).progress)
        if len(began_at) == 1:
            await jobs.checkpoint(session, "half")
            raise jobs.RetryLater(HOUR)

    harness("receiver", worker=worker).advance(3 * MINUTE)
    assert began_at[:3] == [None, "half", None]


@pytest.mark.parametrize("progress", [object(), "x" * 70_000], ids=["not JSON", "too long"])
def test_progress_that_cannot_be_stored_fails_the_job_at_once(harness, progress):
    service = running(harness, lambda session, _: jobs.checkpoint(session, progress))
    service.advance()
    assert service.sql("SELECT state FROM worker_jobs WHERE last_error LIKE 'CannotStore: a job''s progress%%'") == [
        ("failed",)
    ]
