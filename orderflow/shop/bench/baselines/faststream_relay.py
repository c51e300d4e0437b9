"""faststream-outbox, relaying to RabbitMQ with many workers and batched fetches and deletes."""

import asyncio
import json
import os
from typing import Any

import uvloop
from faststream.rabbit import ExchangeType, RabbitBroker, RabbitExchange
from faststream_outbox import OutboxBroker, make_outbox_table
from sqlalchemy import MetaData, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import ready

WORKERS = 64


async def main() -> None:
    engine = create_async_engine(os.environ["DATABASE_URL"].replace("://", "+asyncpg://"), pool_size=WORKERS + 4)
    metadata = MetaData()
    outbox = OutboxBroker(engine, outbox_table=make_outbox_table(metadata, table_name="outbox"), logger=None)
    rabbit = RabbitBroker(os.environ["BROKER_URL"], logger=None)
    exchange = RabbitExchange("events", ExchangeType.TOPIC, durable=True)

    @rabbit.publisher(exchange=exchange, routing_key=workload.EVENT_TYPE, persist=True)
    @outbox.subscriber(
        "events", max_workers=WORKERS, fetch_batch_size=500, terminal_flush_batch_size=100, min_fetch_interval=0.01
    )
    async def relay(body: dict[str, Any]) -> dict[str, Any]:
        return body

    async with engine.begin() as connection:
        await connection.run_sync(metadata.create_all)
    async with AsyncSession(engine) as session, session.begin():
        bodies = [json.loads(workload.message(number)) for number in range(int(os.environ["EVENTS"]))]
        await outbox.publish_batch(*bodies, queue="events", session=session)
        await session.execute(text("ANALYZE"))
    await rabbit.start()
    ready()
    await outbox.start()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
