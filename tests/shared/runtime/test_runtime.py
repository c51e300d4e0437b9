"""A Runtime inside another program, which has sessions of its own and no broker."""

import asyncio
import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from threading import Barrier

import pytest
from sqlalchemy import NullPool, create_engine, literal, make_url, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlmodel import SQLModel

from shared import jobs, outbox
from shared.inbox import Inbox, envelope
from shared.migrations import TABLES
from shared.origin import origin
from shared.resources import resource
from shared.runner import scheduler
from shared.runtime import Runtime
from shared.runtime.retention import purge_batch
from shared.settings import SettingsError
from shared.testing.postgres import query
from shared.testing.waiting import until
from shared.topology import Service
from tests.shared.lab import RECEIVER, Note, Notebook, Receipt

URL = "postgresql://ann:hunter2@127.0.0.1:1/crm"
DRIVERS = ("psycopg", "async psycopg", "async asyncpg")


class Greet(jobs.Job):
    type = "greet.v1"
    name: str


class Program:
    def __init__(self, url):
        self.url, self.inbox, worker, self.calls = url, Inbox(), jobs.Worker(), []
        self.runtime = Runtime(Service("receiver"), inbox=self.inbox, worker=worker, database_url=url)

        @self.inbox.on(Note)
        async def handle(session, event):
            # Plain SQLAlchemy, of which SQLModel's own session would warn.
            self.calls.append(f"event {(await session.scalars(select(literal(event.name)))).one()}")
            self.seen = envelope(session), origin(session)

        @worker.on(Greet)
        async def greet(session, job):
            self.calls.append(f"job {job.name}")
            with suppress(LookupError):
                self.seen = resource(session, Barrier)

    def session(self):
        return Session(create_engine(make_url(self.url).set(drivername="postgresql+psycopg"), poolclass=NullPool))

    @asynccontextmanager
    async def any_session(self, driver):
        """Gives the session, and a way to run sync code on it: for a sync session, in another thread."""
        if driver.startswith("async"):
            url = make_url(self.url).set(drivername=f"postgresql+{driver.split()[1]}")
            async with AsyncSession(create_async_engine(url, poolclass=NullPool)) as session:
                yield session, session.run_sync
        else:
            with self.session() as session:
                yield session, lambda work: asyncio.to_thread(work, session)

    def add_all(self, session, name):
        outbox.add(session, name, Note(name=name))
        jobs.add(session, Greet(name=name))
        self.inbox.add(session, Note(name=name), source="hook", id=name)

    def column(self, statement):
        return sorted(value for (value,) in query(self.url, statement))

    async def calls_made(self, count):
        await asyncio.to_thread(until, f"{count} calls", lambda: len(self.calls) >= count)


@pytest.fixture
def program(database_server):
    database_server.reset_database(RECEIVER)
    return Program(database_server.database_url(RECEIVER))


@pytest.mark.parametrize("driver", DRIVERS)
def test_what_is_added_follows_the_transaction_and_its_savepoints(program, driver):
    async def run():
        async with program.runtime.running(), program.any_session(driver) as (session, do):
            program.add_all(session, "rolled back")
            await do(Session.rollback)
            program.add_all(session, "kept")
            await do(Session.begin_nested)
            program.add_all(session, "undone")
            await do(lambda sync: sync.get_nested_transaction().rollback())
            await do(Session.begin_nested)
            program.add_all(session, "released")
            await do(lambda sync: sync.get_nested_transaction().commit())
            await do(lambda sync: sync.add(book := Notebook(subject="book")) or outbox.add(sync, book, Note(name="b")))
            await do(Session.commit)
            await program.calls_made(4)

    asyncio.run(run())
    assert sorted(program.calls) == ["event kept", "event released", "job kept", "job released"]
    assert program.column("SELECT event_id FROM inbox_messages") == ["kept", "released"]
    assert program.column("SELECT payload ->> 'name' FROM worker_jobs") == ["kept", "released"]
    # With no broker they wait.
    assert program.column("SELECT concat_ws(' ', subject, sequence, state) FROM outbox_messages") == [
        "book 1 pending",
        "kept pending",
        "released pending",
    ]


@pytest.mark.parametrize("driver", DRIVERS)
def test_commit_starts_the_work_with_no_poll(program, driver, monkeypatch):
    for name in ("POLL_SECONDS", "UPKEEP_SECONDS"):
        monkeypatch.setattr(scheduler, name, 3600)

    async def run():
        async with program.runtime.running(), program.any_session(driver) as (session, do):
            # More than once, as the scheduler also looks when it starts.
            for count in (1, 2, 3):
                program.inbox.add(session, Note(name="a"), source="hook", id=count)
                await do(Session.commit)
                await program.calls_made(2 * count - 1)
                jobs.add(session, Greet(name="a"))
                await do(Session.commit)
                await program.calls_made(2 * count)

    asyncio.run(run())


