"""The one definition of a subscriber's queues, declared by its consumer and by every producer."""

from aio_pika import ExchangeType
from pamqp.common import FieldTable

from ..topology import EXCHANGE, Service
from .connection import BrokerConnection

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
