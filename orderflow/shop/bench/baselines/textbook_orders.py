"""A textbook order service in one process: the plain route, a polling relay, and a consumer of the replies."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncConnection

from orderflow.shop.bench.baselines import plain_api, queue_names, textbook

AT_A_TIME = 16

TIMES = "ALTER TABLE orders ADD created_at timestamptz DEFAULT now(), ADD updated_at timestamptz"
CONFIRM = text("UPDATE orders SET status = 'reserved', updated_at = now() WHERE id = :order_id AND status = 'created'")


async def confirm(connection: AsyncConnection, reply: Any) -> None:
    await connection.execute(CONFIRM, reply)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with plain_api.lifespan(app), asyncio.TaskGroup() as tasks:
        engine = await textbook.open_database(AT_A_TIME + 1, textbook.INBOX, TIMES)
        _queue = await textbook.consume(queue_names.REPLIES, engine, AT_A_TIME, confirm)
        relay = tasks.create_task(textbook.relay(engine, queue_names.ORDERS))
        yield
        relay.cancel()


if __name__ == "__main__":
    plain_api.serve(FastAPI(lifespan=lifespan))
