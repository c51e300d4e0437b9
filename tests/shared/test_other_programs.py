"""Messages that other programs send, and subscribers that are written elsewhere."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest
from aio_pika import ExchangeType, Message
from pamqp.commands import Basic
from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import Session

from shared import outbox
from shared.broker import queues
from shared.broker.connection import connect
from shared.events import Event
from shared.inbox import Inbox, envelope
from shared.ops import letters
from shared.outbox import backlog, repairs
from shared.runtime import Runtime
from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE, Service, Topology
from shared.values import now
from shared.web.paging import PageRequest
from tests.shared.lab import RECEIVER, SENDER, Note, note
from tests.support import ROOT, orderflow

BILLING = "billing"
MIXED = Topology(Service("mailer", subscribes_to=("note",)), Service("notes", "tests.shared.lab.sender", 8100))


class InvoicePaid(Event):
    type = "invoice.paid"
    amount: Decimal


class WithoutId(Message):
    @property
    def properties(self):
        # The client makes an id up for a message that has none.
        class Properties(Basic.Properties):
            def __setattr__(self, name, value):
                super().__setattr__(name, None if name == "message_id" else value)

        return Properties(content_type="application/json")


class Site:
    """A runtime in this process, and another program's connection to the broker."""

    def __init__(self, servers, service):
        self.servers, self.service, self.inbox, self.handled = servers, service, Inbox(), []
        url = servers.database_url(RECEIVER)
        self.runtime = Runtime(service, inbox=self.inbox, database_url=url, broker_url=servers.broker.url())

        @self.inbox.on(InvoicePaid)
        async def paid(session, event):
            self.handled.append((envelope(session).source, envelope(session).id, str(event.amount)))

        @self.inbox.on(Note)
        async def written(session, event):
            self.handled.append(event.name)

    @asynccontextmanager
    async def running(self, has_exchange=True):
        async with connect(self.runtime.settings.broker_urls, "another program") as self.broker:
            await self.broker.channel.exchange_delete(BILLING)
            if has_exchange:
                await self.declare()
            async with self.runtime.running():
                yield

    async def declare(self):
        # Not durable, so declaring it as we declare ours would be refused.
        self.billing = await self.broker.channel.declare_exchange(BILLING, ExchangeType.TOPIC)

    async def send(self, body, key="invoice.paid", kind=Message, **properties):
        await self.billing.publish(kind(body, **properties), key)

    async def until(self, what, probe):
        return await asyncio.to_thread(until, what, probe)

    async def dead_letters(self, count):
        await self.until("dead letters", lambda: self.servers.broker.depth(self.service.dead_letter_queue) == count)
        return (await letters.look(self.runtime, PageRequest(limit=50, cursor=None), with_bodies=True)).items


@pytest.fixture
def crm(servers):
    servers.start()
    servers.reset_database(RECEIVER)
    service = Service("receiver", subscribes_to=("note",), bindings=((BILLING, "invoice.*"),))
    own = service.queue, service.dead_letter_queue, "mailer.events", "mailer.events.dead", SENDER.queue
    servers.broker.delete_queues(*own)
    yield Site(servers, service)
    servers.broker.delete_queues(*own)


def binary(prefix, **attributes):
    return {prefix + name: value for name, value in {"source": "/erp", "type": "invoice.paid", **attributes}.items()}


def test_each_form_of_message_takes_effect_once(crm):
    five, exact = b'{"amount": 5}', "0.12345678901234567890123"
    whole = {"specversion": "1.0", "id": "structured", "source": "/erp", "type": "invoice.paid", "data": {"amount": 5}}

    async def run():
        async with crm.running():
            for _ in range(2):
                for prefix in ("cloudEvents_", "cloudEvents:", "ce-", "CE-"):
                    await crm.send(five, "invoice.any", headers=binary(prefix, id=prefix, specversion="1.0"))
                await crm.send(five, headers=binary("ce-", id=7, time=now(), source=bytearray(b"/bytes")))
                await crm.send(json.dumps(whole).encode(), "invoice.any", content_type="application/json")
                await crm.send(b'\xef\xbb\xbf{"amount": %s}\r\n' % exact.encode(), message_id="by key")
                await crm.send(five, "invoice.any", message_id="by type", type="invoice.paid", app_id="till")
                await crm.send(b'{"amount": 5, "id": "x", "source": "card", "type": "sale"}', message_id="fields")
            # In order, as the headers number them.
            for number in (2, 1):
                await crm.send(five, headers=binary("ce-", id=f"step {number}", subject="i-1", aggregateseq=number))
            await crm.until("the last", lambda: len(crm.handled) >= 11)

    asyncio.run(run())
    from_erp = ("cloudEvents_", "cloudEvents:", "ce-", "CE-", "structured", "step 1", "step 2")
    others = [("/bytes", "7", "5"), (BILLING, "by key", exact), ("till", "by type", "5"), (BILLING, "fields", "5")]
    assert sorted(crm.handled) == sorted([("/erp", name, "5") for name in from_erp] + others)
    assert [name for _, name, _ in crm.handled if name.startswith("step")] == ["step 1", "step 2"]