def test_added_event_that_has_no_handler_is_ignored_as_a_delivered_one_is(program):
    async def run():
        async with program.runtime.running():
            with program.session() as session, session.begin():
                program.inbox.add(session, Receipt(name="a"), source="hook", id=1)
            states = "SELECT state FROM inbox_messages"
            await asyncio.to_thread(until, "it to be ignored", lambda: program.column(states) == ["ignored"])

    asyncio.run(run())


def test_webhook_takes_effect_once_at_once_in_one_transaction_and_after_retention(program):
    together = Barrier(10)

    def deliver(barrier=None):
        with program.session() as session, session.begin():
            session.execute(text("SELECT"))
            origin(session).actor = "stripe"
            if barrier:
                barrier.wait()
            for _ in range(2):
                program.inbox.add(session, Note(name="paid"), source="hook", id=17)

    async def run():
        async with program.runtime.running():
            with ThreadPoolExecutor(10) as threads:
                await asyncio.gather(*(asyncio.wrap_future(threads.submit(deliver, together)) for _ in range(10)))
            states = "SELECT state FROM inbox_messages"
            await asyncio.to_thread(until, "the effect", lambda: program.column(states) == ["processed"])
            await purge_batch(program.runtime.background, 0)
            await asyncio.to_thread(deliver)
            assert program.column(states) == []

    asyncio.run(run())
    about, came_from = program.seen
    assert (program.calls, about.source, about.id, came_from.actor) == (["event paid"], "hook", "17", "stripe")


@pytest.mark.parametrize("names", [{"id": None}, {"id": ""}, {"id": "\x00"}, {"source": ""}, {"source": "a\nb"}])
def test_webhook_without_a_usable_id_or_source_is_refused(names):
    with pytest.raises(outbox.CannotStore, match=next(iter(names))):
        Inbox().add(Session(), Note(name="a"), **{"source": "hook", "id": "1"} | names)


def test_ten_at_once_can_add_an_event_about_one_subject_with_no_lock(program):
    together = Barrier(10)

    def add(number):
        with program.session() as session, session.begin():
            outbox.add(session, "one", Note(name=str(number)))
            together.wait(30)

    with ThreadPoolExecutor(10) as threads:
        list(threads.map(add, range(20)))
    assert program.column("SELECT count(*) FROM outbox_messages WHERE subject = 'one' AND sequence IS NULL") == [20]


def test_it_runs_again_on_another_event_loop_with_other_resources_and_leaves_nothing(program):
    def of_the_process():
        return signal.getsignal(signal.SIGTERM), logging.root.handlers[:], logging.root.level, asyncio.all_tasks()

    async def run(count):
        before = of_the_process()
        async with program.runtime.running(resources=[given := Barrier(1)]):
            with pytest.raises(RuntimeError, match="running already"):
                await program.runtime.running().__aenter__()
            with program.session() as session, session.begin():
                jobs.add(session, Greet(name="again"))
            await program.calls_made(count)
        assert (program.seen, of_the_process()) == (given, before)

    for count in (1, 2):
        asyncio.run(run(count))


def test_it_reads_no_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("HANDLER_ATTEMPTS=1\n")
    for name in ("HANDLER_SECONDS", "CRM_HANDLER_SECONDS", "BROKER_URL"):
        monkeypatch.setenv(name, "1")
    settings = Runtime(Service("crm"), database_url=URL, retention_seconds=5).settings
    assert (settings.handler_seconds, settings.handler_attempts, settings.retention_seconds) == (8, 35, 5)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (URL.replace(":", "+psycopg2:", 1) + "?sslmode=require\n", "?sslmode=require"),
        (
            URL.replace(":", "+asyncpg:", 1) + "?prepared_statement_cache_size=0&ssl=require",
            "?sslmode=require",
        ),
        (make_url(URL).set(drivername="postgresql+asyncpg"), ""),
    ],
)
def test_it_takes_the_url_of_the_applications_engine(given, options):
    assert Runtime(Service("crm"), database_url=given).settings.database_url.get_secret_value() == URL + options


def test_bad_keyword_is_named_and_no_secret_is_quoted():
    with pytest.raises(TypeError, match=r"no setting `handler_second`.*handler_seconds"):
        Runtime(Service("crm"), database_url=URL, handler_second=1)
    with pytest.raises(SettingsError, match=r"^broker_url: must start with amqp.*; handler_seconds: ") as refusal:
        Runtime(Service("crm"), database_url=URL, broker_url=URL, handler_seconds=0)
    assert "hunter2" not in str(refusal.value)


def test_its_tables_stay_out_of_the_applications_metadata():
    assert not SQLModel.metadata.tables.keys() & TABLES
