"""Real processes under a backlog: who waits for whom, and how many connections that takes."""

import time
from contextlib import ExitStack, suppress

import psycopg
import pytest

from shared.testing.waiting import until
from tests.shared.inbox.test_consumer import await_effects, publish
from tests.shared.jobs.test_worker import add, await_jobs
from tests.shared.lab import RECEIVER, BatchedNote, note

SLOTS = 10
BURSTS = """
INSERT INTO worker_jobs (id, type, payload, run_at)
SELECT gen_random_uuid(), 'numbered-' || kind || '.v1',
    jsonb_build_object('name', gen_random_uuid(), 'act', %s::text), now()
FROM generate_series(0, %s - 1) AS kind, generate_series(1, %s) AS n
"""
CONNECTIONS = "pg_stat_activity WHERE usename = current_user AND pid <> pg_backend_pid()"
CLAIMED = "inbox_messages WHERE lease_token IS NOT NULL"


def await_count(deployment, rows, number):
    until(f"{number} of {rows}", lambda: deployment.count("receiver", rows) == number)


def test_bursts_of_thirty_types_share_a_few_connections_and_all_finish(site):
    site.environment["RECEIVER_MORE_TYPES"] = "30"
    [receiver] = site.start("receiver")
    site.sql("receiver", BURSTS, "dawdle", 30, 12)
    counts = []

    def all_done():
        counts.append(site.count("receiver", CONNECTIONS))
        assert receiver.http.get("/metrics").is_success
        return not site.count("receiver", "worker_jobs WHERE state <> 'done' OR last_error IS NOT NULL")

    until("all to be done", all_done, 120)
    # Every call ran once, though most of them had to wait for a connection.
    assert site.sql("receiver", "SELECT last_value FROM effects_turn_seq") == [(360,)]
    assert 13 <= max(counts) <= 32


def test_waiting_for_a_connection_is_not_a_calls_time(site):
    site.start("receiver", work_pool_size=1)
    add(site, "holder", "wait_until_let_go", "long-chore.v1")
    await_count(site, "pg_stat_activity WHERE state = 'idle in transaction'", 1)
    add(site, "has two seconds")
    await_jobs(site, "type = 'chore.v1' AND state = 'running' AND run_at < now() - interval '3 s'")
    site.sql("receiver", "INSERT INTO notebooks VALUES ('go')")
    await_jobs(site, "state = 'done' AND attempts = 0", 2)


@pytest.mark.slow
def test_server_that_refuses_connections_gets_the_idle_ones_back_and_the_work_is_done(site):
    site.environment["RECEIVER_MORE_TYPES"] = "4"
    [first] = site.start("receiver")
    site.sql("receiver", BURSTS, "dawdle", 4, 10)
    await_jobs(site, "state = 'done'", 40)
    url = site.servers.database_url(RECEIVER)
    with ExitStack() as others:
        watcher = others.enter_context(psycopg.connect(url, autocommit=True))
        with suppress(psycopg.OperationalError):
            while True:
                others.enter_context(psycopg.connect(url))
        # A second replica can have no connection until the first gives up those of its burst.
        second = site.spawn("receiver")
        until("the second to be refused", lambda: second.logged("interrupted"))
        until("the second to be let in", lambda: second.answers("/readyz"))
        first.kill()
        watcher.execute(BURSTS, ["behave", 4, 10])
        until("the jobs", lambda: watcher.execute("SELECT count(*) FROM effects").fetchall() == [(80,)])


def test_types_that_hang_with_their_connections_hold_up_neither_another_job_nor_a_handler(deployment):
    deployment.environment["RECEIVER_MORE_TYPES"] = "2"
    deployment.start("receiver")
    deployment.sql("receiver", BURSTS, "hang", 2, 20)
    await_jobs(deployment, "state = 'running'", 2 * SLOTS)
    until(
        "them to take what they can",
        lambda: deployment.count("receiver", f"{CONNECTIONS} AND state ^@ 'idle in'") >= 10,
    )
    add(deployment, "job")
    publish(deployment, note("event"))
    await_effects(deployment, 2)


@pytest.mark.slow
def test_backlog_waits_in_the_table_for_any_replica_and_holds_up_no_other_type(deployment):
    publish(deployment, *(note(str(number), "wait_until_let_go") for number in range(200)))
    [first] = deployment.start("receiver", handler_seconds=600)
    await_count(deployment, "inbox_messages", 200)
    await_count(deployment, CLAIMED, SLOTS)
    publish(deployment, note("quick", kind=BatchedNote))
    await_effects(deployment, 1)
    [second] = deployment.start("receiver", handler_seconds=600)
    await_count(deployment, CLAIMED, 2 * SLOTS)

    # A death casts suspicion only on what was claimed, and a shutdown on nothing.
    first.kill()
    assert second.stop(seconds=15) == 0
    assert deployment.sql(
        "receiver",
        "SELECT state, open_runs, last_error, count(*) FROM inbox_messages WHERE finished_at IS NULL"
        " GROUP BY 1, 2, 3 ORDER BY 2",
    ) == [("waiting", 0, None, 200 - SLOTS), ("waiting", 1, None, SLOTS)]


@pytest.mark.slow
def test_call_that_runs_out_of_time_after_the_database_has_stalled_uses_no_attempt(deployment):
    [receiver] = deployment.start("receiver", handler_seconds=8, handler_attempts=1)
    publish(deployment, note("stalled", "hang"))
    await_count(deployment, "pg_stat_activity WHERE state ^@ 'idle in' AND query ^@ 'INSERT INTO effects'", 1)
    deployment.servers.postgres.process.pause()
    try:
        time.sleep(5)  # The length of the fault.
    finally:
        deployment.servers.postgres.process.resume()
    # With the database in order, the next call's time is its own.
    await_count(deployment, "inbox_messages WHERE state = 'failed'", 1)
    assert {line["attempts"] for line in receiver.logged("event retrying")} == {0}


def test_slow_handlers_are_each_called_once(deployment):
    publish(deployment, *(note(str(number), "take_a_second") for number in range(25)))
    deployment.start("receiver", handler_seconds=600)
    await_effects(deployment, 25)
    assert deployment.sql("receiver", "SELECT last_value FROM effects_turn_seq") == [(25,)]


@pytest.mark.slow
def test_process_runs_one_suspect_at_a_time_whether_message_or_job(deployment):
    [receiver] = deployment.start("receiver", handler_seconds=600)
    publish(deployment, *(note(name, "wait_until_let_go") for name in "ab"))
    for name in "cd":
        add(deployment, name, "wait_until_let_go", "long-chore.v1")
    await_count(deployment, CLAIMED, 2)
    await_jobs(deployment, "state = 'running'", 2)
    receiver.kill()
    deployment.sql("receiver", "UPDATE inbox_messages SET open_runs = 2, next_attempt_at = now()")
    deployment.sql("receiver", "UPDATE worker_jobs SET open_runs = 2, leased_until = now()")
    receiver.start()
    # Once both kinds have had their turn, as these two show.
    add(deployment, "job")
    publish(deployment, note("event"))
    await_effects(deployment, 2)
    suspects = (
        "(SELECT open_runs FROM inbox_messages UNION ALL SELECT open_runs FROM worker_jobs) AS each WHERE open_runs = 3"
    )
    assert deployment.count("receiver", suspects) == 1
    deployment.sql("receiver", "INSERT INTO notebooks VALUES ('go')")
    await_effects(deployment, 6)
