"""What the broker says of itself and of the queues, asked on a connection of its own."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel, Field

from ..broker import queues
from ..broker.connection import BrokerConnection, BrokerError, connect
from ..runtime.process import Runtime
from ..topology import Service

# A scrape must answer within a second, with or without the broker's figures. A busy process allows it more.
BROKER_STATUS_SECONDS = 0.8
# But no more than this, since a console and its peers wait for the rest of the status meanwhile.
BUSY_BROKER_STATUS_SECONDS = 2

_STEPS = 40


class SubscriberQueue(BaseModel):
    queued: int
    consumers: int


class BrokerStatus(BaseModel):
    absent: bool = Field(default=False, description="The service has been given no broker")
    connected: bool = False
    unknown: bool = Field(default=False, description="It neither answered nor refused in time, so it may be up")
    too_busy: bool = Field(default=False, description="It is unknown because this replica was too busy to find out")
    blocked: bool | None = Field(default=None, description="Whether a memory or disk alarm stops all publishing")
    queued: int | None = None
    consumers: int | None = None
    dead: int | None = None
    subscribers: dict[str, SubscriberQueue] = Field(default={}, description="The queues that this service sends to")


async def _queue_of(broker: BrokerConnection, subscriber: Service) -> SubscriberQueue:
    queued, consumers = await queues.counts(broker, subscriber.queue)
    return SubscriberQueue(queued=queued, consumers=consumers)


async def of_broker(runtime: Runtime, subscribers: Sequence[Service] = ()) -> BrokerStatus:
    """Leaves out what the broker does not give in time."""
    service, status = runtime.service, BrokerStatus(absent=not runtime.settings.broker_url)
    if status.absent:
        return status

    async def ask() -> None:
        with suppress(BrokerError):
            async with connect(runtime.settings.broker_urls, f"{service.name} status") as broker:
                status.connected = True
                if not service.has_queue:
                    status.queued = status.dead = 0
                else:
                    own = await _queue_of(broker, service)
                    status.queued, status.consumers = own.queued, own.consumers
                    status.dead = await queues.depth(broker, service.dead_letter_queue)
                for each in subscribers:
                    status.subscribers[each.name] = await _queue_of(broker, each)
                # Last, because a blocked connection answers nothing more.
                status.blocked = await broker.is_blocked()

    asking, ends_at = asyncio.create_task(ask()), time.monotonic() + BUSY_BROKER_STATUS_SECONDS
    try:
        # In steps, each of which lasts longer in a busy process: our own delay is not taken for the broker's silence.
        for _ in range(_STEPS):
            if (await asyncio.wait([asking], timeout=BROKER_STATUS_SECONDS / _STEPS))[0]:
                break
            if time.monotonic() > ends_at:
                status.too_busy = not status.connected
                break
        status.unknown = not status.connected and not asking.done()
    finally:
        asking.cancel()
    return status
