"""Jobs in real processes, which need no broker."""

import json
from functools import partial
from itertools import pairwise

import pytest
from psycopg.types.json import Jsonb

from orderflow.proxy import Proxy
from shared.jobs.limits import SLACK_SECONDS
from shared.testing.waiting import until
from tests.shared.lab import RECEIVER


def add(site, name, act="behave", kind="chore.v1", seconds=0):
    site.sql(
        "receiver",
        "INSERT INTO worker_jobs (id, type, payload, run_at)"
        " VALUES (gen_random_uuid(), %s, %s, now() + make_interval(secs => %s))",
        kind,
        Jsonb({"name": name, "act": act}),
        seconds,
    )


def await_jobs(site, rows, count=1):
    until(f"{count} jobs with {rows}", lambda: site.count("receiver", f"worker_jobs WHERE {rows}") == count)


def test_replicas_run_each_job_and_each_tick_once_and_never_early(site):
    site.environment["RECEIVER_CRON"] = "0 0 1 1 *"
    site.start("receiver", "receiver")
    for number in range(40):
        add(site, str(number), seconds=number / 40)
    await_jobs(site, "type = 'chore.v1' AND state = 'done'", 40)
    for number in range(1, 4):
        # A tick is due by its row, so there is no need to wait for the new year.
        hasten = "UPDATE worker_jobs SET id = gen_random_uuid(), run_at = now() WHERE key = type RETURNING 1"
        until("the next tick", partial(site.sql, "receiver", hasten))
        await_jobs(site, "type = 'schedule.tick' AND state = 'done'", number)
    assert not site.sql("receiver", "SELECT name FROM effects GROUP BY name HAVING count(*) > 1")
    assert not site.count("receiver", "worker_jobs WHERE finished_at < run_at")


@pytest.mark.slow
def test_job_that_blocks_its_event_loop_for_longer_than_a_lease_runs_once(site):
    site.start("receiver", "receiver")
    add(site, "blocking", "block_the_event_loop", "long-chore.v1")
    await_jobs(site, "state = 'done'")
    assert site.sql("receiver", "SELECT last_value FROM effects_turn_seq") == [(1,)]


@pytest.mark.slow
def test_job_that_kills_the_process_ends_failed_and_those_beside_it_do_not(site):
    for number in range(3):
        add(site, str(number), "dawdle")
    # It has ten attempts, and is given five deaths.
    add(site, "deadly", "kill_the_process", "long-chore.v1")
    receiver = site.spawn("receiver")

    def supervise():
        if not receiver.running:
            # Saves waiting out the leases.
            site.sql("receiver", "UPDATE worker_jobs SET leased_until = now() WHERE state = 'running'")
            receiver.spawn()
        return site.count("receiver", "worker_jobs WHERE state IN ('done', 'failed')") == 4

    until("all to be settled", supervise, 120)
    assert site.sql("receiver", "SELECT state, attempts, last_error FROM worker_jobs WHERE attempts > 0") == [
        ("failed", 5, "CannotHandle: the process died each time that this ran")
    ]
    assert site.sql("receiver", "SELECT name FROM effects ORDER BY name") == [("0",), ("1",), ("2",)]


def test_outage_uses_no_attempt_and_sigterm_hands_back_what_does_not_finish(site):
    with Proxy(site.servers.postgres.port) as network:
        [receiver] = site.start("receiver", database_url=site.servers.database_url(RECEIVER, network.port))
        add(site, "cut off", "hang_in_a_query", "long-chore.v1")
        until("its query", lambda: site.count("receiver", "pg_stat_activity WHERE wait_event = 'PgSleep'"))
        network.refusing = True
        network.cut()
        until(
            "the outage to be felt", lambda: any(each["task"] == "scheduler" for each in receiver.logged("interrupted"))
        )
        network.refusing = False
        await_jobs(site, "state = 'retrying' AND attempts = 0 AND open_runs = 0")

        site.sql("receiver", "DELETE FROM worker_jobs")
        add(site, "endless", "hang", "long-chore.v1")
        add(site, "nearly done", "take_a_second", "long-chore.v1")
        await_jobs(site, "state = 'running'", 2)
        assert receiver.stop(seconds=15) == 0
    assert site.sql("receiver", "SELECT state, attempts, run_at <= now() FROM worker_jobs ORDER BY state") == [
        ("done", 0, True),
        ("scheduled", 0, True),
    ]
    assert site.sql("receiver", "SELECT name FROM effects") == [("nearly done",)]


def test_process_with_its_worker_off_runs_no_job_but_tells_the_workers_of_its_release(site):
    [receiver] = site.start("receiver", worker_enabled=False)
    assert site.count("receiver", "work_types WHERE type = 'chore.v1' AND version <> ''") == 1
    assert "job types" in receiver.logged("started")[0]["tasks"]


@pytest.mark.slow
def test_rate_and_running_limit_hold_over_three_replicas_through_a_kill(site):
    first, *_ = site.start("receiver", "receiver", "receiver")
    for number in range(40):
        add(site, str(number), kind="paced-chore.v1")
    until("a good start", lambda: site.count("receiver", "worker_jobs WHERE state = 'done'") >= 10)
    first.kill()

    def all_done():
        # Saves waiting out the leases.
        site.sql("receiver", "UPDATE worker_jobs SET leased_until = now() WHERE leased_until < now() + '8 s'")
        return site.count("receiver", "worker_jobs WHERE state = 'done'") == 40

    until("all to be done", all_done)
    seen = [json.loads(name) for (name,) in site.sql("receiver", "SELECT name FROM effects")]
    starts = sorted(each["claimed_at"] for each in seen)
    assert (len(seen), max(each["running"] for each in seen) <= 2) == (40, True)
    assert min(later - earlier for earlier, later in pairwise(starts)) > 0.1 - SLACK_SECONDS - 0.005


@pytest.mark.slow
def test_long_job_does_each_row_once_through_two_kills_and_a_sigterm(site):
    [receiver] = site.start("receiver")
    site.sql("receiver", "INSERT INTO notebooks VALUES ('20000')")
    add(site, "long", kind="long-haul.v1")
    for rows, end in ((20_000, receiver.kill), (80_000, receiver.kill), (140_000, receiver.stop)):
        # The job waits, with writes that it has not committed, at the row that the notebook names.
        site.sql("receiver", "UPDATE notebooks SET subject = %s", str(rows))
        site.sql("receiver", "UPDATE worker_jobs SET leased_until = now()")
        await_jobs(site, f"progress = '{rows}'")
        end()
        receiver.start()
    site.sql("receiver", "DELETE FROM notebooks")
    await_jobs(site, "state = 'done' AND attempts = 0")
    assert site.sql("receiver", "SELECT count(*), count(DISTINCT name) FROM effects") == [(200_000, 200_000)]
