from datetime import datetime, timedelta
from typing import Any, Literal
from uuid import UUID

from sqlalchemy import BigInteger, Index, Text, Uuid, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlmodel import SQLModel

from shared.columns import BYTEWISE_TEXT, column, moment
from shared.values import now

OrderStatus = Literal["created", "reserved", "cancelling", "rejected", "cancelled", "shipped"]
FINAL: tuple[OrderStatus, ...] = ("rejected", "cancelled", "shipped")


class Order(SQLModel, table=True):
    __tablename__ = "orders"
    __table_args__ = (
        Index(
            "orders_by_idempotency_key",
            "customer_id",
            "idempotency_key",
            unique=True,
            postgresql_where=text("idempotency_key IS NOT NULL"),
        ),
        Index("orders_by_customer", "customer_id", "created_at", "id"),
        Index("orders_by_customer_and_status", "customer_id", "status", "created_at", "id"),
        Index("orders_by_status", "status", "created_at", "id"),
        Index("orders_by_age", "created_at", "id"),
    )

    id: UUID = column(Uuid, primary_key=True)
    customer_id: str = column(BYTEWISE_TEXT)
    idempotency_key: str | None = column(BYTEWISE_TEXT, nullable=True)
    status: OrderStatus = column(Text, default="created")
    reason: str | None = column(Text, nullable=True, default=None)
    currency: str = column(Text)
    total_minor: int = column(BigInteger)
    # Lines never change and are only read with their order, so they live in its row.
    lines: list[dict[str, Any]] = column(JSONB)
    event_count: int = column(BigInteger, default=0)
    created_at: datetime = moment()
    updated_at: datetime = moment()

    @property
    def subject(self) -> str:
        return str(self.id)

    def change_status(self, status: OrderStatus) -> None:
        # The last change may have been made by a replica whose clock is ahead of ours.
        self.status, self.updated_at = status, max(now(), self.updated_at + timedelta(microseconds=1))


class Price(SQLModel, table=True):
    __tablename__ = "prices"

    currency: str = column(BYTEWISE_TEXT, primary_key=True)
    sku: str = column(BYTEWISE_TEXT, primary_key=True)
    unit_price_minor: int = column(BigInteger)
