"""The /metrics page. A gauge that could not be read is left out, so that it never shows as a healthy zero."""

import asyncio

import psycopg
from prometheus_client import REGISTRY, CollectorRegistry, Gauge, generate_latest
from sqlalchemy.exc import SQLAlchemyError

from shared.ops import status
from shared.runtime import Runtime

Readings = list[tuple[str, str, float | None]]


async def _read_database(runtime: Runtime) -> Readings:
    up = ("database_up", "Whether this scrape could read the database")
    try:
        outbox, inbox = await status.of_tables(runtime.database)
        relay = await status.of_relay(runtime)
    except (SQLAlchemyError, psycopg.Error):
        return [(*up, 0)]
    return [
        (*up, 1),
        ("outbox_pending_messages", "Events not yet confirmed by the broker", outbox.pending),
        ("outbox_failed_messages", "Events that cannot be sent", outbox.failed),
        (
            "outbox_oldest_unpublished_age_seconds",
            "Oldest pending or failed event",
            outbox.oldest_unpublished_seconds,
        ),
        ("inbox_waiting_messages", "Events that wait for an earlier one", inbox.waiting),
        ("inbox_retrying_messages", "Events whose handler will run again", inbox.retrying),
        ("inbox_failed_messages", "Events that need an operator", inbox.failed),
        ("inbox_oldest_waiting_age_seconds", "Oldest waiting event", inbox.oldest_waiting_seconds),
        ("inbox_oldest_retrying_age_seconds", "Oldest retrying event", inbox.oldest_retrying_seconds),
        ("outbox_cdc_lag_bytes", "Log that the CDC reader has yet to read", relay.lag_bytes),
        (
            "outbox_cdc_streaming",
            "Whether this replica is the CDC reader",
            relay.stream and relay.stream == "streaming",
        ),
    ]


async def render(runtime: Runtime) -> bytes:
    readings, broker = await asyncio.gather(_read_database(runtime), status.of_broker(runtime))
    readings += [
        ("broker_up", "Whether this scrape could reach the broker", broker.connected),
        ("broker_queued_messages", "Messages ready in this service's queue", broker.queued),
        ("broker_dead_letters", "Messages in this service's dead-letter queue", broker.dead),
    ]
    registry = CollectorRegistry()
    for name, meaning, value in readings:
        if value is not None:
            Gauge(name, meaning, registry=registry).set(value)
    return generate_latest(registry) + generate_latest(REGISTRY)
