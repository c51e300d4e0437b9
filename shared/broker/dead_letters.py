"""Looking at, and sending back, what a consumer could not store."""

from collections.abc import AsyncIterator

from aiormq.abc import DeliveredMessage

from shared.broker import queues
from shared.broker.frames import Outgoing
from shared.broker.link import BrokerError, Link
from shared.broker.publishing import publish
from shared.ids import new_id
from shared.topology import Service


async def take(link: Link, service: Service, limit: int | None = None) -> AsyncIterator[DeliveredMessage]:
    """Yields the oldest dead letters. Those not acknowledged go back when the link closes."""
    waiting = await queues.depth(link, service.dead_letter_queue)
    for _ in range(min(waiting, limit or waiting)):
        with link.deadline():
            message = await link.channel.basic_get(service.dead_letter_queue)
        if message.delivery_tag is None:
            return
        yield message


async def requeue(link: Link, service: Service) -> int:
    """Moves each body to the service's own queue, under fresh properties, so no one else gets it twice."""
    count = 0
    async for message in take(link, service):
        copy = Outgoing(
            message.header.properties.message_id or str(new_id()), service.queue, message.body, mandatory=True
        )
        if failures := await publish(link, "", [copy]):
            raise BrokerError(failures[copy.message_id])
        with link.deadline():
            await link.channel.basic_ack(message.delivery_tag or 0)
        count += 1
    return count
