"""Several of these fail if aiormq changes how it reads or queues frames, on which `shared.broker.underlay` relies."""

import asyncio
import gc
import time
from contextlib import suppress

import pytest
from aio_pika import IncomingMessage, Message
from yarl import URL

from shared.broker import queues
from shared.broker.connection import BrokerError, connect
from shared.broker.publishing import Outgoing, event_message, publish
from shared.broker.underlay import is_undecodable
from shared.ids import new_id
from shared.testing.ports import LOOPBACK, free_port
from shared.testing.waiting import until


@pytest.fixture
def broker(servers):
    servers.start()
    return servers.broker


@pytest.fixture
def queue(broker):
    # A new name each time: a classic queue that was declared straight after its deletion has crashed.
    name = str(new_id())
    broker.call(lambda connection: connection.channel.declare_queue(name, durable=True))
    yield name
    broker.delete_queues(name)


def numbered(queue, count):
    return [Outgoing(str(n), queue, b"{}", mandatory=True) for n in range(count)]


@pytest.mark.parametrize("way", ["consume", "get"])
def test_undecodable_messages_are_marked_and_their_neighbours_are_untouched(broker, queue, way):
    async def exchange(connection):
        fanout, bound = await connection.channel.get_exchange("amq.fanout"), await connection.channel.get_queue(queue)
        await bound.bind(fanout)
        # The client refuses to write these faults, so the bytes are swapped on the way out.
        write = connection._socket._writer.write
        connection._socket._writer.write = lambda data: write(
            data.replace(b"????", b"\xff\xfe\xfd\xfc").replace(b"json\x02\x04mode", b"json\x05\x04mode")
        )
        for message, routing_key in [
            (Message(b"good"), "k"),
            (event_message(b"bad id", "????"), "k"),
            (event_message(b"bad key", "id"), "????"),
            (Message(b"good accents", message_id="é", headers={"é": "é"}), "clé"),
            (Message(b"bad header", headers={"????": 1}), "k"),
            (event_message(b"bad mode", "mode"), "k"),
            (Message(b"good" * 100_000, expiration=600), "k"),
        ]:
            await fanout.publish(message, routing_key)
        if way == "get":
            return [await bound.get() for _ in range(7)]
        arrivals = asyncio.Queue()
        await connection.consume(queue, 10, arrivals.put_nowait)
        return [await asyncio.wait_for(arrivals.get(), 10) for _ in range(7)]

    messages = broker.call(exchange, seconds=20)
    marked = [each.body for each in messages if is_undecodable(each)]
    assert marked == [b"bad id", b"bad key", b"bad header", b"bad mode"]
    assert (messages[3].routing_key, messages[3].headers["é"]) == ("clé", "é")
    assert messages[6].body == b"good" * 100_000


@pytest.mark.parametrize("fault", ["the client drops it", "the callback raises"])
def test_ack_of_a_later_delivery_cannot_cover_one_that_was_missed(broker, queue, fault, monkeypatch):
    def refusing_the_first(accept):
        def call(message, **options):
            if message.delivery_tag == 1:
                raise ValueError("refused")
            return accept(message, **options)

        return call

    async def exchange(connection):
        await publish(connection, "", numbered(queue, 3))
        arrived = []
        if fault == "the client drops it":
            monkeypatch.setattr("aio_pika.queue.IncomingMessage", refusing_the_first(IncomingMessage))
        with suppress(BrokerError):
            await connection.consume(queue, 10, refusing_the_first(arrived.append))
        return await asyncio.wait_for(connection.lost, 10)

    assert ("did not reach" if fault == "the client drops it" else "refused") in broker.call(exchange)
    until("all to be back in the queue", lambda: broker.depth(queue) == 3)


def test_a_backlog_arrives_in_order_in_a_few_turns_of_the_event_loop(broker, queue):
    async def exchange(connection):
        await publish(connection, "", numbered(queue, 1000))
        arrived, at_each_turn = [], []
        await connection.consume(queue, 1000, arrived.append)
        while len(arrived) < 1000:
            connection.check()
            before = len(arrived)
            await asyncio.sleep(0)
            at_each_turn.append(len(arrived) - before)
            # As in a process that is busy with HTTP.
            time.sleep(0.005)  # noqa: ASYNC251
        return [each.message_id for each in arrived], max(at_each_turn)

    ids, most_in_a_turn = broker.call(exchange, seconds=20)
    assert ids == [str(n) for n in range(1000)]
    assert 20 < most_in_a_turn < 200


def test_a_relays_message_is_not_decoded_twice(broker, queue, monkeypatch):
    decoded = []
    monkeypatch.setattr("shared.broker.underlay._decodes", decoded.append)

    async def exchange(connection):
        arrivals = asyncio.Queue()
        await connection.consume(queue, 1, arrivals.put_nowait)
        await publish(connection, "", numbered(queue, 1))
        return await asyncio.wait_for(arrivals.get(), 10)

    assert (broker.call(exchange).message_id, decoded) == ("0", [])


def test_nothing_is_read_while_reading_is_paused(broker, queue):
    async def exchange(connection):
        arrivals = asyncio.Queue()
        await connection.consume(queue, 100, arrivals.put_nowait)
        connection.reading.clear()
        async with connect([URL(broker.url())], "publisher") as other:
            assert await publish(other, "", numbered(queue, 50)) == {}
            assert await queues.depth(other, queue) == 0
        assert arrivals.empty()
        connection.reading.set()
        return [(await asyncio.wait_for(arrivals.get(), 10)).delivery_tag for _ in range(50)]

    assert broker.call(exchange, seconds=20) == list(range(1, 51))


def test_a_batch_leaves_in_a_few_turns_of_the_event_loop(broker, queue):
    """In a process that is busy with HTTP, each turn is long."""

    async def exchange(connection):
        publishing = asyncio.create_task(publish(connection, "", numbered(queue, 500)))
        for _ in range(5):
            await asyncio.sleep(0)
        return (await connection.channel.get_underlay_channel()).delivery_tag, await publishing

    assert broker.call(exchange) == (500, {})


def test_each_failure_is_reported_for_its_own_message(broker, queue):
    async def exchange(connection):
        stray = await publish(
            connection, "", [*numbered(queue, 2), Outgoing("stray", "nowhere", b"{}", mandatory=True)]
        )
        return stray, await publish(connection, "missing", numbered(queue, 2))

    stray, lost = broker.call(exchange)
    assert stray == {"stray": "no queue took it"}
    assert [("no exchange 'missing'" in lost[each]) for each in "01"] == [True, True]


def test_node_that_is_down_is_one_error_and_leaves_none_unread(caplog):
    async def dial():
        async with connect([URL(f"amqp://{LOOPBACK}:{free_port()}/")], "test"):
            pass

    gc.collect()
    caplog.clear()
    with pytest.raises(BrokerError, match="Connect call failed"):
        asyncio.run(dial())
    # An exception that nobody read is logged when its future is collected.
    gc.collect()
    assert [record.message for record in caplog.records if not record.name.startswith("aiormq")] == []


def test_alarm_is_seen_by_a_connection_that_has_nothing_to_publish(broker):
    assert not broker.call(lambda connection: connection.is_blocked())
    broker.control("set_vm_memory_high_watermark", "absolute", "1")
    try:
        until("the alarm", lambda: broker.call(lambda connection: connection.is_blocked()))
    finally:
        broker.control("set_vm_memory_high_watermark", "0.6")
    until("the alarm to end", lambda: not broker.call(lambda connection: connection.is_blocked()))
