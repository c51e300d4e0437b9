"""Tells the shop of each change of status. The job commits with the change, and the call happens afterwards."""

from uuid import UUID

from pydantic_core import to_json
from sqlmodel.ext.asyncio.session import AsyncSession

from order_service.models import Order
from order_service.schemas import OrderView
from order_service.webhook import Webhook, WebhookError
from shared import jobs
from shared.jobs import Job, Worker
from shared.resources import resource

worker = Worker()


class TellShop(Job):
    type = "tell_shop.v1"
    order_id: UUID
    # Written out at the change, so that every attempt sends the same text and needs no database connection.
    body: str


def webhook_of(session: AsyncSession) -> Webhook | None:
    try:
        return resource(session, Webhook)
    except LookupError:
        return None


def announce_status(session: AsyncSession, order: Order, traceparent: str | None = None) -> None:
    if webhook_of(session):
        body = to_json(
            {"type": "order.updated", "timestamp": order.updated_at, "data": OrderView.model_validate(order)}
        )
        jobs.add(session, TellShop(order_id=order.id, body=body.decode()), subject=order.id, traceparent=traceparent)


@worker.on(TellShop, seconds=15, attempts=100)
async def tell_shop(session: AsyncSession, job: TellShop) -> None:
    """The job's id is the message's, so the shop can tell a repeat."""
    if (webhook := webhook_of(session)) is None:
        raise WebhookError("ORDERS_WEBHOOK_URL is not set in this process")
    await webhook.send(str(jobs.current(session).id), job.body)
