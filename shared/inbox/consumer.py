"""From the queue to the inbox. A delivery is acknowledged once it is stored, whenever its handler then runs."""

import asyncio
import time
from collections import deque

from aio_pika.abc import AbstractIncomingMessage

from ..broker import queues, underlay
from ..broker.connection import BrokerConnection, connect
from ..events import arriving
from ..events.envelope import MAX_BATCH_BYTES
from ..settings import RelaySettings
from ..telemetry import metrics
from ..telemetry.errors import describe
from ..telemetry.logs import log
from ..topology import Service
from .messages import Message
from .queue import InboxQueue
from .store import BATCH_SIZE

# The next batch arrives while this one is in the database.
PREFETCH = 2 * BATCH_SIZE
# Before another try, when another transaction holds a delivery's lane.
HELD_PAUSE_SECONDS = 0.05


# A delivery with its message, or with why it cannot be stored.
_Arrival = tuple[AbstractIncomingMessage, Message | str]


class _Deliveries:
    """What has arrived, read while the batch before waits for the database.

    The broker's prefetch counts messages only, so the bytes are bounded here.
    """

    def __init__(self, broker: BrokerConnection) -> None:
        self.arrived = asyncio.Event()
        self.waiting: deque[_Arrival] = deque()
        self._broker = broker
        self._bytes = 0

    def receive(self, delivery: AbstractIncomingMessage) -> None:
        try:
            content: Message | str = read(delivery)
        except ValueError as error:
            # It gets in line too, so that it is rejected before a later one's ack covers it.
            content = describe(error)
        self.waiting.append((delivery, content))
        self._bytes += delivery.body_size
        if self._bytes >= MAX_BATCH_BYTES:
            self._broker.reading.clear()
        self.arrived.set()

    def take_batch(self, size: int) -> list[_Arrival]:
        """Deliveries of about `size` bytes at most. It never waits for more."""
        batch: list[_Arrival] = []
        before = self._bytes
        while self.waiting and len(batch) < BATCH_SIZE and before - self._bytes < size:
            batch.append(self.waiting.popleft())
            self._bytes -= batch[-1][0].body_size
        if self._bytes < MAX_BATCH_BYTES:
            self._broker.reading.set()
        return batch


class Consumer:
    """Acknowledges a delivery only once its inbox row has committed, and dead-letters one that cannot have a row."""

    def __init__(self, service: Service, settings: RelaySettings, inbox: InboxQueue) -> None:
        self.subscribed = asyncio.Event()
        self._service, self._settings, self._inbox = service, settings, inbox
        self._stalled_since: float | None = None
        metrics.STALLED.set_function(lambda: time.monotonic() - self._stalled_since if self._stalled_since else 0)

    async def run(self, stop: asyncio.Event) -> None:
        """Works until either server fails. Whatever is not acknowledged by then goes back to the queue."""
        async with connect(self._settings.broker_urls, f"{self._service.name} consumer") as broker:
            deliveries = _Deliveries(broker)
            await queues.subscribe(broker, self._service)
            await self._inbox.subscription.begin(self._inbox.database)
            self.subscribed.set()
            await broker.consume(self._service.queue, PREFETCH, deliveries.receive)
            stopping = asyncio.ensure_future(stop.wait())
            for ending in (stopping, broker.lost):
                ending.add_done_callback(lambda _: deliveries.arrived.set())
            try:
                await self._consume(broker, deliveries, stop)
            finally:
                stopping.cancel()

    async def _consume(self, broker: BrokerConnection, deliveries: _Deliveries, stop: asyncio.Event) -> None:
        # In order of delivery. A message whose lane another transaction holds stays here, and joins the next batch.
        unstored: dict[AbstractIncomingMessage, Message] = {}
        while not stop.is_set():
            deliveries.arrived.clear()
            broker.check()
            if not (unstored or deliveries.waiting):
                self._stalled_since = None
                await deliveries.arrived.wait()
                continue
            self._stalled_since = self._stalled_since or time.monotonic()
            size = MAX_BATCH_BYTES - sum(len(message.body) for message in unstored.values())
            for delivery, content in deliveries.take_batch(size):
                if isinstance(content, Message):
                    unstored[delivery] = content
                else:
                    await self._dead_letter(broker, delivery, content)
            held = await self._inbox.store(list(unstored.values())) if unstored else []
            if len(held) < len(unstored):
                self._stalled_since = None
                unstored = await _acknowledge(broker, unstored, set(held))
            else:
                await asyncio.sleep(HELD_PAUSE_SECONDS)

    async def _dead_letter(self, broker: BrokerConnection, delivery: AbstractIncomingMessage, error: str) -> None:
        log.warning("message dead-lettered", queue=self._service.queue, error=error)
        metrics.DEAD_LETTERED.inc()
        with broker.deadline():
            await delivery.reject(requeue=False)


async def _acknowledge(
    broker: BrokerConnection, unstored: dict[AbstractIncomingMessage, Message], held: set[Message]
) -> dict[AbstractIncomingMessage, Message]:
    """Returns the deliveries that are still to be stored."""
    stored = [delivery for delivery, message in unstored.items() if message not in held]
    with broker.deadline():
        # With nothing held, one ack for the last delivery covers them all.
        for delivery in stored if held else stored[-1:]:
            await delivery.ack(multiple=not held)
    return {delivery: message for delivery, message in unstored.items() if message in held}


def read(delivery: AbstractIncomingMessage) -> Message:
    """Raises ValueError for what cannot be stored."""
    if underlay.is_undecodable(delivery):
        raise ValueError("its AMQP properties or routing key cannot be decoded")
    return Message.arrived(*arriving.read(delivery))
