"""A textbook warehouse, 16 messages at a time. With RELAY set, it also sends its replies."""

import asyncio
import json
import os
from typing import Any
from uuid import uuid4

import uvloop
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncConnection

from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import queue_names, ready, textbook

AT_A_TIME = 16

TABLES = (
    textbook.INBOX,
    "CREATE TABLE stock (sku text PRIMARY KEY, on_hand bigint, reserved bigint, CHECK (reserved <= on_hand))",
    "CREATE TABLE reservations (order_id uuid PRIMARY KEY, status text, lines jsonb)",
    "CREATE TABLE outbox_messages (id uuid PRIMARY KEY, type text, payload jsonb)",
)
TAKE = text("UPDATE stock SET reserved = reserved + :quantity WHERE sku = :sku")
RESERVE = text("INSERT INTO reservations VALUES (:id, 'reserved', :lines)")
REPLY = text("INSERT INTO outbox_messages VALUES (:id, 'reservation.confirmed.v1', :payload)")


async def reserve(connection: AsyncConnection, order: Any) -> None:
    for line in sorted(order["lines"], key=lambda line: line["sku"]):
        await connection.execute(TAKE, line)
    await connection.execute(RESERVE, {"id": order["order_id"], "lines": json.dumps(order["lines"])})
    await connection.execute(REPLY, {"id": uuid4(), "payload": json.dumps({"order_id": order["order_id"]})})


async def main() -> None:
    engine = await textbook.open_database(AT_A_TIME + 1, *TABLES)
    async with engine.begin() as connection:
        stock = [{"sku": sku, "units": workload.UNITS} for sku in workload.SKUS]
        await connection.execute(text("INSERT INTO stock VALUES (:sku, :units, 0)"), stock)
    _queue = await textbook.consume(queue_names.ORDERS, engine, AT_A_TIME, reserve)
    ready()
    await (textbook.relay(engine, queue_names.REPLIES) if os.getenv("RELAY") else asyncio.Future())


if __name__ == "__main__":
    uvloop.run(main())
