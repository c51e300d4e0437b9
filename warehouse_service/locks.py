"""The warehouse's row locks. Each function gives the rows as they are under the lock.

Every writer locks in one order, so that no two can wait on each other: its reservations by order, then stock by SKU.
"""

from collections.abc import Iterable
from uuid import UUID

from sqlalchemy import ARRAY, Text, Uuid, any_, literal
from sqlalchemy.dialects.postgresql import insert
from sqlmodel import col, select
from sqlmodel.ext.asyncio.session import AsyncSession

from warehouse_service.models import Reservation, Stock


async def lock_reservation(session: AsyncSession, order_id: UUID) -> Reservation | None:
    return await session.get(Reservation, order_id, with_for_update=True, populate_existing=True)


async def lock_reservations(session: AsyncSession, order_ids: Iterable[UUID]) -> list[Reservation]:
    wanted = col(Reservation.order_id) == any_(literal(list(order_ids), ARRAY(Uuid)))
    query = select(Reservation).where(wanted).order_by(col(Reservation.order_id)).with_for_update()
    return list(await session.exec(query.execution_options(populate_existing=True)))


async def lock_stock(session: AsyncSession, skus: Iterable[str]) -> dict[str, Stock]:
    """An unknown SKU is left out."""
    # One array, because IN takes a parameter for each value, and a statement has room for only 65,535.
    wanted = literal(list(skus), ARRAY(Text))
    query = select(Stock).where(col(Stock.sku) == any_(wanted)).order_by(Stock.sku).with_for_update()
    return {level.sku: level for level in await session.exec(query.execution_options(populate_existing=True))}


async def lock_or_add_stock(session: AsyncSession, skus: Iterable[str]) -> dict[str, Stock]:
    """An unknown SKU is added, with nothing on hand."""
    add = insert(Stock).values([{"sku": sku} for sku in sorted(skus)])
    # The update changes nothing. It locks the rows that exist, in the same pass that adds the others.
    upsert = add.on_conflict_do_update(index_elements=["sku"], set_={"on_hand": Stock.on_hand}).returning(Stock)
    levels = await session.exec(upsert.execution_options(populate_existing=True))
    return {level.sku: level for level in levels.scalars()}
