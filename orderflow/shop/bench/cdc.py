"""CDC beside polling, for a stand-alone relay and rows inserted by plain SQL."""

import asyncio
import time
from functools import partial
from statistics import median
from typing import Any

import psycopg

from orderflow.shop.bench.stand import ORDERS, WAREHOUSE, Stand
from shared.broker.connection import BrokerConnection
from shared.testing.deployment import Replica
from shared.testing.postgres import query
from shared.testing.waiting import until

MODES = ("poll", "cdc")
TRICKLE_EVENTS = 64
TRICKLE_PAUSE_SECONDS = 0.03

_INSERT = """
INSERT INTO outbox_messages (id, type, subject, sequence, payload)
VALUES (uuidv7(), 'order.noted.v1', uuidv7(), 1, '{}') RETURNING id::text
"""


def _start(stand: Stand, mode: str) -> tuple[Replica, str]:
    url = stand.new_database(mode, ORDERS)
    relay = stand.spawn("orders", "relay", database_url=url, relay_mode=mode).ready()
    until("the stream", lambda: mode == "poll" or relay.metric("outbox_cdc_streaming"))
    return relay, url


async def _delay(broker: BrokerConnection, url: str) -> float:
    """The median milliseconds from a commit to its event's arrival."""
    arrivals: asyncio.Queue[tuple[str, float]] = asyncio.Queue()

    async def note(delivery: Any) -> None:
        arrivals.put_nowait((delivery.message_id, time.perf_counter()))

    await (await broker.channel.get_queue(WAREHOUSE.queue)).consume(note, no_ack=True)
    committed = {}
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        for _ in range(TRICKLE_EVENTS):
            async for (event_id,) in await connection.execute(_INSERT):
                committed[event_id] = time.perf_counter()
            await asyncio.sleep(TRICKLE_PAUSE_SECONDS)
    arrived = dict([await asyncio.wait_for(arrivals.get(), 30) for _ in committed])
    return 1000 * median(arrived[event_id] - moment for event_id, moment in committed.items())


def _trickle(stand: Stand, url: str) -> float:
    stand.empty_queue()
    return stand.servers.broker.call(lambda broker: _delay(broker, url))


def _burst(stand: Stand, relay: Replica, url: str) -> float:
    stand.empty_queue()
    query(url, "TRUNCATE outbox_messages")
    stand.insert_events(url, stand.events)
    return stand.watch_queue(relay, stand.events, from_now=True).per_second


def cdc(stand: Stand) -> None:
    (poller, polled), (streamer, streamed) = (_start(stand, mode) for mode in MODES)

    slow = stand.row("polled", "ms")
    quick = stand.row("streamed, commit to arrival", "ms", slow)
    stand.compare({slow: partial(_trickle, stand, polled), quick: partial(_trickle, stand, streamed)})

    steady = stand.row("a polled burst", "events/s")
    eager = stand.row("a streamed burst", "events/s", steady)
    stand.compare({steady: partial(_burst, stand, poller, polled), eager: partial(_burst, stand, streamer, streamed)})
