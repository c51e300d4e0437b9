"""Each call of a handler or job is one real transaction, in which SQLAlchemy does what its documentation says."""

import asyncio
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import text

from orderflow.proxy import Proxy
from shared.database import execute
from shared.inbox import Inbox
from shared.jobs import Worker
from shared.runner import claims
from shared.runner.pool import WorkPool
from shared.testing.postgres import query
from shared.testing.waiting import until
from tests.shared.jobs.test_jobs import MINUTE, add
from tests.shared.lab import RECEIVER, Note, Notebook, note
from tests.shared.lab.receiver import acts
from tests.shared.lab.receiver.handlers import Chore

SERIALIZABLE = {"isolation_level": "SERIALIZABLE"}


@pytest.fixture(params=["handler", "job"])
def run(request, harness):
    """`run(code, *names)` calls the code for each name, until no retry is left, and returns the service."""

    def run(code, *names, before="SELECT"):
        inbox, worker = Inbox(), Worker()
        inbox.on(Note)(worker.on(Chore, attempts=1, concurrency=1)(code))
        service = run.service = harness("receiver", inbox, worker, handler_attempts=1, handler_seconds=60)
        service.sql(before)
        if request.param == "job":
            add(service, *names)
            service.advance(MINUTE)
        else:
            service.deliver(*map(note, names))
            until("the retries", lambda: service.deliver() or "retrying" not in service.inbox_states())
        return service

    return run


def states(service):
    return ["done" if state == "processed" else state for state in service.inbox_states() + service.job_states()]


def test_forty_pieces_of_work_are_forty_transactions(run):
    transactions = set()

    async def look(session, _):
        transactions.update(await execute(session, "SELECT pg_current_xact_id()::text"))

    run(look, *map(str, range(40)))
    assert len(transactions) == 40


@pytest.mark.parametrize("in_block", [False, True])
def test_isolation_level_holds_and_a_serialization_failure_runs_the_code_again(run, in_block):
    levels = []

    async def spend(session, _):
        if in_block:
            await session.begin()
        await session.connection(execution_options=SERIALIZABLE)
        levels.extend(await execute(session, "SHOW transaction_isolation"))
        book = await session.get(Notebook, "one")
        if len(levels) == 1:
            run.service.sql("UPDATE notebooks SET event_count = event_count - 60")
        book.event_count -= 30
        await session.commit()

    service = run(spend, "a", before="INSERT INTO notebooks VALUES ('one', 100)")
    assert (levels, states(service)) == ([("serializable",)] * 2, ["done"])
    assert service.sql("SELECT event_count FROM notebooks") == [(10,)]


def test_renewing_the_lease_of_a_serializable_call_does_not_make_it_fail(run):
    calls = []

    async def outlast_a_renewal(session, _):
        await session.connection(execution_options=SERIALIZABLE)
        if not calls:
            await execute(session, "SELECT 1")
            for queue in run.service._scheduler.queues:
                await claims.renew(run.service.database, queue.table, list(queue.in_flight))
        calls.append(await execute(session, "SELECT 1"))

    assert (states(run(outlast_a_renewal, "a")), len(calls)) == (["done"], 1)


