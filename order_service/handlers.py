"""What the warehouse's events do to an order. Each handler runs inside the inbox's transaction."""

from collections.abc import Sequence
from uuid import UUID

from sqlmodel import col, select
from sqlmodel.ext.asyncio.session import AsyncSession

from order_service.jobs import announce_status, webhook_of
from order_service.models import FINAL, Order, OrderStatus
from shared.contracts.reservations import (
    ReservationConfirmed,
    ReservationRejected,
    ReservationReleased,
    ReservationShipped,
)
from shared.database import as_json, execute
from shared.inbox import CannotHandle, Inbox, Received
from shared.values import now

inbox = Inbox()

# `Order.change_status`, for many.
_RESERVE = """
UPDATE orders SET status = 'reserved', updated_at = greatest(%(now)s, updated_at + interval '1 microsecond')
WHERE id = ANY (ARRAY (SELECT json_array_elements_text(%(ids)s::json)::uuid)) AND status = 'created' RETURNING id
"""


@inbox.on(ReservationRejected)
async def reject(session: AsyncSession, event: ReservationRejected) -> None:
    await _finish(session, event.order_id, "rejected", event.customer_reason)


@inbox.on(ReservationReleased)
async def cancel(session: AsyncSession, event: ReservationReleased) -> None:
    await _finish(session, event.order_id, "cancelled", event.reason)


@inbox.on(ReservationShipped)
async def ship(session: AsyncSession, event: ReservationShipped) -> None:
    await _finish(session, event.order_id, "shipped")


@inbox.on_batch(ReservationConfirmed)
async def confirm(session: AsyncSession, batch: Sequence[Received[ReservationConfirmed]]) -> None:
    """Nearly every order gets this event, so a whole batch takes one statement."""
    events = {received.event.order_id: received for received in batch}
    reserved = {row.id for row in await execute(session, _RESERVE, ids=as_json(list(events)), now=now())}
    for order_id in events.keys() - reserved:
        await _lock(session, order_id)  # Raises if the order is missing. A cancelled one stays as it is.
    if webhook_of(session):
        changed = select(Order).where(col(Order.id).in_(reserved)).execution_options(populate_existing=True)
        for order in await session.exec(changed):
            announce_status(session, order, events[order.id].traceparent)


async def _finish(session: AsyncSession, order_id: UUID, status: OrderStatus, reason: str | None = None) -> None:
    order = await _lock(session, order_id)
    if order.status not in FINAL:
        order.change_status(status)
        order.reason = reason
        announce_status(session, order)


async def _lock(session: AsyncSession, order_id: UUID) -> Order:
    order = await session.get(Order, order_id, with_for_update=True, populate_existing=True)
    if order is None:
        raise CannotHandle(f"there is no order {order_id}")
    return order
