"""The outbox and the inbox as they are usually written: a polling relay, and a transaction and an ack per message."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

import aio_pika
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

Handler = Callable[[AsyncConnection, Any], Awaitable[None]]

RELAY_BATCH = 500
RELAY_POLL_SECONDS = 0.05

INBOX = "CREATE TABLE inbox (id text PRIMARY KEY, received_at timestamptz DEFAULT now())"
_RECORD = text("INSERT INTO inbox (id) VALUES (:id) ON CONFLICT DO NOTHING")
_TAKE = text(f"""
DELETE FROM outbox_messages WHERE id IN (SELECT id FROM outbox_messages LIMIT {RELAY_BATCH} FOR UPDATE SKIP LOCKED)
RETURNING id::text, json_build_object('id', id, 'type', type, 'data', payload)::text
""")


async def open_database(connections: int, *tables: str) -> AsyncEngine:
    url = os.environ["DATABASE_URL"].replace("://", "+asyncpg://")
    engine = create_async_engine(url, pool_size=connections, max_overflow=0)
    async with engine.begin() as connection:
        for table in tables:
            await connection.execute(text(table))
    return engine


async def _open_queue(name: str) -> tuple[aio_pika.abc.AbstractChannel, aio_pika.abc.AbstractQueue]:
    broker = await aio_pika.connect(os.environ["BROKER_URL"])
    channel = await broker.channel(on_return_raises=True)
    queue = await channel.declare_queue(name, durable=True, arguments={"x-queue-type": "quorum"})
    await queue.bind("events", name)
    return channel, queue


async def apply_once(engine: AsyncEngine, event_id: str, data: Any, apply: Handler) -> None:
    async with engine.begin() as connection:
        if (await connection.execute(_RECORD, {"id": event_id})).rowcount:
            await apply(connection, data)


async def consume(name: str, engine: AsyncEngine, at_a_time: int, apply: Handler) -> aio_pika.abc.AbstractQueue:
    """Starts consuming, for as long as the caller keeps the queue."""
    slots = asyncio.Semaphore(at_a_time)

    async def handle(message: aio_pika.abc.AbstractIncomingMessage) -> None:
        event = json.loads(message.body)
        async with slots:
            await apply_once(engine, event["id"], event["data"], apply)
        await message.ack()

    channel, queue = await _open_queue(name)
    # More than it works on, so that no connection waits for the broker.
    await channel.set_qos(prefetch_count=4 * at_a_time)
    await queue.consume(handle)
    return queue


async def relay(engine: AsyncEngine, name: str) -> None:
    """Deletes a batch of rows, and commits once the broker has confirmed them all. It keeps no order."""
    channel, _ = await _open_queue(name)
    exchange = await channel.get_exchange("events")
    while True:
        async with engine.begin() as connection:
            messages = [
                aio_pika.Message(body.encode(), message_id=event_id, delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
                for event_id, body in await connection.execute(_TAKE)
            ]
            await asyncio.gather(*(exchange.publish(message, name) for message in messages))
        if len(messages) < RELAY_BATCH:
            await asyncio.sleep(RELAY_POLL_SECONDS)
