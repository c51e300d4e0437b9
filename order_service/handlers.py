"""What the warehouse's events do to an order. Each handler runs inside the inbox's transaction."""

from uuid import UUID

from sqlmodel.ext.asyncio.session import AsyncSession

from order_service.models import FINAL, Order, OrderStatus
from shared.contracts.reservations import (
    ReservationConfirmed,
    ReservationRejected,
    ReservationReleased,
    ReservationShipped,
)
from shared.inbox import CannotHandle, Inbox
from shared.values import now

inbox = Inbox()


@inbox.on(ReservationConfirmed)
async def confirm(session: AsyncSession, event: ReservationConfirmed) -> None:
    order = await _lock(session, event.order_id)
    if order.status == "created":
        order.status, order.updated_at = "reserved", now()


@inbox.on(ReservationRejected)
async def reject(session: AsyncSession, event: ReservationRejected) -> None:
    await _finish(session, event.order_id, "rejected", event.reason)


@inbox.on(ReservationReleased)
async def cancel(session: AsyncSession, event: ReservationReleased) -> None:
    await _finish(session, event.order_id, "cancelled")


@inbox.on(ReservationShipped)
async def ship(session: AsyncSession, event: ReservationShipped) -> None:
    await _finish(session, event.order_id, "shipped")


async def _finish(session: AsyncSession, order_id: UUID, status: OrderStatus, reason: str | None = None) -> None:
    order = await _lock(session, order_id)
    if order.status not in FINAL:
        order.status, order.reason, order.updated_at = status, reason, now()


async def _lock(session: AsyncSession, order_id: UUID) -> Order:
    order = await session.get(Order, order_id, with_for_update=True)
    if order is None:
        raise CannotHandle(f"there is no order {order_id}")
    return order
