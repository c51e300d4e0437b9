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
# A streaming relay looks ever more rarely, until it has reached its slowest pace.
CALMING_SECONDS = 35
IDLE_SECONDS = 30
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


def _start_idlers(stand: Stand) -> None:
    """Two more relays, with nothing to do. The server logs their statements while the other two are timed."""
    server = stand.servers.postgres.url()
    query(server, "ALTER SYSTEM SET log_line_prefix = '@%d %n '")
    query(server, "SELECT pg_reload_conf()")
    for mode in MODES:
        url = stand.new_database(f"idle_{mode}", ORDERS)
        query(server, f"ALTER DATABASE idle_{mode} SET log_statement = 'all'")
        stand.spawn("orders", "relay", database_url=url, relay_mode=mode)


def _idle_queries_a_minute(stand: Stand, mode: str, since: float) -> float:
    entries = [entry.split(" ", 2) for entry in stand.servers.postgres.process.log.read_text().split("\n@")]
    own = [entry for entry in entries if entry[0] == f"idle_{mode}"]
    count = sum(float(moment) > since and "outbox_messages" in text for _, moment, text in own)
    return 60 * count / (time.time() - since)


def cdc(stand: Stand) -> None:
    _start_idlers(stand)
    (poller, polled), (streamer, streamed) = (_start(stand, mode) for mode in MODES)
    calm_since = time.time() + CALMING_SECONDS

    slow = stand.row("polled", "ms")
    quick = stand.row("streamed, commit to arrival", "ms", slow)
    stand.compare({slow: partial(_trickle, stand, polled), quick: partial(_trickle, stand, streamed)})

    steady = stand.row("a polled burst", "events/s")
    eager = stand.row("a streamed burst", "events/s", steady)
    stand.compare({steady: partial(_burst, stand, poller, polled), eager: partial(_burst, stand, streamer, streamed)})

    time.sleep(max(0, calm_since + IDLE_SECONDS - time.time()))
    busy = stand.row("polling", "a minute")
    quiet = stand.row("idle queries, streaming", "a minute", busy)
    for row, mode in zip((busy, quiet), MODES, strict=True):
        row.record(_idle_queries_a_minute(stand, mode, calm_since))
