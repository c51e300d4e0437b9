"""The order service's transactions. Each change commits together with the event that announces it."""

from uuid import UUID

from sqlalchemy.exc import IntegrityError
from sqlmodel import select
from sqlmodel.ext.asyncio.session import AsyncSession

from order_service.jobs import announce_status
from order_service.models import Order
from order_service.prices import priced_lines
from order_service.schemas import NewOrder
from shared import outbox
from shared.contracts.orders import MAX_TOTAL_MINOR, Line, OrderCancelRequested, OrderCreated
from shared.ids import new_id
from shared.refusals import Conflict, Invalid, NotFound, Refusal
from shared.values import now
from shared.web.idempotency import key_reused


async def place_order(
    session: AsyncSession, customer_id: str, request: NewOrder, key: str | None, *, may_set_prices: bool = False
) -> tuple[Order, bool]:
    """Returns the order, and whether an earlier request with the same key had already placed it."""
    try:
        async with session.begin():  # Both rows or neither. The relay publishes the event afterwards.
            lines = await priced_lines(session, request, may_set_prices=may_set_prices)
            order = _new_order(customer_id, request.currency, lines, key)
            session.add(order)
            outbox.add(session, order, _created(order, lines))
    except (IntegrityError, Refusal):
        # A repeat ends here: the unique index refuses its key, or the prices have changed since the first request.
        query = select(Order).where(Order.customer_id == customer_id, Order.idempotency_key == key)
        if key is None or (first := (await session.exec(query)).first()) is None:
            raise
        if not _asks_for(request, first):
            raise key_reused() from None
        return first, True
    return order, False


async def cancel_order(session: AsyncSession, order_id: UUID, owner: str | None) -> Order:
    """Only asks: the warehouse may have shipped already, and it decides."""
    async with session.begin():
        order = await find_order(session, order_id, owner, lock=True)
        if order.status in ("rejected", "shipped"):
            raise Conflict("order-finished", f"The order is {order.status} and cannot be cancelled.")
        if order.status in ("created", "reserved"):
            order.change_status("cancelling")
            outbox.add(session, order, OrderCancelRequested(order_id=order.id))
            announce_status(session, order)
    return order


async def find_order(session: AsyncSession, order_id: UUID, owner: str | None, *, lock: bool = False) -> Order:
    """With an `owner`, someone else's order looks like one that does not exist."""
    order = await session.get(Order, order_id, with_for_update=lock or None, populate_existing=lock)
    if order is None or owner not in (None, order.customer_id):
        raise NotFound("There is no such order.")
    return order


def _new_order(customer_id: str, currency: str, lines: list[Line], key: str | None) -> Order:
    total = sum(line.quantity * line.unit_price_minor for line in lines)
    if total > MAX_TOTAL_MINOR:
        raise Invalid("invalid-request", f"The total must be at most {MAX_TOTAL_MINOR} minor units.", pointer="/lines")
    placed_at = now()
    return Order(
        id=new_id(),
        customer_id=customer_id,
        idempotency_key=key,
        currency=currency,
        total_minor=total,
        lines=[line.model_dump() for line in lines],
        created_at=placed_at,
        updated_at=placed_at,
    )


def _created(order: Order, lines: list[Line]) -> OrderCreated:
    return OrderCreated(
        order_id=order.id,
        customer_id=order.customer_id,
        currency=order.currency,
        total_minor=order.total_minor,
        lines=lines,
    )


def _asks_for(request: NewOrder, order: Order) -> bool:
    """A line that leaves its price out matches any price."""
    if (request.currency, len(request.lines)) != (order.currency, len(order.lines)):
        return False
    pairs = zip(request.lines, order.lines, strict=True)
    return all(asked.model_dump(exclude_none=True).items() <= stored.items() for asked, stored in pairs)
