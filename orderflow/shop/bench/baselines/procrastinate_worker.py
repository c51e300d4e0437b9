"""procrastinate, running ten jobs at a time. It claims one job with each query, and has no setting for more."""

import os

import uvloop
from procrastinate import App, PsycopgConnector
from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.bench import bodies
from orderflow.shop.bench.baselines import ready, textbook


async def main() -> None:
    engine = await textbook.open_database(bodies.AT_A_TIME, *bodies.TABLES)
    app = App(connector=PsycopgConnector(conninfo=os.environ["DATABASE_URL"], min_size=bodies.AT_A_TIME + 1))

    @app.task(name="write")
    async def write(number: int) -> None:
        async with AsyncSession(engine) as session:
            await bodies.write_entry(session, number)
            await session.commit()

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        ready()
        # The stand adds jobs in bulk, and a notification for each would only slow it.
        await app.run_worker_async(concurrency=bodies.AT_A_TIME, listen_notify=False, fetch_job_polling_interval=0.5)


if __name__ == "__main__":
    uvloop.run(main())
