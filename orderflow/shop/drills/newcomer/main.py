from sqlmodel.ext.asyncio.session import AsyncSession

from orderflow.shop.drills.newcomer import NAME
from shared.app import create_app
from shared.contracts.orders import OrderCancelRequested, OrderCreated
from shared.database import execute
from shared.events import Event
from shared.inbox import Inbox, envelope
from shared.topology import listed_services

inbox = Inbox()


async def note(session: AsyncSession, event: Event) -> None:
    await execute(session, "INSERT INTO noted (event_id) VALUES (%(id)s)", id=envelope(session).id)


inbox.on(OrderCreated)(note)
inbox.on(OrderCancelRequested)(note)

app = create_app(listed_services()[NAME], [], inbox)
