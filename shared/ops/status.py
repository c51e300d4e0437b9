"""The state of the tables and queues, read from them, so that it is true even when no relay runs."""

import asyncio
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field

from shared.broker import queues
from shared.broker.link import BrokerError, connect
from shared.database import Database
from shared.outbox import cdc
from shared.runtime import Runtime

BROKER_SECONDS = 0.8

_OUTBOX = """
SELECT count(*) FILTER (WHERE state = 'pending'), count(*) FILTER (WHERE state = 'failed'),
    greatest(0, extract(epoch FROM now() - min(created_at) FILTER (WHERE state = 'pending'))),
    greatest(0, extract(epoch FROM now() - min(created_at)))
FROM outbox_messages WHERE state IN ('pending', 'failed')
"""
_INBOX = """
SELECT count(*) FILTER (WHERE state = 'waiting'), count(*) FILTER (WHERE state = 'retrying'),
    count(*) FILTER (WHERE state = 'failed'),
    greatest(0, extract(epoch FROM now() - min(created_at) FILTER (WHERE state = 'waiting'))),
    greatest(0, extract(epoch FROM now() - min(created_at) FILTER (WHERE state = 'retrying')))
FROM inbox_messages WHERE state IN ('waiting', 'retrying', 'failed')
"""


class OutboxStatus(BaseModel):
    pending: int
    failed: int
    oldest_pending_seconds: float
    oldest_unpublished_seconds: float = Field(description="Pending or failed")


class InboxStatus(BaseModel):
    waiting: int
    retrying: int
    failed: int
    oldest_waiting_seconds: float
    oldest_retrying_seconds: float


class BrokerStatus(BaseModel):
    connected: bool = False
    queued: int | None = None
    dead: int | None = None


class RelayStatus(BaseModel):
    mode: Literal["poll", "cdc", "off"]
    stream: cdc.StreamState | None = Field(default=None, description="This replica's part in CDC mode")
    lag_bytes: int | None = Field(default=None, description="How far the CDC reader is behind the log")
    advice: str | None = Field(default=None, description="What to change when CDC is misconfigured")


class Status(BaseModel):
    service: str
    outbox: OutboxStatus
    inbox: InboxStatus
    broker: BrokerStatus
    relay: RelayStatus


async def of_tables(database: Database) -> tuple[OutboxStatus, InboxStatus]:
    [outbox], [inbox] = await database.query(_OUTBOX), await database.query(_INBOX)
    return (
        OutboxStatus.model_validate(dict(zip(OutboxStatus.model_fields, outbox, strict=True))),
        InboxStatus.model_validate(dict(zip(InboxStatus.model_fields, inbox, strict=True))),
    )


async def of_broker(runtime: Runtime) -> BrokerStatus:
    """Asks on a connection of its own, and leaves null what the broker does not give in time."""
    service, status = runtime.service, BrokerStatus()

    async def ask() -> None:
        with suppress(BrokerError):
            async with connect(runtime.settings.broker_urls, f"{service.name} status") as link:
                status.connected = True
                status.queued = await queues.depth(link, service.queue)
                status.dead = await queues.depth(link, service.dead_letter_queue)

    asking = asyncio.create_task(ask())
    try:
        await asyncio.wait([asking], timeout=BROKER_SECONDS)
    finally:
        asking.cancel()
    return status


async def of_relay(runtime: Runtime) -> RelayStatus:
    status = RelayStatus(mode=runtime.settings.relay_mode)
    if stream := runtime.change_stream:
        status.stream, status.advice = stream.state, stream.advice
        status.lag_bytes = await cdc.lag_bytes(runtime.database)
    return status


async def of_service(runtime: Runtime) -> Status:
    (outbox, inbox), broker = await asyncio.gather(of_tables(runtime.database), of_broker(runtime))
    relay = await of_relay(runtime)
    return Status(service=runtime.service.name, outbox=outbox, inbox=inbox, broker=broker, relay=relay)
