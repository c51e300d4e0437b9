"""`outbox.add` stores its event or raises, on whatever session a fork has, and its handler reads back what it sent."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import uuid4

import pytest
import sqlalchemy as sa
import sqlmodel
from pydantic import ConfigDict, Field, Json, SecretStr, computed_field
from sqlalchemy import orm
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from shared import outbox
from shared.database import execute
from shared.events import Event
from shared.inbox import Inbox
from shared.runtime.retention import purge_batch
from shared.testing.harness import cloud_event
from tests.shared.lab import SENDER, Counter, Note, Notebook


def notebook():
    return Notebook(subject="one", event_count=0)


@pytest.fixture
def sender(harness):
    return harness("sender")


@pytest.fixture
def url(sender, database_server):
    return lambda driver: database_server.database_url(SENDER).replace("://", f"+{driver}://")


@pytest.fixture
def engine(url):
    return sa.create_engine(url("psycopg"), poolclass=sa.NullPool)


def stored(service):
    return [(event.sequence, event.data["name"]) for event in service.outbox()]


def write(session, book, name):
    session.add(book)
    outbox.add(session, book, Note(name=name))


@pytest.mark.parametrize(
    "kind", [orm.Session, sqlmodel.Session, lambda bind: orm.scoped_session(orm.sessionmaker(bind))]
)
def test_scripts_own_session_commits_both_or_neither(sender, engine, kind):
    session, book = kind(engine), notebook()
    write(session, book, "undone")
    session.rollback()
    write(session, book, "100% kept :name")
    session.commit()
    session.close()
    assert (stored(sender), sender.sql("TABLE notebooks")) == ([(1, "100% kept :name")], [("one", 1)])


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("ending", ["commit", "close", None])
def test_scripts_own_async_session_commits_its_event_also_by_the_callers_connection(sender, url, driver, ending):
    async def script():
        engine = create_async_engine(url(driver), poolclass=sa.NullPool)
        async with engine.begin() as connection:
            session = AsyncSession(engine if ending == "commit" else connection)
            await session.execute(sa.text("INSERT INTO notebooks VALUES ('one', 1)"))
            outbox.add(session, Counter("one"), Note(name="kept"))
            if ending:
                await getattr(session, ending)()

    asyncio.run(script())
    assert (stored(sender), sender.sql("TABLE notebooks")) == ([(1, "kept")], [("one", 1)])


@pytest.mark.parametrize("hook", ["before_flush", "after_flush", "after_flush_postexec", "before_commit"])
@pytest.mark.parametrize("passes", ["the hook's session", "the async session"])
def test_event_that_a_hook_adds_is_stored(sender, hook, passes):
    async def change(session):
        def add(given, *_):
            outbox.add(session if passes == "the async session" else given, Counter("one"), Note(name="hooked"))

        sa.event.listen(session.sync_session, hook, add, once=True)
        session.add(notebook())
        await session.commit()

    sender.call(change)
    assert stored(sender) == [(1, "hooked")]


@pytest.mark.parametrize("aggregate", [notebook, lambda: Counter("one")])
def test_numbering_has_no_gap_after_any_rollback(sender, aggregate):
    async def change_mind(session):
        book = aggregate()

        async def add(name, flush=False):
            if isinstance(book, Notebook):
                session.add(book)
                if sa.inspect(book).expired_attributes:
                    await session.refresh(book)
            outbox.add(session, book, Note(name=name))
            if flush:
                session.add(Notebook(subject=name, event_count=0))
                await session.flush()

        for ending in (session.rollback, session.close):
            await session.begin()
            await add("undone", flush=True)
            await ending()
            orm.make_transient(book) if isinstance(book, Notebook) else None
        async with session.begin():
            await add("first")
            outer = await session.begin_nested()
            async with session.begin_nested():
                await add("released, then undone", flush=True)
            await add("undone too")
            await outer.rollback()
            await session.begin_nested()
            await add("second")

    sender.call(change_mind)
    assert stored(sender) == [(1, "first"), (2, "second")]


def test_any_session_on_the_services_engine_has_a_transaction(sender):
    async def fail_halfway(_):
        async with AsyncSession(sender.database.engine) as session:
            write(session, notebook(), "undone")
            await session.flush()
            await execute(session, "SELECT")

    sender.call(fail_halfway)
    assert (stored(sender), sender.sql("TABLE notebooks")) == ([], [])


def test_commit_after_a_swallowed_error_raises(sender):
    async def swallow(session):
        write(session, notebook(), "lost")
        await session.flush()
        with pytest.raises(DBAPIError):
            await execute(session, "SELECT 1 / 0")
        await session.commit()

    with pytest.raises(DBAPIError, match="aborted"):
        sender.call(swallow)


def test_event_may_come_first_but_not_after_the_commit_of_its_change(sender):
    async def add(session):
        book = Notebook(subject="one")
        assert book.event_count is None
        outbox.add(session, book, Note(name="first"))
        session.add(book)
        await session.commit()
        outbox.add(session, book, Note(name="too late"))

    with pytest.raises(RuntimeError, match="needs the transaction"):
        sender.call(add)
    assert (stored(sender), sender.sql("TABLE notebooks")) == ([(1, "first")], [("one", 1)])


@pytest.mark.parametrize("is_purged", [False, True])
def test_reused_subject_is_refused_with_its_cause(sender, engine, is_purged):
    async def create(session):
        async with session.begin():
            outbox.add(session, Counter("one"), Note(name="a"))

    sender.call(create)
    if is_purged:
        sender.sql("UPDATE outbox_messages SET published_at = now()")
        sender.call(lambda _: purge_batch(sender.database, 0))
        assert stored(sender) == []
    with pytest.raises(outbox.CannotStore, match="same subject"):
        sender.call(create)
    with pytest.raises(outbox.CannotStore, match="same subject"), orm.Session(engine) as session:
        write(session, notebook(), "a")


IN_GERMAN = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE unique_violation USING CONSTRAINT = 'outbox_by_subject', MESSAGE = 'Schlüssel in »outbox_by_subject« doppelt';
END $$;
CREATE TRIGGER refuse BEFORE INSERT ON outbox_messages EXECUTE FUNCTION refuse()
"""


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_reused_sequence_is_recognised_in_any_language(sender, url, driver):
    async def create():
        async with AsyncSession(create_async_engine(url(driver), poolclass=sa.NullPool)) as session, session.begin():
            outbox.add(session, Counter("one"), Note(name="a"))

    # A server speaks only the languages whose locales its machine has, so a trigger stands in.
    sender.sql(IN_GERMAN)
    with pytest.raises(outbox.CannotStore, match="same subject"):
        asyncio.run(create())