def test_what_cannot_be_read_is_a_dead_letter_that_says_why_however_often_it_is_requeued(crm):
    deep = b"[" * 201 + b"]" * 201
    reasons = ["AMQP message_id", "not JSON", "not JSON", "nested too deeply", "id", "specversion", "too large"]

    async def run():
        async with crm.running():
            await crm.send(b'{"amount": 5}', kind=WithoutId)
            await crm.send(b"<invoice/>", message_id="xml")
            await crm.send(b'{"amount": 5}, "id": "another"', message_id="two values")
            await crm.send(deep, message_id="deep")
            await crm.send(b'{"amount": 5}', headers=binary("ce-"))
            await crm.send(b'{"amount": 5}', headers=binary("ce-", id="old", specversion="0.3"))
            await crm.send(b'"%s"' % (b"x" * 2**20), message_id="large")
            await crm.send(b'{"amount": 1}', message_id="good")
            for _ in range(2):
                errors = [letter.error for letter in await crm.dead_letters(len(reasons))]
                assert all(reason in error for reason, error in zip(reasons, errors, strict=True)), errors
                assert await letters.requeue(crm.runtime) == len(reasons)
            await crm.dead_letters(len(reasons))
            await crm.until("the good one", lambda: crm.handled)

    asyncio.run(run())
    assert crm.handled == [(BILLING, "good", "1")]


def test_letter_that_an_earlier_release_could_not_read_is_requeued_as_it_was_sent(crm):
    async def run():
        async with crm.running():
            pass
        async with connect(crm.runtime.settings.broker_urls, "an earlier release") as crm.broker:
            await crm.declare()
            await crm.send(b'{"amount": 1}', message_id="plain")
            await crm.send(b'{"amount": 2}', headers=binary("ce-", id="binary"))
            queue = await crm.broker.channel.get_queue(crm.service.queue)
            for _ in range(2):
                await (await queue.get()).reject()
        async with crm.runtime.running():
            await crm.dead_letters(2)
            await letters.requeue(crm.runtime)
            await crm.until("both", lambda: len(crm.handled) == 2)

    asyncio.run(run())
    assert sorted(crm.handled) == [("/erp", "binary", "2"), (BILLING, "plain", "1")]


def test_missing_exchange_is_not_declared_holds_up_nothing_and_is_bound_once_it_exists(crm, caplog, monkeypatch):
    monkeypatch.setattr(queues, "BIND_SECONDS", 0.05)

    def is_bound():
        return f"{BILLING}\t" in crm.servers.broker.control("list_bindings", "source_name", "destination_name")

    async def run():
        async with crm.running(has_exchange=False):
            await asyncio.to_thread(crm.servers.broker.publish, Note.type, [note("ours")])
            await crm.until("our own event", lambda: crm.handled)
            await crm.declare()
            await crm.until("the binding", is_bound)
            await crm.send(b'{"amount": 1}', message_id="theirs")
            await crm.until("theirs", lambda: len(crm.handled) == 2)

    asyncio.run(run())
    [warning] = [message for message in caplog.messages if "not bound" in message]
    assert f"no exchange '{BILLING}'" in warning


async def commit(runtime, subject, event):
    async with runtime.database.session() as session, session.begin():
        outbox.add(session, subject, event)


def test_commit_on_the_applications_own_session_is_relayed_with_no_poll(crm, monkeypatch):
    monkeypatch.setattr(backlog, "RELAY_POLL_SECONDS", 3600)
    engine = create_engine(crm.servers.database_url(RECEIVER).replace(":", "+psycopg:", 1), poolclass=NullPool)

    def add_and_wait(count):
        with Session(engine) as session, session.begin():
            outbox.add(session, "a-subject", Note(name="hello"))
        until("its handler", lambda: len(crm.handled) == count)

    async def run():
        async with crm.running():
            # More than once, as the relay also looks when it starts.
            for count in (1, 2, 3):
                await asyncio.to_thread(add_and_wait, count)

    asyncio.run(run())


def test_subscriber_written_elsewhere_has_its_queue_before_it_has_ever_run(crm):
    # Its bindings are its own business: this one is to an exchange that does not exist.
    mailer = Service("mailer", subscribes_to=("note",), bindings=(("nowhere", "#"),))
    Topology(crm.service, mailer)

    async def run():
        async with crm.running():
            await commit(crm.runtime, "a-subject", Note(name="hello"))
            await crm.until("our own handler", lambda: crm.handled)

    asyncio.run(run())
    [sent] = map(json.loads, crm.servers.broker.drain(mailer.queue))
    assert (sent["subject"], sent["data"]["name"], "aggregateseq" in sent) == ("a-subject", "hello", False)


def test_commands_pass_over_a_subscriber_written_elsewhere():
    refused = orderflow("serve", "mailer", cwd=ROOT, env={SERVICES_VARIABLE: f"{__name__}:MIXED"})
    assert (refused.returncode, "choose one of: notes" in refused.stderr) == (2, True)


def test_log_says_that_nobody_took_an_event_and_a_replay_can_still_send_it(crm, caplog):
    caplog.set_level(logging.INFO)
    since, late = now(), Service("mailer", subscribes_to=("invoice",))

    async def run():
        async with crm.running():
            await commit(crm.runtime, "i-1", InvoicePaid(amount=1))
            await crm.until("the log", lambda: "nobody took the event" in caplog.text)
            assert "published" not in caplog.text
            await queues.declare(crm.broker, late)
            assert await repairs.replay(crm.runtime.database, since, None) == 1
            await crm.until("the replay", lambda: "event published" in caplog.text)

    asyncio.run(run())
    assert len(crm.servers.broker.drain(late.queue)) == 1


@pytest.mark.parametrize("mistake", [{"subscribes_to": "note"}, {"bindings": (BILLING, "invoice.*")}])
def test_forgotten_comma_is_refused(mistake):
    with pytest.raises(ValueError, match="write subscribes_to"):
        Service("crm", **mistake)
