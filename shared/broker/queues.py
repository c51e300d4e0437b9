"""The one definition of a subscriber's queues, declared by its consumer and by every producer."""

import asyncio
from contextlib import suppress

from aio_pika import ExchangeType
from pamqp.common import FieldTable

from ..telemetry.logs import log
from ..topology import EXCHANGE, Service
from .connection import BrokerConnection, BrokerError

# How often a consumer binds its queue to other programs' exchanges, which may appear late or be made anew.
BIND_SECONDS = 5

# No delivery limit: crashes and outages redeliver good messages, and must never use them up.
# The consumer itself rejects whatever it cannot store.
_QUORUM: FieldTable = {"x-queue-type": "quorum", "x-delivery-limit": -1}


def queue_arguments(subscriber: Service) -> FieldTable:
    return {
        **_QUORUM,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": subscriber.dead_letter_queue,
        # Only together do these two make dead-lettering itself safe.
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }


async def declare_exchange(broker: BrokerConnection) -> None:
    with broker.deadline():
        await broker.channel.declare_exchange(EXCHANGE, ExchangeType.TOPIC, durable=True)


async def declare(broker: BrokerConnection, subscriber: Service) -> None:
    with broker.deadline():
        await broker.channel.declare_queue(subscriber.dead_letter_queue, durable=True, arguments=_QUORUM)
    with broker.deadline():
        queue = await broker.channel.declare_queue(
            subscriber.queue, durable=True, arguments=queue_arguments(subscriber)
        )
    for topic in subscriber.subscribes_to:
        with broker.deadline():
            await queue.bind(EXCHANGE, f"{topic}.#")


async def subscribe(broker: BrokerConnection, service: Service) -> None:
    """Declares a consumer's own queue, and keeps its `bindings` for as long as the connection lasts."""

    async def bind(faults: list[str]) -> list[str]:
        """A binding that is refused holds up nothing else, and is logged once."""
        found = [fault for pair in service.bindings if (fault := await broker.try_to_bind(service.queue, *pair))]
        log.warning("not bound, will keep trying", for_each=({"error": each} for each in found if each not in faults))
        return found

    async def keep_binding(faults: list[str]) -> None:
        with suppress(BrokerError):
            while not (await asyncio.wait([broker.lost], timeout=BIND_SECONDS))[0]:
                faults = await bind(faults)

    await declare_exchange(broker)
    await declare(broker, service)
    if service.bindings:
        broker.lost.add_done_callback(asyncio.create_task(keep_binding(await bind([]))).cancel)


async def bind_again(broker: BrokerConnection, subscriber: Service) -> None:
    """Does not wait for an answer. If a binding fails the channel closes, so nothing sent after it is confirmed."""
    for topic in subscriber.subscribes_to:
        with broker.deadline():
            await broker.channel.bind_pipelined(subscriber.queue, EXCHANGE, f"{topic}.#")


async def counts(broker: BrokerConnection, queue: str) -> tuple[int, int]:
    """The queue's depth and its number of consumers."""
    with broker.deadline():
        found = (await broker.channel.get_queue(queue)).declaration_result
    return found.message_count or 0, found.consumer_count or 0


async def depth(broker: BrokerConnection, queue: str) -> int:
    """Messages ready for delivery, which leaves out those that a consumer holds."""
    return (await counts(broker, queue))[0]
