"""The one definition of a subscriber's queues, declared by its consumer and by every producer."""

from pamqp.commands import Queue
from pamqp.common import FieldTable

from shared.broker.link import Link
from shared.topology import EXCHANGE, Service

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


async def declare_exchange(link: Link) -> None:
    with link.deadline():
        await link.channel.exchange_declare(EXCHANGE, exchange_type="topic", durable=True)


async def declare(link: Link, subscriber: Service) -> None:
    for queue, arguments in (
        (subscriber.dead_letter_queue, _QUORUM),
        (subscriber.queue, queue_arguments(subscriber)),
    ):
        with link.deadline():
            await link.channel.queue_declare(queue, durable=True, arguments=arguments)
    await bind(link, subscriber, wait=True)


async def bind(link: Link, subscriber: Service, *, wait: bool) -> None:
    """A publisher need not wait: a channel works in order, and closes if this fails, confirming nothing after it."""
    for topic in subscriber.subscribes_to:
        with link.deadline():
            await link.channel.rpc(
                Queue.Bind(queue=subscriber.queue, exchange=EXCHANGE, routing_key=f"{topic}.#", nowait=not wait)
            )


async def depth(link: Link, queue: str) -> int:
    """Messages ready for delivery, which leaves out those that a consumer holds."""
    with link.deadline():
        return (await link.channel.queue_declare(queue, passive=True)).message_count or 0
