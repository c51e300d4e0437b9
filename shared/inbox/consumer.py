"""From the queue to the inbox. The ack comes after the commit."""

import asyncio

import structlog
from aiormq.abc import DeliveredMessage

from shared.broker import frames, queues
from shared.broker.link import Link, connect
from shared.database import Database
from shared.errors import describe
from shared.events import MAX_EVENT_BYTES
from shared.inbox.messages import Message
from shared.inbox.processor import Processor
from shared.settings import RelaySettings
from shared.telemetry import metrics
from shared.topology import Service

log = structlog.get_logger()

BATCH_SIZE = 500
MAX_BATCH_BYTES = 8 * MAX_EVENT_BYTES
# The next batch arrives while this one is in the database.
PREFETCH = 2 * BATCH_SIZE


class Consumer:
    def __init__(self, service: Service, settings: RelaySettings, database: Database, processor: Processor) -> None:
        self._service = service
        self._settings = settings
        self._database = database
        self._processor = processor

    async def run(self, stop: asyncio.Event) -> None:
        """Works until either server fails. Whatever is not acknowledged by then goes back to the queue."""
        # Take nothing that could not be stored.
        await self._database.query("SELECT FROM inbox_messages LIMIT 0")
        deliveries: list[DeliveredMessage] = []
        arrived = asyncio.Event()

        async def receive(delivery: DeliveredMessage) -> None:
            deliveries.append(delivery)
            arrived.set()

        async with connect(self._settings.broker_urls, f"{self._service.name} consumer") as link:
            await queues.declare_exchange(link)
            await queues.declare(link, self._service)
            link.channel.on_consumer_cancel_callbacks.add(
                lambda _: link.abort(f"the broker cancelled the consumer of {self._service.queue}")
            )
            with link.deadline():
                await link.channel.basic_qos(prefetch_count=PREFETCH)
                await link.channel.basic_consume(self._service.queue, receive)
            stopping = asyncio.ensure_future(stop.wait())
            for ending in (stopping, link.lost):
                ending.add_done_callback(lambda _: arrived.set())
            try:
                while not stop.is_set():
                    arrived.clear()
                    link.check()
                    if deliveries:
                        await self._consume(link, _take_batch(deliveries))
                    else:
                        await arrived.wait()
            finally:
                stopping.cancel()

    async def _consume(self, link: Link, batch: list[DeliveredMessage]) -> None:
        messages: dict[int, Message] = {}
        for delivery in batch:
            tag = delivery.delivery_tag or 0
            try:
                messages[tag] = read(delivery)
            except ValueError as error:
                log.warning("message dead-lettered", queue=self._service.queue, error=describe(error))
                metrics.DEAD_LETTERED.inc()
                with link.deadline():
                    await link.channel.basic_reject(tag, requeue=False)
        if not messages:
            return
        held = {message.lane for message in await self._processor.process(list(messages.values()))}
        with link.deadline():
            for tag in [tag for tag, message in messages.items() if message.lane in held]:
                await link.channel.basic_reject(tag, requeue=True)
                del messages[tag]
            if messages:
                await link.channel.basic_ack(max(messages), multiple=True)


def read(delivery: DeliveredMessage) -> Message:
    """Raises ValueError for what cannot be stored."""
    if frames.is_undecodable(delivery):
        raise ValueError("its AMQP properties or routing key cannot be decoded")
    return Message.parse(delivery.body)


def _take_batch(deliveries: list[DeliveredMessage]) -> list[DeliveredMessage]:
    """What has already arrived. It never waits for more."""
    count = size = 0
    while count < min(len(deliveries), BATCH_SIZE) and size < MAX_BATCH_BYTES:
        size += len(deliveries[count].body)
        count += 1
    batch = deliveries[:count]
    del deliveries[:count]
    return batch
