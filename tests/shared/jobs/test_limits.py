"""`max_running`, `max_per_second`, `per` and holds, with the harness's clock."""

import asyncio
from datetime import timedelta
from itertools import pairwise

import pytest
from pydantic import Field

from shared import jobs
from shared.database import execute
from shared.jobs import Job, RetryLater, Worker, limits, repairs
from shared.jobs.limits import SLACK_SECONDS, Limiter, Limits
from shared.runner import work_types
from shared.runner.choice import Choice
from shared.settings import SettingsError
from shared.testing.waiting import until
from tests.shared.jobs.test_jobs import HOUR, MINUTE, add, claim_once
from tests.shared.lab.receiver.handlers import Chore
from tests.support import orderflow

_ADD_MANY = """
INSERT INTO worker_jobs (id, type, payload, run_at, state)
SELECT gen_random_uuid(), 'mail.v1', jsonb_build_object('tenantId', format(%s::text, n)), now(), %s
FROM generate_series(1, %s) AS n
"""


class Mail(Job):
    type = "mail.v1"
    tenant: str = Field(alias="tenantId")


def mails(*tenants):
    return [Mail(tenantId=tenant) for tenant in tenants]


def mailer(harness, then=lambda run, starts: None, **options):
    """Also returns the tenant and the time of each start."""
    worker, starts = Worker(), []

    @worker.on(Mail, **options)
    async def send(session, mail):
        [(at,)] = await execute(session, "SELECT extract(epoch FROM worker_now())::float8")
        starts.append((mail.tenant, at))
        then(jobs.current(session), starts)

    return harness("receiver", worker=worker), starts


def test_starts_are_spaced_with_no_burst_after_a_quiet_time_and_retries_count(harness):
    def fail_at_first(run, _):
        assert run.attempt > 1

    service, starts = mailer(harness, fail_at_first, max_per_second=1 / 60)
    for _ in range(2):
        add(service, *mails(*"abc"))
        service.advance(HOUR)
    gaps = sorted(later - earlier for (_, earlier), (_, later) in pairwise(starts))
    assert (service.job_states(), [round(gap / 60) for gap in gaps[:-1]]) == (["done"] * 6, [1] * 10)


def test_replicas_that_claim_at_the_same_moment_take_no_more_than_the_limit(harness):
    service, _ = mailer(harness)
    add(service, *mails(*"abcdefghijklmnopqrst"))

    async def race(_):
        rivals = [Limiter(service.database, service._jobs.work[Mail.type], Limits(max_running=2)) for _ in range(4)]
        return await asyncio.gather(*(rival.claim(10, suspects=False) for rival in rivals))

    for _ in range(5):
        assert sum(len(claimed) for claimed, _ in service.call(race)) == 2
        assert service.call(race) == [([], float("inf"))] * 4
        service.sql("UPDATE worker_jobs SET state = 'done', finished_at = now() WHERE state = 'running'")


def test_jobs_of_a_dead_replica_count_as_running_and_start_again_at_the_rate(harness):
    service, starts = mailer(harness, max_running=3, max_per_second=4)
    add(service, *mails(*"abc"))
    service.sql("UPDATE worker_jobs SET state = 'running', open_runs = 1, leased_until = now() + '1 hour'")
    add(service, *mails("d"))
    service.advance()
    assert starts == []
    service.sql("UPDATE worker_jobs SET leased_until = now() WHERE state = 'running'")
    [(before,)] = service.sql("SELECT extract(epoch FROM now())::float8")
    service.advance(MINUTE)
    assert (service.job_states(), starts[-1][0]) == (["done"] * 4, "d")
    assert all(at >= before + place / 4 - SLACK_SECONDS for place, (_, at) in enumerate(starts))


def test_tenant_behind_a_flood_starts_with_the_first_claim(harness):
    service, starts = mailer(harness, max_per_second=1 / 3600, per="tenant")
    for tenant, count in (("before", 1), ("flood", 5 * limits.LABELS_PER_STEP), ("after", 1)):
        service.sql(_ADD_MANY, tenant, "scheduled", count)
    claim_once(service)
    assert sorted(tenant for tenant, _ in starts) == ["after", "before", "flood"]


def test_tenants_take_turns_however_many_there_are(harness, monkeypatch):
    monkeypatch.setattr(limits, "VALUES_PER_LOOK", 3)
    service, starts = mailer(harness, max_running=1, per="tenant", concurrency=2)
    for _ in range(2):
        service.sql(_ADD_MANY, "tenant-%s", "scheduled", 8)
    service.advance()
    assert (len(starts), len({tenant for tenant, _ in starts[:8]})) == (16, 8)


def test_backlog_drains_when_a_release_raises_the_rate(harness, replica):
    slow, _ = mailer(harness, max_per_second=1 / 3600)
    add(slow, *mails(*"abc"))
    slow.advance()
    quick, starts = mailer(lambda _, worker: replica(worker=worker), max_per_second=10)
    quick.advance(timedelta(seconds=1))
    until("the backlog to drain", lambda: quick.advance() or len(starts) == 2, 10)


