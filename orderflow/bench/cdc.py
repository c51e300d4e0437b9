"""CDC beside polling, for a stand-alone relay and rows inserted by plain SQL."""

import asyncio
import time
from statistics import median
from typing import Any

import psycopg

from orderflow.bench.stand import WAREHOUSE, Stand
from shared.broker.link import Link
from shared.testing.deployment import Replica
from shared.testing.postgres import query
from shared.testing.waiting import until

MODES = ("poll", "cdc")
IDLE_SECONDS = 30
TRICKLE_EVENTS = 100
TRICKLE_PAUSE_SECONDS = 0.03

_INSERT = """
INSERT INTO outbox_messages (id, type, subject, sequence, payload)
VALUES (uuidv7(), 'order.noted.v1', uuidv7(), 1, '{}') RETURNING id::text
"""


def _start(stand: Stand, mode: str) -> tuple[Replica, str]:
    url = stand.new_outbox(mode)
    relay = stand.spawn("orders", "relay", database_url=url, relay_mode=mode).ready()
    until("the stream", lambda: mode == "poll" or any(each["state"] == "streaming" for each in relay.logged("stream")))
    return relay, url


async def _delay(link: Link, url: str) -> float:
    """The median milliseconds from a commit to its event's arrival."""
    arrivals: asyncio.Queue[tuple[str, float]] = asyncio.Queue()

    async def note(delivery: Any) -> None:
        arrivals.put_nowait((delivery.header.properties.message_id, time.perf_counter()))

    await link.channel.basic_consume(WAREHOUSE.queue, note, no_ack=True)
    committed = {}
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        for _ in range(TRICKLE_EVENTS):
            async for (event_id,) in await connection.execute(_INSERT):
                committed[event_id] = time.perf_counter()
            await asyncio.sleep(TRICKLE_PAUSE_SECONDS)
    arrived = dict([await arrivals.get() for _ in committed])
    return 1000 * median(arrived[event_id] - moment for event_id, moment in committed.items())


def _idle_queries(stand: Stand) -> None:
    """Counted in the server's own log, for both relays over the same seconds."""
    polling = stand.row("polling, outbox queries when idle", "a minute")
    rows = (polling, stand.row("CDC, outbox queries when idle", "a minute", polling, ("at most", 0.1)))
    postgres = stand.servers.postgres
    relays = [_start(stand, mode)[0] for mode in MODES]
    query(postgres.url(), "ALTER SYSTEM SET log_line_prefix = '@%d '")
    query(postgres.url(), "ALTER SYSTEM SET log_statement = 'all'")
    query(postgres.url(), "SELECT pg_reload_conf()")
    for _ in stand.rounds:
        start = postgres.process.log.stat().st_size
        time.sleep(IDLE_SECONDS)
        entries = postgres.process.log.read_bytes()[start - 1 :].decode().split("\n@")
        for row, mode in zip(rows, MODES, strict=True):
            count = sum(entry.startswith(f"{mode} LOG") and "outbox_messages" in entry for entry in entries)
            row.record(count * 60 / IDLE_SECONDS)
    query(postgres.url(), "ALTER SYSTEM RESET ALL")
    query(postgres.url(), "SELECT pg_reload_conf()")
    for relay in relays:
        relay.stop()


def cdc(stand: Stand) -> None:
    slow = stand.row("polling, commit to arrival", "ms")
    delays = {"poll": slow, "cdc": stand.row("CDC, commit to arrival", "ms", slow, ("at most", 0.2))}
    steady = stand.row("polling, a burst from its commit", "events/s")
    rates = {"poll": steady, "cdc": stand.row("CDC, a burst from its commit", "events/s", steady, ("at least", 0.9))}
    for _ in stand.rounds:
        for mode in MODES:
            stand.empty_queue()
            relay, url = _start(stand, mode)
            delays[mode].record(stand.servers.broker.call(lambda link: _delay(link, url)))  # noqa: B023
            # Long enough to tell apart two rates that lie close together.
            burst = 5 * stand.events
            stand.insert_events(url, burst)
            committed = time.perf_counter()
            stand.watch_queue(relay, burst)
            rates[mode].record(burst / (time.perf_counter() - committed))
            relay.stop()
    _idle_queries(stand)
