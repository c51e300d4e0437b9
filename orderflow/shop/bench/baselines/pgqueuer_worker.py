"""pgqueuer on asyncpg with durable tables. It claims and completes in large batches, and runs ten bodies at a time."""

import asyncio
import json
import os

import asyncpg  # type: ignore[import-untyped]
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager
from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.bench import bodies
from orderflow.shop.bench.baselines import ready, textbook

BATCH = 100


async def main() -> None:
    engine = await textbook.open_database(bodies.AT_A_TIME, *bodies.TABLES)
    queries = Queries(AsyncpgDriver(await asyncpg.connect(os.environ["DATABASE_URL"])))
    await queries.install()
    manager = QueueManager(queries)
    # Its own limit would also bound each claim at ten jobs, which is far slower.
    slots = asyncio.Semaphore(bodies.AT_A_TIME)

    @manager.entrypoint("write")
    async def write(job: Job) -> None:
        async with slots, AsyncSession(engine) as session:
            await bodies.write_entry(session, **json.loads(job.payload or b""))
            await session.commit()

    ready()
    await manager.run(batch_size=BATCH, max_concurrent_tasks=4 * BATCH)


if __name__ == "__main__":
    uvloop.run(main())