def test_first_statement_may_set_the_isolation_level_and_the_lease_is_then_held(run):
    levels = []

    async def choose_in_sql(session, _):
        await session.exec(text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
        await session.exec(text("SET LOCAL search_path = pg_catalog"))
        levels.extend(await execute(session, "SELECT current_setting('transaction_isolation')"))
        for queue in run.service._scheduler.queues:
            await claims.renew(run.service.database, queue.table, list(queue.in_flight))

    assert (states(run(choose_in_sql, "a")), levels) == (["done"], [("serializable",)])


@pytest.mark.parametrize("after_a_commit", [False, True])
def test_lock_table_comes_before_the_snapshot(run, after_a_commit):
    counts = []

    async def lock_and_count(session, _):
        await session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
        if after_a_commit:
            await session.commit()
        async with run.service.database.session() as other:
            await execute(other, "INSERT INTO notebooks VALUES ('before the lock')")
            locking = asyncio.create_task(session.exec(text("LOCK TABLE notebooks")))
            while not run.service.sql("SELECT FROM pg_locks WHERE NOT granted"):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await other.commit()
        await locking
        counts.extend(await execute(session, "SELECT count(*) FROM notebooks"))

    assert (states(run(lock_and_count, "a")), counts) == (["done"], [(1,)])


@pytest.mark.parametrize("fault", ["raise_key_error", "collide", "break_a_deferred_constraint", "commit_then_raise"])
def test_call_that_fails_gives_its_connection_back_with_nothing_left_on_it(run, fault):
    seen = set()

    async def leave_things_and_fail(session, work):
        seen.update(
            await execute(
                session,
                "SELECT pg_backend_pid(), coalesce(current_setting('app.left', true), ''),"
                " (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')",
            )
        )
        await execute(session, "SELECT set_config('app.left', 'behind', false), pg_advisory_lock(1)")
        await (acts.collide(session) if fault == "collide" else getattr(acts, fault)(session, work.name))

    assert states(run(leave_things_and_fail, *"abc")) == ["failed"] * 3
    assert [row[1:] for row in seen] == [("", 0)]


@pytest.mark.parametrize("first_fails", [False, True])
def test_driver_that_a_call_has_kept_never_reaches_the_next_calls_transaction(run, first_fails):
    kept = []

    async def use_the_first_driver(session, work):
        kept.append(await acts.driver_of(session))
        with suppress(psycopg.OperationalError):
            await kept[0].execute("INSERT INTO effects (name) VALUES (%s)", [work.name])
        assert not (first_fails and work.name == "a")

    assert run(use_the_first_driver, "a", "b").sql("SELECT name FROM effects") == ([] if first_fails else [("a",)])


def test_setting_on_a_second_connection_reaches_no_later_call(run):
    seen = []

    async def set_it_elsewhere(session, _):
        async with session.bind.begin() as second:
            seen.append(await second.scalar(text("SELECT current_setting('app.tenant', true)")))
            await second.execute(text("SET app.tenant = 'a'"))

    run(set_it_elsewhere, "a", "b")
    assert seen == [None, None]


def test_types_that_share_a_connection_each_have_their_own_time_limits(harness):
    inbox, worker, seen = Inbox(), Worker(), []

    @inbox.on(Note, seconds=4)
    @worker.on(Chore, seconds=90)
    async def look(session, _):
        seen.extend(
            await execute(session, "SELECT current_setting('statement_timeout'), current_setting('lock_timeout')")
        )

    service = harness("receiver", inbox, worker, work_pool_size=1)
    for names in ("ab", "cd"):
        service.deliver(*map(note, names))
        add(service, *names)
        service.advance()
    assert seen == ([("5s", "1s")] * 2 + [("91s", "2s")] * 2) * 2


def test_isolation_level_of_one_call_does_not_reach_the_next(run):
    levels = []

    async def look(session, _):
        await session.connection(execution_options={} if levels else SERIALIZABLE)
        levels.extend(await execute(session, "SHOW transaction_isolation"))

    run(look, "a", "b")
    assert levels == [("serializable",), ("read committed",)]


def test_code_that_commits_row_by_row_holds_a_few_locks(run):
    held = []

    async def commit_each(session, _):
        for number in range(200):
            session.add(Notebook(subject=str(number)))
            await session.commit()
        held.extend(await execute(session, "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()"))

    assert run(commit_each, "a").sql("SELECT count(*) FROM notebooks") == [(200,)]
    assert held[0][0] < 15


@pytest.mark.parametrize("ending", ["returns", "raises", "raises in a block"])
def test_advisory_lock_does_not_outlive_its_call(run, ending):
    async def take_lock(session, _):
        if ending == "raises in a block":
            async with session.begin():
                await execute(session, "SELECT pg_advisory_lock(1), 1 / (random() * 0)::int")
        await execute(session, "SELECT pg_advisory_lock(1)")
        assert ending == "returns"

    service = run(take_lock, "a")
    until("the lock to be freed", lambda: not service.sql("SELECT FROM pg_locks WHERE locktype = 'advisory'"), 5)


def test_after_commit_hook_fires_only_for_the_real_commit(run):
    fired = []

    async def commit_in_every_way(session, work):
        sqlalchemy.event.listen(session.sync_session, "after_commit", lambda _: fired.append(work.name))
        async with session.begin():
            await acts.write(session, work.name)
        await execute(session, "SELECT")
        await session.commit()
        if work.name == "bad":
            await acts.break_a_deferred_constraint(session, work.name)

    assert (states(run(commit_in_every_way, "bad", "good")), fired) == (["failed", "done"], ["good"])


def test_after_commit_hook_that_raises_does_not_undo_the_verdict(run):
    async def add_hook(session, _):
        sqlalchemy.event.listen(session.sync_session, "after_commit", lambda _: 1 / 0)

    assert states(run(add_hook, "a", "b")) == ["done", "done"]


def test_code_that_uses_its_session_twice_at_once_fails_with_that_cause(run):
    async def read_both(session, _):
        await asyncio.gather(session.get(Notebook, "a"), session.get(Notebook, "b"))

    service = run(read_both, "a")
    assert states(service) == ["failed"]
    open_transactions = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'"
    until(
        "its connection to be gone",
        lambda: service.call(lambda _: asyncio.sleep(0.05, not service.sql(open_transactions))),
        5,
    )


def test_role_and_settings_of_a_call_hold_for_its_deferred_triggers_and_reach_no_further(run, database_server):
    admin, seen = database_server.postgres.url(), []
    # This also makes the service's own role, if no test has yet.
    database_server.reset_database(RECEIVER)
    query(admin, "DROP ROLE IF EXISTS tenant; CREATE ROLE tenant ROLE receiver")
    check = """
        CREATE FUNCTION check_tenant() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN ASSERT current_setting('app.tenant') = NEW.name; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER check_tenant AFTER INSERT ON effects DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION check_tenant()
    """

    async def as_tenant(session, work):
        seen.extend(await execute(session, "SELECT current_user, coalesce(current_setting('app.tenant', true), '')"))
        await execute(session, "INSERT INTO effects (name) VALUES (%(name)s)", name=work.name)
        await session.exec(text("SELECT set_config('app.tenant', :name, false)"), params={"name": work.name})
        await execute(session, "SET ROLE tenant")

    assert (states(run(as_tenant, "a", "b", before=check)), seen) == (["done"] * 2, [("receiver", "")] * 2)


@pytest.mark.parametrize("when", ["in its code", "before its first statement", "until it is cut"])
def test_call_on_a_silent_server_uses_no_attempt(harness, database_server, when):
    worker = Worker()

    @worker.on(Chore, seconds=0.5, attempts=1)
    async def meet_silence(session, _):
        await execute(session, "SELECT")
        if when == "before its first statement":
            # The connection goes back to the pool, and must be given this type's time limits again.
            await session.rollback()
        if when == "until it is cut":
            asyncio.get_running_loop().call_later(1, network.cut)
        network.silence()
        await execute(session, "SELECT")

    service = harness("receiver", worker=worker)
    add(service, "a")
    with Proxy(database_server.postgres.port) as network:
        service._scheduler._executor._pool = WorkPool(database_server.database_url(RECEIVER, network.port), 1)
        service.advance()
    assert service.sql("SELECT state, attempts FROM worker_jobs") == [("retrying", 0)]


def test_code_that_ignores_being_cancelled_frees_its_locks_and_cannot_commit(harness):
    worker, let_go, tasks = Worker(), asyncio.Event(), []

    @worker.on(Chore, seconds=0.5, attempts=1)
    async def carry_on(session, chore):
        tasks.append(asyncio.current_task())
        await acts.write(session, chore.name)
        while not let_go.is_set():
            with suppress(asyncio.CancelledError):
                await let_go.wait()

    service = harness("receiver", worker=worker)
    add(service, "a")
    service.advance()
    until(
        "its locks to be freed", lambda: not service.sql("SELECT FROM pg_locks WHERE relation = 'effects'::regclass"), 5
    )
    let_go.set()
    service.call(lambda _: tasks[0])
    assert (service.job_states(), service.sql("TABLE effects")) == (["failed"], [])
