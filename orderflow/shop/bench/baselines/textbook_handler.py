"""The textbook consumer, running the specimen's handler on as many connections."""

import asyncio
from typing import Any

import uvloop
from sqlalchemy.ext.asyncio import AsyncConnection
from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.bench import bodies
from orderflow.shop.bench.baselines import queue_names, ready, textbook


async def credit(connection: AsyncConnection, event: Any) -> None:
    async with AsyncSession(connection) as session:
        await bodies.credit(session, event["number"], event["raises"])
        await session.flush()


async def main() -> None:
    engine = await textbook.open_database(bodies.AT_A_TIME, textbook.INBOX, *bodies.TABLES)
    _queue = await textbook.consume(queue_names.CREDITS, engine, bodies.AT_A_TIME, credit)
    ready()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
