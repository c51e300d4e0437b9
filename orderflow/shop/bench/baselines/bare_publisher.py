"""The client library's limit: confirmed publishes with no database."""

import asyncio
import os

import aio_pika
import uvloop

from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import ready

IN_FLIGHT = 500


async def open_exchange() -> aio_pika.abc.AbstractExchange:
    connection = await aio_pika.connect(os.environ["BROKER_URL"])
    channel = await connection.channel(on_return_raises=True)
    return await channel.get_exchange("events")


async def publish(exchange: aio_pika.abc.AbstractExchange, message_id: int, body: bytes) -> None:
    message = aio_pika.Message(body, message_id=str(message_id), delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
    await exchange.publish(message, workload.EVENT_TYPE)


async def main() -> None:
    bodies = enumerate([workload.message(number) for number in range(int(os.environ["EVENTS"]))])
    exchange = await open_exchange()

    async def work() -> None:
        for number, body in bodies:
            await publish(exchange, number, body)

    ready()
    await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
