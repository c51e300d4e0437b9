"""Jobs on a real database, with the harness's clock."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from shared import jobs
from shared.database import execute
from shared.jobs import Worker, claims, repairs
from shared.jobs.schedules import Schedule
from shared.runtime.retention import purge_batch
from tests.shared.lab import RECEIVER
from tests.shared.lab.receiver import acts
from tests.shared.lab.receiver.handlers import Chore, LongChore
from tests.shared.runner.test_fork_handlers import effects

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def receiver(harness):
    return harness("receiver")


def add(service, *chores, **options):
    async def in_one_transaction(session):
        async with session.begin():
            for chore in chores:
                jobs.add(session, Chore(name=chore) if isinstance(chore, str) else chore, **options)

    service.call(in_one_transaction)


def claim_once(service):
    """Runs what one claim takes."""

    async def claim_and_finish(_):
        await service._scheduler.claim(service._jobs)
        await asyncio.gather(*service._scheduler.tasks)

    service.call(claim_and_finish)


def cancel(service, key):
    async def commit(session):
        async with session.begin():
            return await jobs.cancel(session, key)

    return service.call(commit)


def test_job_is_added_if_and_only_if_its_transaction_commits(receiver, database_server):
    url = database_server.database_url(RECEIVER).replace("://", "+psycopg://")
    with orm.Session(sa.create_engine(url, poolclass=sa.NullPool)) as session, session.begin():
        savepoint = session.begin_nested()
        jobs.add(session, Chore(name="undone"))
        savepoint.rollback()
        jobs.add(session, Chore(name="kept"))
    receiver.advance()
    assert (effects(receiver), receiver.job_states()) == (["kept"], ["done"])


def test_job_never_starts_early(receiver):
    add(receiver, "after", after=15 * MINUTE)
    add(receiver, "at", at=datetime.now(UTC) + HOUR)
    for step, done in ((14 * MINUTE, []), (MINUTE, ["after"]), (44 * MINUTE, ["after"]), (MINUTE, ["after", "at"])):
        receiver.advance(step)
        assert effects(receiver) == done


@pytest.mark.parametrize(
    "options", [{"at": datetime(2030, 1, 1)}, {"at": datetime.now(UTC), "after": HOUR}, {"key": ""}, {"key": "x" * 256}]
)
def test_ambiguous_time_or_unusable_key_is_refused(receiver, options):
    with pytest.raises(jobs.CannotStore):
        add(receiver, "a", **options)


def test_key_is_held_until_its_job_is_finished(receiver):
    add(receiver, "first", "same transaction", key="k")
    add(receiver, "while unfinished", key="k")
    receiver.advance()
    assert not cancel(receiver, "k")
    add(receiver, "cancelled", key="k")
    assert cancel(receiver, "k")
    add(receiver, "last", key="k")
    receiver.advance()
    assert (effects(receiver), receiver.job_states()) == (["first", "last"], ["done", "cancelled", "done"])


def test_job_can_be_moved_within_one_transaction_and_can_add_its_own_key(harness):
    worker, cancels = Worker(), []

    @worker.on(Chore)
    async def poll(session, chore):
        cancels.append(await jobs.cancel(session, "k"))
        if len(chore.name) < 3:
            jobs.add(session, Chore(name=chore.name + "+"), key="k", after=HOUR)

    async def move(session):
        async with session.begin():
            jobs.add(session, Chore(name="early"), key="k")
            assert await jobs.cancel(session, "k")
            jobs.add(session, Chore(name="a"), key="k")

    service = harness("receiver", worker=worker)
    service.call(move)
    service.advance(DAY)
    assert (service.job_states(), cancels) == (["cancelled", "done", "done", "done"], [False] * 3)


def test_cancel_that_waits_for_a_job_also_stops_its_successor(harness):
    worker, cancelling = Worker(), []

    async def cancel_meanwhile():
        async with service.database.session() as other, other.begin():
            return await jobs.cancel(other, "k")

    @worker.on(Chore)
    async def poll(session, chore):
        jobs.add(session, chore, key="k", after=HOUR)
        await session.commit()
        await execute(session, "SELECT")
        cancelling.append(asyncio.create_task(cancel_meanwhile()))
        while not await service.database.query("SELECT 1 FROM pg_locks WHERE NOT granted"):
            assert not cancelling[0].done()

    service = harness("receiver", worker=worker)
    add(service, "a", key="k")
    service.advance()
    assert service.call(lambda _: cancelling[0])
    assert service.job_states() == ["done", "cancelled"]


@pytest.mark.parametrize("rival", ["cancel", "take over"])
def test_run_that_loses_its_lease_leaves_no_effect(harness, rival):
    worker = Worker()

    @worker.on(Chore)
    async def overtaken(session, chore):
        await acts.write(session, chore.name)
        jobs.add(session, Chore(name="follow-up"))
        if rival == "cancel":
            async with service.database.session() as other, other.begin():
                assert await jobs.cancel(other, "k")
        else:
            await service.database.query("UPDATE worker_jobs SET leased_until = now() - interval '1 s'")
            await claims.take_back_abandoned(service.database, [])
            assert await claims.lease(
                service.database, service._jobs.work, [claims.Wanted(Chore.type, 1)], suspects=False
            )

    service = harness("receiver", worker=worker)
    add(service, "a", key="k")
    service.advance()
    assert effects(service) == []
    assert service.sql("SELECT state, attempts FROM worker_jobs") == [
        ("cancelled" if rival == "cancel" else "running", 0)
    ]


def test_attempts_share_an_id_back_off_to_hours_and_end_in_a_failed_job(harness):
    worker, runs, times = Worker(), [], []

    @worker.on(Chore)
    async def fail(session, chore):
        runs.append(jobs.current(session))
        times.extend(await execute(session, "SELECT worker_now()"))
        if len(runs) <= 10:
            raise ConnectionError("the provider is down")

    service = harness("receiver", worker=worker)
    add(service, "a", key="k")
    service.advance(DAY)
    [(job_id, *row)] = service.sql("SELECT id, state, attempts, last_error FROM worker_jobs")
    assert row == ["failed", 10, "ConnectionError: the provider is down"]
    assert runs == [jobs.Run(job_id, attempt, attempt == 10) for attempt in range(1, 11)]
    assert max(later[0] - earlier[0] for earlier, later in pairwise(times)) > 1.5 * HOUR

    service.call(lambda _: purge_batch(service.database, 0))
    service.call(lambda session: repairs.retry(session, job_id))
    service.advance()
    assert (runs[-1], service.job_states()) == (jobs.Run(job_id, 1, False), ["done"])
    service.call(lambda _: purge_batch(service.database, 0))
    assert service.job_states() == []


def test_every_mistake_is_as_harmless_in_a_job_as_in_a_handler(receiver, monkeypatch):
    monkeypatch.setattr("shared.runner.executor.PAUSE_SECONDS", 3600)
    outcomes = acts.OUTCOMES | {"hang": ("retrying", (), "longer than 2 s")}
    add(receiver, *(Chore(name=act, act=act) for act in outcomes))
    receiver.advance(MINUTE)
    assert effects(receiver) == sorted(
        act + suffix for act, (_, suffixes, _) in outcomes.items() for suffix in suffixes
    )
    for act, state, error in receiver.sql("SELECT payload ->> 'act', state, last_error FROM worker_jobs"):
        expected, _, cause = outcomes[act]
        is_outage = cause == "terminating connection"
        assert state == ("done" if expected == "processed" else "retrying" if is_outage else "failed"), act
        assert cause in error if cause else error is None, act


def test_concurrency_bounds_a_type_which_holds_no_connection_before_its_first_statement(harness):
    class Other(Chore):
        type = "other.v1"

    worker, active, peaks, other_has_run = Worker(), set(), [], asyncio.Event()

    @worker.on(Chore, concurrency=3)
    async def call_outside(session, chore):
        active.add(chore.name)
        await other_has_run.wait()
        peaks.append(len(active))
        active.remove(chore.name)

    @worker.on(Other)
    async def other(session, chore):
        peaks.append(service._scheduler.pool.engine.pool.checkedout())
        other_has_run.set()

    service = harness("receiver", worker=worker)
    add(service, *"abcdefg", Other(name="other"))
    service.advance()
    assert (peaks[0], max(peaks), service.job_states()) == (0, 3, ["done"] * 8)


def test_job_may_be_the_first_statement_of_a_session(receiver):
    async def add_and_commit(session):
        jobs.add(session, Chore(name="a"))
        await session.commit()

    receiver.call(add_and_commit)
    assert receiver.job_states() == ["scheduled"]


def test_key_that_another_type_holds_is_refused_and_a_dropped_job_is_logged_as_that(receiver, caplog):
    with caplog.at_level("INFO"):
        add(receiver, "first", "second", key="k")
    assert [line.args[0].partition(",")[0] for line in caplog.records] == ["job committed", "job not added"]
    with pytest.raises(jobs.CannotStore, match=r"held by a chore\.v1"):
        add(receiver, LongChore(name="other"), key="k")
    with pytest.raises(jobs.CannotStore):
        add(receiver, "first", LongChore(name="same transaction"), key="new")
    assert receiver.job_states() == ["scheduled"]


def test_job_that_meets_a_locked_row_backs_off_and_uses_no_attempt(harness, database_server):
    worker, calls = Worker(), []

    # It waits 0.2 s for the lock, a tenth of the usual, and so the four seconds below stand for forty.
    @worker.on(Chore, seconds=0.8)
    async def call_outside_and_write(session, chore):
        calls.append(chore.name)
        await execute(session, "UPDATE notebooks SET event_count = 1")

    service = harness("receiver", worker=worker)
    service.sql("INSERT INTO notebooks VALUES ('hot')")
    add(service, "a")
    with psycopg.connect(database_server.database_url(RECEIVER)) as holder:
        holder.execute("SELECT FROM notebooks FOR UPDATE")
        service.advance(timedelta(seconds=4))
        assert service.sql("SELECT state, attempts FROM worker_jobs") == [("retrying", 0)]
    service.advance(MINUTE)
    assert (len(calls) <= 6, service.job_states()) == (True, ["done"])


def test_job_of_a_dead_process_goes_ahead_of_a_backlog(harness):
    worker, order = Worker(), []

    @worker.on(Chore, concurrency=1)
    async def note_order(session, chore):
        order.append(chore.name)
        if len(order) == 1:
            service.sql("UPDATE worker_jobs SET leased_until = now() WHERE payload ->> 'name' = 'abandoned'")
            await service._jobs.keep_up()

    service = harness("receiver", worker=worker)
    add(service, "abandoned")
    service.sql("UPDATE worker_jobs SET state = 'running', leased_until = now() + interval '1 hour'")
    add(service, "backlog", "backlog")
    service.advance()
    assert order == ["backlog", "abandoned", "backlog"]


def test_job_that_asks_to_run_later_is_undone_and_uses_no_attempt(harness):
    worker, runs = Worker(), []

    @worker.on(Chore, attempts=1)
    async def be_refused_once(session, chore):
        await acts.write(session, chore.name)
        runs.append(jobs.current(session))
        if len(runs) == 1:
            raise jobs.RetryLater(HOUR)
        if chore.name == "never":
            raise jobs.RetryLater(timedelta.max)

    service = harness("receiver", worker=worker)
    add(service, "a")
    service.advance(59 * MINUTE)
    assert (effects(service), service.job_states()) == ([], ["retrying"])
    service.advance(2 * MINUTE)
    assert (effects(service), runs[1]) == (["a"], runs[0])
    add(service, "never")
    service.advance()
    assert service.job_states() == ["done", "retrying"]


@pytest.mark.parametrize("seconds", [0, -5])
def test_job_that_asks_to_run_again_at_once_waits_a_second(harness, seconds):
    worker, times = Worker(), []

    @worker.on(Chore)
    async def ask_again(session, _):
        times.extend(await execute(session, "SELECT worker_now()"))
        if len(times) < 3:
            raise jobs.RetryLater(timedelta(seconds=seconds))

    service = harness("receiver", worker=worker)
    add(service, "a")
    service.advance(MINUTE)
    assert [later - earlier >= timedelta(seconds=1) for (earlier,), (later,) in pairwise(times)] == [True, True]


def test_job_that_was_claimed_ahead_is_handed_back_while_a_slow_one_runs(harness, monkeypatch):
    monkeypatch.setattr("shared.runner.work.AHEAD_SECONDS", 60)
    monkeypatch.setattr("shared.runner.executor.AHEAD_SECONDS", 0.05)
    worker, started = Worker(), []

    @worker.on(Chore, concurrency=1)
    async def cancel_the_next(session, chore):
        started.append(chore.name)
        if chore.name == "slow":
            assert service.job_states()[-1] == "running"
            while service.job_states()[-1] == "running":  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert await jobs.cancel(session, "k")

    service = harness("receiver", worker=worker)
    add(service, "quick")
    service.advance()
    add(service, "slow")
    add(service, "cancelled", key="k")
    service.advance()
    assert (started, service.job_states()) == (["quick", "slow"], ["done", "done", "cancelled"])


def test_unknown_type_waits_and_a_broken_payload_fails_at_once(receiver):
    receiver.sql(
        "INSERT INTO worker_jobs (id, type, payload, run_at) SELECT gen_random_uuid(), type, '{}', now()"
        " FROM unnest(ARRAY['newer.v1', 'chore.v1']) AS type"
    )
    receiver.advance(DAY)
    assert receiver.sql("SELECT state, attempts FROM worker_jobs ORDER BY type") == [("failed", 1), ("scheduled", 0)]


def scheduled(harness, cron, fails=False):
    worker, ticks = Worker(), []

    @worker.every(cron, attempts=1)
    async def tick(session):
        ticks.extend(await execute(session, "SELECT extract(minute FROM worker_now())::int"))
        assert not fails

    return harness("receiver", worker=worker), ticks


@pytest.mark.parametrize("fails", [False, True])
def test_each_tick_runs_once_and_a_failed_one_stops_no_other(harness, fails):
    minute = (datetime.now(UTC).minute + 30) % 60
    service, ticks = scheduled(harness, f"{minute} * * * *", fails)
    service.advance(3 * HOUR)
    assert ticks == [(minute,)] * 3
    assert service.job_states() == ["failed" if fails else "done"] * 3 + ["scheduled"]


def test_ticks_missed_in_an_outage_run_once_and_a_changed_line_replaces_the_next(harness):
    service, ticks = scheduled(harness, "0 0 1 1 *")
    service.advance()
    service.sql("UPDATE worker_jobs SET id = gen_random_uuid(), run_at = run_at - interval '5 years'")
    service.advance()
    assert (len(ticks), service.job_states()) == (1, ["done", "scheduled"])

    service.sql("""UPDATE worker_jobs SET payload = '{"cron": "older"}', run_at = now() + interval '30 s'""")
    service.advance(MINUTE)
    assert (len(ticks), service.job_states()) == (1, ["done", "scheduled"])


def test_ticks_that_fail_during_an_outage_run_once_afterwards_and_endless_failures_are_shown(harness):
    worker, outage, ticks = Worker(), [True], []

    @worker.every("* * * * *", attempts=20)
    async def tick(session):
        assert not outage
        ticks.append(jobs.current(session).id)

    service = harness("receiver", worker=worker)
    service.advance(12 * MINUTE)
    assert service.sql("SELECT FROM worker_jobs WHERE state = 'retrying'") == [()]
    service.advance(12 * MINUTE)
    assert "failed" in service.job_states()
    outage.clear()
    service.advance(HOUR)
    assert 60 <= len(ticks) <= 61


def test_tick_waits_for_the_one_that_another_replica_is_running(harness):
    service, ticks = scheduled(harness, "* * * * *")
    service.sql(
        "INSERT INTO worker_jobs (id, type, payload, run_at, state, leased_until)"
        " VALUES (gen_random_uuid(), 'schedule.tick', '{}', now(), 'running', now() + interval '1 day')"
    )
    service.advance()
    service.sql("UPDATE worker_jobs SET run_at = now()")
    service.advance()
    assert ticks == []
    service.sql("UPDATE worker_jobs SET state = 'done', finished_at = now() WHERE state = 'running'")
    service.advance()
    assert len(ticks) == 1


def test_ticks_resume_when_a_clock_that_was_a_day_ahead_is_put_right(harness):
    service, ticks = scheduled(harness, "* * * * *")
    service.advance()
    service.sql("UPDATE worker_jobs SET id = gen_random_uuid(), run_at = run_at + interval '1 day'")
    service.advance(MINUTE)
    assert ticks


@pytest.mark.parametrize("day", [datetime(2027, 3, 28, tzinfo=UTC), datetime(2027, 10, 31, tzinfo=UTC)])
def test_tick_comes_once_on_a_day_when_the_clocks_change_whenever_a_replica_asks(day):
    schedule = Schedule("30 2 * * *", "Europe/Berlin")
    moments = [day - 3 * HOUR + 10 * MINUTE * step for step in range(48)]
    assert all(schedule.tick_after(moment) > moment for moment in moments)
    assert len({tick for moment in moments if (tick := schedule.tick_after(moment)) < day + 12 * HOUR}) == 1


@pytest.mark.parametrize(
    ("cron", "zone", "cause"),
    [
        ("61 * * * *", "UTC", "cron line"),
        ("0 0 30 2 *", "UTC", "cron line"),
        ("* * * * *", "Mars", "time zone"),
        ("* * * * *", "Europe", "time zone"),
        ("0 30 2 * * *", "UTC", "five fields"),
        (" ", "UTC", "five fields"),
    ],
)
def test_bad_schedule_stops_start_up(cron, zone, cause):
    with pytest.raises(ValueError, match=cause):
        Worker().every(cron, timezone=zone)
