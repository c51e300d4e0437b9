"""From the queue to the inbox. The ack comes after the commit."""

import asyncio
from collections import deque

import structlog
from aiormq.abc import DeliveredMessage

from shared.broker import frames, queues
from shared.broker.link import Link, connect
from shared.errors import describe
from shared.events import MAX_BATCH_BYTES
from shared.inbox.messages import Message
from shared.inbox.processor import Processor
from shared.settings import RelaySettings
from shared.telemetry import metrics
from shared.topology import Service

log = structlog.get_logger()

BATCH_SIZE = 500
# The next batch arrives while this one is in the database.
PREFETCH = 2 * BATCH_SIZE


class _Deliveries:
    """What has arrived. The broker's prefetch counts messages only, so the bytes are bounded here."""

    def __init__(self, link: Link) -> None:
        self.arrived = asyncio.Event()
        self._link = link
        self._waiting: deque[DeliveredMessage] = deque()
        self._bytes = 0

    async def receive(self, delivery: DeliveredMessage) -> None:
        self._waiting.append(delivery)
        self._bytes += len(delivery.body)
        if self._bytes >= MAX_BATCH_BYTES:
            self._link.reading.clear()
        self.arrived.set()

    def take_batch(self) -> list[DeliveredMessage]:
        """It never waits for more."""
        batch: list[DeliveredMessage] = []
        before = self._bytes
        while self._waiting and len(batch) < BATCH_SIZE and before - self._bytes < MAX_BATCH_BYTES:
            batch.append(self._waiting.popleft())
            self._bytes -= len(batch[-1].body)
        if self._bytes < MAX_BATCH_BYTES:
            self._link.reading.set()
        return batch


class Consumer:
    def __init__(self, service: Service, settings: RelaySettings, processor: Processor) -> None:
        self._service = service
        self._settings = settings
        self._processor = processor

    async def run(self, stop: asyncio.Event) -> None:
        """Works until either server fails. Whatever is not acknowledged by then goes back to the queue."""
        async with connect(self._settings.broker_urls, f"{self._service.name} consumer") as link:
            deliveries = _Deliveries(link)
            await queues.declare_exchange(link)
            await queues.declare(link, self._service)
            link.channel.on_consumer_cancel_callbacks.add(
                lambda _: link.abort(f"the broker cancelled the consumer of {self._service.queue}")
            )
            with link.deadline():
                await link.channel.basic_qos(prefetch_count=PREFETCH)
                await link.channel.basic_consume(self._service.queue, deliveries.receive)
            stopping = asyncio.ensure_future(stop.wait())
            for ending in (stopping, link.lost):
                ending.add_done_callback(lambda _: deliveries.arrived.set())
            try:
                while not stop.is_set():
                    deliveries.arrived.clear()
                    link.check()
                    if batch := deliveries.take_batch():
                        await self._consume(link, batch)
                    else:
                        await deliveries.arrived.wait()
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
