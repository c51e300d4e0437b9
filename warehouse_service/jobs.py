"""A reservation that is not shipped in time expires. Its timer commits with it."""

from collections.abc import Sequence
from datetime import timedelta
from uuid import UUID

from sqlmodel.ext.asyncio.session import AsyncSession

from shared import jobs, outbox
from shared.contracts.reservations import ReservationReleased
from shared.jobs import Job, Worker
from shared.resources import resource
from warehouse_service import stock
from warehouse_service.locks import lock_reservations, lock_stock
from warehouse_service.settings import WarehouseSettings

worker = Worker()


class ExpireReservation(Job):
    type = "expire_reservation.v1"
    order_id: UUID


def _lifetime(session: AsyncSession) -> float | None:
    try:
        return resource(session, WarehouseSettings).reservation_seconds
    except LookupError:  # A script's own session has no settings.
        return None


def start_timer(session: AsyncSession, order_id: UUID, traceparent: str | None) -> None:
    if seconds := _lifetime(session):
        job = ExpireReservation(order_id=order_id)
        jobs.add(session, job, after=timedelta(seconds=seconds), key=f"expire-{order_id}", traceparent=traceparent)


async def stop_timer(session: AsyncSession, order_id: UUID) -> None:
    """Only tidies up. A timer that is left finds the reservation closed."""
    if _lifetime(session):
        await jobs.cancel(session, f"expire-{order_id}")


# Few seconds, because they also bound how long a frozen process can keep the stock locked.
@worker.on_batch(ExpireReservation, size=200, seconds=8)
async def expire(session: AsyncSession, batch: Sequence[ExpireReservation]) -> None:
    """Takes the locks that a ship or a cancel takes, so whichever comes first wins."""
    due = {job.order_id: jobs.current(session, job) for job in batch}
    still_open = [each for each in await lock_reservations(session, due) if each.status == "reserved"]
    levels = await lock_stock(session, {sku for reservation in still_open for sku in reservation.quantities})
    for reservation in still_open:
        stock.release(reservation, levels)
        reservation.reason = "expired"
        event = ReservationReleased(order_id=reservation.order_id, reason=reservation.reason)
        outbox.add(session, reservation, event, traceparent=due[reservation.order_id].traceparent)
