"""`around`, with the manual's own example: row-level security for each tenant."""

import re
from contextlib import asynccontextmanager, suppress

import pytest
from sqlalchemy.exc import IntegrityError

from shared import jobs
from shared.database import execute
from shared.inbox import Inbox
from shared.jobs import Worker
from shared.origin import Origin
from tests.shared.jobs.test_jobs import MINUTE, add
from tests.shared.lab import BatchedNote, Notebook, note
from tests.shared.lab.receiver.handlers import Chore
from tests.shared.runner.test_fork_handlers import effects
from tests.support import ROOT

SECTION = (ROOT / "docs/jobs.md").read_text().partition("## Around every call")[2]
PYTHON, SQL = (re.search(rf"(?s)```{language}\n(.*?)```", SECTION)[1] for language in ("python", "sql"))


@pytest.fixture
def for_tenants(harness):
    def create(inbox=None, worker=None):
        exec(PYTHON.partition("app = ")[0], example := {})
        service = harness("receiver", inbox, worker, around=example["as_tenant"])
        service.sql("ALTER TABLE notebooks ADD tenant text DEFAULT current_setting('app.tenant', true)")
        service.sql("INSERT INTO notebooks VALUES ('of a', 0, 'a'), ('of b', 0, 'b')")
        service.sql(SQL.replace("accounts", "notebooks"))
        return service

    return create


async def visible(session):
    return [subject for (subject,) in await execute(session, "SELECT subject FROM notebooks ORDER BY 1")]


def test_each_call_sees_its_own_tenant_in_lists_too(for_tenants):
    inbox, seen = Inbox(), {}

    @inbox.on_batch(BatchedNote)
    async def look(session, batch):
        seen.update(dict.fromkeys([each.event.name for each in batch], await visible(session)))

    service = for_tenants(inbox)
    service.deliver(
        *(note(name, kind=BatchedNote, baggage=f"tenant={name}") for name in "ab"), note("none", kind=BatchedNote)
    )
    assert (seen, service.inbox_states()) == ({"a": ["of a"], "b": ["of b"]}, ["processed", "processed", "retrying"])


def test_tenant_holds_after_a_checkpoint_and_for_the_last_flush(for_tenants):
    worker, seen = Worker(), []

    @worker.on(Chore)
    async def look(session, _):
        session.add(Notebook(subject="first"))
        await jobs.checkpoint(session, 1)
        seen.extend(await visible(session))
        session.add(Notebook(subject="last"))

    service = for_tenants(worker=worker)
    add(service, "a", origin=Origin(baggage={"tenant": "a"}))
    service.advance()
    assert (seen, service.job_states()) == (["first", "of a"], ["done"])


@pytest.mark.parametrize("after_a_checkpoint", [False, True])
@pytest.mark.parametrize("in_a_flush", [False, True])
def test_tenant_holds_after_the_codes_own_rollback(for_tenants, after_a_checkpoint, in_a_flush):
    worker = Worker()

    @worker.on(Chore, attempts=1)
    async def insert_or_update(session, _):
        if after_a_checkpoint:
            await jobs.checkpoint(session, 1)
        try:
            if in_a_flush:
                session.add(Notebook(subject="of a"))
                await session.flush()
            await execute(session, "INSERT INTO notebooks VALUES ('of a')")
        except IntegrityError:
            await session.rollback()
            await execute(session, "UPDATE notebooks SET event_count = 7")

    service = for_tenants(worker=worker)
    add(service, "a", origin=Origin(baggage={"tenant": "a"}))
    service.advance()
    assert service.job_states() == ["done"]
    service.sql("ALTER TABLE notebooks DISABLE ROW LEVEL SECURITY")
    assert service.sql("SELECT subject, event_count FROM notebooks ORDER BY 1") == [("of a", 7), ("of b", 0)]


def test_around_knows_the_call_and_cannot_swallow_its_error(harness):
    worker, calls = Worker(), []

    @asynccontextmanager
    async def swallow(session, call):
        calls.append((call.type, call.attempt))
        with suppress(KeyError):
            yield

    @worker.on(Chore, attempts=2)
    async def fail_halfway(session, _):
        await execute(session, "INSERT INTO effects (name) VALUES ('half')")
        raise KeyError

    service = harness("receiver", worker=worker, around=swallow)
    add(service, "a")
    service.advance(MINUTE)
    assert (calls, effects(service), service.job_states()) == ([(Chore.type, 1), (Chore.type, 2)], [], ["failed"])
