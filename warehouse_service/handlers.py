"""What the order service's events do to the stock. Each handler runs inside the inbox's transaction."""

from collections.abc import Mapping, Sequence
from uuid import UUID

from sqlalchemy import ARRAY, Uuid, any_, literal
from sqlmodel import col, select
from sqlmodel.ext.asyncio.session import AsyncSession

from shared import outbox
from shared.contracts.orders import OrderCancelRequested, OrderCreated
from shared.contracts.reservations import ReservationConfirmed, ReservationRejected, ReservationReleased
from shared.database import write_rows
from shared.inbox import Inbox, Received
from warehouse_service import stock
from warehouse_service.jobs import start_timer, stop_timer
from warehouse_service.locks import lock_reservation, lock_stock
from warehouse_service.models import Reservation, Stock

inbox = Inbox()

# One statement for the whole list. `session.add` would do as well, and nearly double the handler's processor time.
# There is no ON CONFLICT: a missing row cannot be locked, so the primary key must stop a second writer.
_INSERT_RESERVATIONS = """
INSERT INTO reservations (order_id, status, reason, lines, event_count)
SELECT * FROM jsonb_to_recordset(%(rows)s::jsonb)
    AS new (order_id uuid, status text, reason text, lines jsonb, event_count bigint)
"""


@inbox.on(OrderCancelRequested)
async def release(session: AsyncSession, event: OrderCancelRequested) -> None:
    reservation = await lock_reservation(session, event.order_id)
    if reservation is None:
        # An order never seen gets an empty reservation to release, so that a late `created` reserves nothing.
        reservation = Reservation(order_id=event.order_id, status="reserved", lines=[])
        session.add(reservation)
    if reservation.status == "reserved":
        stock.release(reservation, await lock_stock(session, reservation.quantities))
        outbox.add(session, reservation, ReservationReleased(order_id=event.order_id))
        await stop_timer(session, event.order_id)


@inbox.on_batch(OrderCreated, size=500)
async def reserve(session: AsyncSession, batch: Sequence[Received[OrderCreated]]) -> None:
    """Takes a list, so that a best-selling SKU is locked and written once for all its orders."""
    ids = literal([received.event.order_id for received in batch], ARRAY(Uuid))
    answered = set(await session.exec(select(Reservation.order_id).where(col(Reservation.order_id) == any_(ids))))
    levels = await lock_stock(session, {line.sku for received in batch for line in received.event.lines})
    new: dict[UUID, Reservation] = {}
    for received in batch:
        event = received.event
        if event.order_id in answered or event.order_id in new:
            continue
        quantities = stock.sum_by_sku((line.sku, line.quantity) for line in event.lines)
        reservation = new[event.order_id] = stock.reserve(event.order_id, quantities, levels)
        outbox.add(session, reservation, _reply(reservation, levels), traceparent=received.traceparent)
        if reservation.status == "reserved":
            start_timer(session, event.order_id, received.traceparent)
    await write_rows(session, _INSERT_RESERVATIONS, list(new.values()))


def _reply(reservation: Reservation, levels: Mapping[str, Stock]) -> ReservationConfirmed | ReservationRejected:
    if reservation.reason is None:
        return ReservationConfirmed(order_id=reservation.order_id)
    without_counts = stock.shortage(reservation.quantities, levels, with_counts=False)
    return ReservationRejected(order_id=reservation.order_id, reason=reservation.reason, customer_reason=without_counts)
