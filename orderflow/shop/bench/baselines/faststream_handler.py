"""A FastStream subscriber with the textbook's inbox insert, running the specimen's handler on as many connections."""

import asyncio
import os
from typing import Any

import uvloop
from faststream.rabbit import Channel, ExchangeType, QueueType, RabbitBroker, RabbitExchange, RabbitQueue
from pydantic import BaseModel

from orderflow.shop.bench import bodies
from orderflow.shop.bench.baselines import queue_names, ready, textbook
from orderflow.shop.bench.baselines.textbook_handler import credit


class CloudEvent(BaseModel):
    id: str
    data: dict[str, Any]


async def main() -> None:
    engine = await textbook.open_database(bodies.AT_A_TIME, textbook.INBOX, *bodies.TABLES)
    broker, slots = RabbitBroker(os.environ["BROKER_URL"], logger=None), asyncio.Semaphore(bodies.AT_A_TIME)

    @broker.subscriber(
        RabbitQueue(queue_names.FASTSTREAM, QueueType.QUORUM, durable=True),
        RabbitExchange("events", ExchangeType.TOPIC, durable=True),
        channel=Channel(prefetch_count=4 * bodies.AT_A_TIME),
        # FastStream does not know the content type of a CloudEvent.
        decoder=lambda message: CloudEvent.model_validate_json(message.body),
    )
    async def handle(event: CloudEvent) -> None:
        async with slots:
            await textbook.apply_once(engine, event.id, event.data, credit)

    await broker.start()
    ready()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
