from order_service import service
from order_service.schemas import NewOrder
from orderflow.shop.drills.scene import order_body


async def place_order(session, customer="c-1"):
    order, _ = await service.place_order(session, customer, NewOrder(**order_body()), None, may_set_prices=True)
    return order
