"""DBOS, with a queued workflow of one transaction for each job. It claims in large batches, and runs ten at a time."""

import asyncio
import os
from typing import cast

import uvloop
from dbos import DBOS, AsyncSQLAlchemyDatasource
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.bench import bodies
from orderflow.shop.bench.baselines import ready, textbook

# A limit of ten would also bound each claim at ten jobs, which is slower.
CLAIMED = 100
POLL_SECONDS = 0.1


async def main() -> None:
    url, engine = os.environ["DATABASE_URL"], await textbook.open_database(bodies.AT_A_TIME, *bodies.TABLES)
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "WARNING"})
    source = await AsyncSQLAlchemyDatasource.create(
        url, engine=engine, sessionmaker=async_sessionmaker(class_=AsyncSession)
    )
    slots = asyncio.Semaphore(bodies.AT_A_TIME)

    # Its default is SERIALIZABLE, which no other contender pays for.
    @source.transaction(isolation_level="READ COMMITTED")
    async def write_entry(number: int) -> None:
        await bodies.write_entry(cast(AsyncSession, source.sql_session()), number)

    @DBOS.workflow(name="write")
    async def write(number: int) -> None:
        async with slots:
            await write_entry(number)

    DBOS.launch()
    await DBOS.register_queue_async("jobs", worker_concurrency=CLAIMED, polling_interval_sec=POLL_SECONDS)
    ready()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
