"""An async SQLModel route that looks up prices, and stores an order, its lines and an outbox row. No token, no key."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from uuid import UUID, uuid4

import uvicorn
from fastapi import FastAPI, HTTPException
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.asyncio import create_async_engine
from sqlmodel import Field, SQLModel, col, insert, select
from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.bench import workload
from orderflow.shop.bench.baselines import ready


class NewLine(SQLModel):
    sku: str
    quantity: int
    unit_price_minor: int


class NewOrder(SQLModel):
    currency: str
    lines: list[NewLine]


class Price(SQLModel, table=True):
    __tablename__ = "prices"
    currency: str = Field(primary_key=True)
    sku: str = Field(primary_key=True)
    unit_price_minor: int


class Order(SQLModel, table=True):
    __tablename__ = "orders"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    status: str = "created"
    currency: str
    total_minor: int


class Line(NewLine, table=True):
    order_id: UUID = Field(primary_key=True)
    number: int = Field(primary_key=True)


class Event(SQLModel, table=True):
    __tablename__ = "outbox_messages"
    id: UUID = Field(default_factory=uuid4, primary_key=True)
    type: str
    payload: dict[str, Any] = Field(sa_type=JSONB)


engine = create_async_engine(os.environ["DATABASE_URL"].replace("://", "+psycopg://"), pool_size=16, max_overflow=0)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(SQLModel.metadata.create_all)
        prices = [{"currency": "USD", "sku": sku, "unit_price_minor": workload.UNIT_PRICE} for sku in workload.SKUS]
        await connection.execute(insert(Price), prices)
    ready()
    yield


async def place_order(body: NewOrder) -> Order:
    order = Order(currency=body.currency, total_minor=sum(line.quantity * line.unit_price_minor for line in body.lines))
    async with AsyncSession(engine, expire_on_commit=False) as session:
        wanted = Price.currency == body.currency, col(Price.sku).in_(line.sku for line in body.lines)
        listed = dict((await session.exec(select(Price.sku, Price.unit_price_minor).where(*wanted))).all())
        if any(listed.get(line.sku) != line.unit_price_minor for line in body.lines):
            raise HTTPException(409, "A price is not the listed one.")
        session.add(order)
        for number, line in enumerate(body.lines):
            session.add(Line(order_id=order.id, number=number, **line.model_dump()))
        session.add(Event(type="order.created.v1", payload={"order_id": str(order.id), **body.model_dump()}))
        await session.commit()
    return order


def serve(app: FastAPI) -> None:
    app.post("/orders", status_code=201)(place_order)
    uvicorn.run(app, port=int(os.environ["PORT"]), access_log=False)


if __name__ == "__main__":
    serve(FastAPI(lifespan=lifespan))
