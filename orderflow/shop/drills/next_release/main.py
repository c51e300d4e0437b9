from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.drills.next_release import WrappingRequested
from shared.app import create_app
from shared.contracts.orders import OrderCancelRequested, OrderCreated
from shared.database import execute
from shared.inbox import Inbox
from shared.topology import listed_services
from warehouse_service import handlers
from warehouse_service.jobs import worker
from warehouse_service.routes import router
from warehouse_service.settings import WarehouseSettings

inbox = Inbox()
inbox.on_batch(OrderCreated)(handlers.reserve)


@inbox.on(WrappingRequested)
async def wrap(session: AsyncSession, event: WrappingRequested) -> None:
    await execute(
        session, "UPDATE reservations SET wrappings = wrappings + 1 WHERE order_id = %(id)s", id=event.order_id
    )


@inbox.on(OrderCancelRequested)
async def release(session: AsyncSession, event: OrderCancelRequested) -> None:
    await handlers.release(session, event)
    raise RuntimeError("the bug for which this release is rolled back")


@worker.every("0 3 * * *")
async def count_wrappings(session: AsyncSession) -> None:
    await execute(session, "SELECT sum(wrappings) FROM reservations")


app = create_app(listed_services()["warehouse"], [router], inbox, worker=worker, settings=WarehouseSettings)