def test_limit_holds_for_the_new_field_when_a_release_changes_per(harness):
    running = []
    service, starts = mailer(
        harness, lambda *_: running.append(service.job_states().count("running")), max_running=1, per="tenant"
    )
    add(service, *mails(*"aaaaaa"))
    service.sql("UPDATE worker_jobs SET per_value = md5(id::text)")
    service.advance()
    assert (len(starts), max(running)) == (6, 1)


def test_jobs_go_on_when_a_release_drops_per(harness):
    service, starts = mailer(harness)
    add(service, *mails("a"))
    service.sql("UPDATE worker_jobs SET per_value = md5('a')")
    service.advance()
    assert len(starts) == 1


@pytest.mark.parametrize(("options", "unheld"), [({}, []), ({"max_running": 1}, []), ({"per": "tenant"}, ["b"])])
def test_hold_stops_the_type_or_the_one_tenant_until_then(harness, options, unheld):
    def be_refused_once(_, starts):
        if len(starts) == 1:
            raise RetryLater(HOUR, hold_type=True)

    service, starts = mailer(harness, be_refused_once, attempts=1, concurrency=1, **options)
    add(service, *mails("a", "a"))
    service.advance()
    add(service, *mails("b"))
    service.advance(59 * MINUTE)
    assert [tenant for tenant, _ in starts] == ["a", *unheld]
    service.advance(2 * MINUTE)
    assert service.job_states() == ["done"] * 3


def test_resume_ends_a_tenants_hold_which_meanwhile_takes_no_slot_from_others(harness):
    def be_refused_once(_, starts):
        if len(starts) == 1:
            raise RetryLater(HOUR, hold_type=True)

    service, starts = mailer(harness, be_refused_once, concurrency=1, per="tenant")
    add(service, *mails("a", "a"))
    service.advance()
    service.sql("UPDATE worker_jobs SET state = 'running', leased_until = now() WHERE state = 'scheduled'")
    add(service, *mails("b"))
    service.advance()
    service.call(lambda _: work_types.resume(service.database, "jobs", Mail.type))
    service.advance(MINUTE)
    assert [tenant for tenant, _ in starts] == ["a", "b", "a"]


@pytest.mark.parametrize("options", [{}, {"per": "tenant"}])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_operators_retry_ends_the_hold(harness, options, in_bulk):
    def be_refused_once(_, starts):
        if len(starts) == 1:
            raise RetryLater(HOUR, hold_type=True)

    service, _ = mailer(harness, be_refused_once, **options)
    add(service, *mails("a"))
    service.advance()
    [(job_id,)] = service.sql("SELECT id FROM worker_jobs")
    service.call(
        lambda session: (
            repairs.retry_all(service.database, Choice("retrying")) if in_bulk else repairs.retry(session, job_id)
        )
    )
    service.advance()
    assert service.job_states() == ["done"]


def test_only_tenants_with_due_jobs_are_looked_at(harness):
    def fail(*_):
        raise KeyError

    service, _ = mailer(harness, fail, per="tenant")
    add(service, *mails("a"))
    add(service, *mails("later"), after=HOUR)
    service.advance()
    assert service.sql("SELECT DISTINCT per_value FROM worker_jobs") == [("",)]


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"max_running": 2}])
def test_neither_new_jobs_nor_retries_wait_behind_a_backlog_of_the_other(harness, monkeypatch, options):
    monkeypatch.setattr("shared.runner.work.AHEAD_SECONDS", 60)
    service, starts = mailer(harness, **options)
    for state in ("retrying", "scheduled"):
        service.sql(_ADD_MANY, state, state, 15)
    service.advance(HOUR)
    assert len({tenant for tenant, _ in starts[:15]}) == 2


def test_type_without_limits_touches_no_row_of_limits(harness):
    service, starts = mailer(harness)
    add(service, *mails("a"))
    service.advance(timedelta(seconds=1))
    assert (len(starts), service.sql("TABLE worker_limits")) == (1, [])


@pytest.mark.parametrize(
    "options",
    [
        {"max_running": 0},
        {"max_running": 1.5},
        {"max_per_second": -1},
        {"max_per_second": "5"},
        {"max_per_second": float("nan")},
        {"per": "tenant"},
        {"seconds": 0},
    ],
)
def test_wrong_option_is_named(options):
    with pytest.raises(SettingsError, match=rf"^{next(iter(options))} of chore\.v1 must be"):
        Worker().on(Chore, **options)(asyncio.sleep)


def test_wrong_option_stops_start_up_in_one_line(tmp_path):
    done = orderflow("serve", "receiver", cwd=tmp_path, env={"RECEIVER_CRON": "nightly"})
    [line] = done.stderr.splitlines()
    assert (done.returncode, "five fields" in line) == (2, True)
