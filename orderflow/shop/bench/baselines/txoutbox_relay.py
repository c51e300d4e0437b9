"""txoutbox, with a batch and a concurrency of 500."""

import os

import asyncpg  # type: ignore[import-untyped]
import uvloop
from txoutbox import OutboxMessage, Relay, RelayConfig
from txoutbox.adapters.postgres import PostgresStorage

from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import ready
from orderflow.shop.bench.baselines.bare_publisher import open_exchange, publish


async def main() -> None:
    pool = await asyncpg.create_pool(os.environ["DATABASE_URL"])
    storage = PostgresStorage(pool)
    await storage.create_schema()
    rows = [(workload.EVENT_TYPE, str(number), workload.message(number)) for number in range(int(os.environ["EVENTS"]))]
    await pool.copy_records_to_table("outbox", records=rows, columns=["topic", "key", "payload"])
    await pool.execute("ANALYZE")
    exchange = await open_exchange()

    async def send(message: OutboxMessage) -> None:
        await publish(exchange, hash(message.id), message.payload)

    ready()
    await Relay(storage, send, config=RelayConfig(batch_size=500, concurrency=500)).run()


if __name__ == "__main__":
    uvloop.run(main())