class Colour(Enum):
    RED = 1


class Awkward(Event):
    type = "note.awkward.v1"
    discount: int = Field(default=0, alias="discountMinor")
    price: Decimal = Decimal(0)
    ratio: float = 0
    colours: frozenset[Colour] = frozenset()
    by_number: dict[int, tuple[bytes, timedelta]] = Field(default_factory=dict)


class Strict(Event):
    type = "note.strict.v1"
    model_config = ConfigDict(strict=True, extra="forbid")
    at: datetime
    inner: Json[list[int]]
    one_way: int = Field(default=0, serialization_alias="oneWay")

    @computed_field
    @property
    def year(self) -> int:
        return self.at.year


class Lossy(Event):
    type = "note.lossy.v1"
    secret: SecretStr | None = None
    anything: Any = None


@pytest.fixture
def read_back(harness):
    inbox, got = Inbox(), []

    async def keep(session, event):
        got.append(event)

    for contract in (Awkward, Strict, Lossy):
        inbox.on(contract)(keep)
    receiver = harness("receiver", inbox)

    def deliver(contract, data):
        message = cloud_event(Note(name=""), uuid4(), type=contract.type, data="DATA")
        receiver.deliver(message.replace(b'"DATA"', data.encode()))
        return got.pop()

    return deliver


def send(sender, event):
    async def add(session):
        async with session.begin():
            outbox.add(session, Counter(str(uuid4())), event)

    sender.call(add)
    return sender.sql("DELETE FROM outbox_messages RETURNING payload::text")[0][0]


def test_whatever_a_contract_can_send_its_handler_reads_back_equal(sender, read_back):
    for event in (
        Awkward(discountMinor=500, price=Decimal("999999999999.99999"), ratio=0.1 + 0.2),
        Awkward(ratio=1e300, colours={Colour.RED}, by_number={1: (b"x", timedelta(microseconds=1))}),
        Strict(at=datetime.now(UTC), inner="[1]", one_way=7),
        Lossy(anything={"big": 10**30, "text": "é\N{GRINNING FACE}"}),
    ):
        assert read_back(type(event), send(sender, event)) == event


def test_what_would_be_read_back_changed_is_refused(sender):
    with pytest.raises(outbox.CannotStore, match="secret would change") as refused:
        send(sender, Lossy(secret="hunter2"))
    assert "hunter2" not in str(refused.value)
    # A field with no type of its own is plain JSON, as it has always been.
    assert json.loads(send(sender, Lossy(anything=(key := uuid4(),))))["anything"] == [str(key)]


def test_other_producers_numbers_are_exact_and_field_names_are_read_beside_aliases(read_back):
    event = read_back(Awkward, '{"price": 999999999999.99999, "ratio": 0.10000000000000001, "discount": 5}')
    assert (event.price, event.ratio, event.discount) == (Decimal("999999999999.99999"), 0.1, 5)


def test_subject_that_no_consumer_could_store_is_refused(sender, engine):
    with pytest.raises(outbox.CannotStore, match="subject"), orm.Session(engine) as session, session.begin():
        outbox.add(session, Counter("line\nbreak"), Note(name="a"))
