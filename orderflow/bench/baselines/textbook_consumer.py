"""One transaction and one ack for each message, 16 at a time."""

import asyncio
import json
import os
from uuid import uuid4

import aio_pika
import uvloop
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from orderflow.bench import workload

AT_A_TIME = 16

TABLES = (
    "inbox (id text PRIMARY KEY, received_at timestamptz DEFAULT now())",
    "stock (sku text PRIMARY KEY, on_hand bigint, reserved bigint, CHECK (reserved <= on_hand))",
    "reservations (order_id uuid PRIMARY KEY, status text, lines jsonb)",
    "outbox (id uuid PRIMARY KEY, type text, payload jsonb, published_at timestamptz)",
)
RECORD = text("INSERT INTO inbox (id) VALUES (:id) ON CONFLICT DO NOTHING")
TAKE = text("UPDATE stock SET reserved = reserved + :quantity WHERE sku = :sku")
RESERVE = text("INSERT INTO reservations VALUES (:id, 'reserved', :lines)")
REPLY = text("INSERT INTO outbox VALUES (:id, 'reservation.confirmed.v1', :payload)")


async def main() -> None:
    engine = create_async_engine(os.environ["DATABASE_URL"].replace("://", "+asyncpg://"), pool_size=AT_A_TIME)
    async with engine.begin() as connection:
        for table in TABLES:
            await connection.execute(text(f"CREATE TABLE {table}"))
        stock = [{"sku": sku, "units": workload.UNITS} for sku in workload.SKUS]
        await connection.execute(text("INSERT INTO stock VALUES (:sku, :units, 0)"), stock)

    async def handle(message: aio_pika.abc.AbstractIncomingMessage) -> None:
        event = json.loads(message.body)
        order_id, lines = event["data"]["order_id"], event["data"]["lines"]
        async with engine.begin() as connection:
            if (await connection.execute(RECORD, {"id": event["id"]})).rowcount:
                for line in sorted(lines, key=lambda line: line["sku"]):
                    await connection.execute(TAKE, line)
                await connection.execute(RESERVE, {"id": order_id, "lines": json.dumps(lines)})
                await connection.execute(REPLY, {"id": uuid4(), "payload": json.dumps({"order_id": order_id})})
        await message.ack()

    broker = await aio_pika.connect(os.environ["BROKER_URL"])
    channel = await broker.channel()
    await channel.set_qos(prefetch_count=AT_A_TIME)
    queue = await channel.get_queue("warehouse.events")
    await queue.consume(handle)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
