"""The /metrics page. A gauge that could not be read is left out, so that it never shows as a healthy zero."""

import asyncio
from collections.abc import Mapping
from typing import Any

import psycopg
from prometheus_client import REGISTRY, CollectorRegistry, Gauge, generate_latest
from sqlalchemy import exc as sqlalchemy_errors

from ..database.errors import is_contention, sqlstate
from ..runtime.process import Runtime
from ..telemetry import metrics
from . import snapshots, status
from .broker_status import of_broker

# A gauge's name, its meaning, and its value: a number, a label with a number for each of its values, or none.
Readings = list[tuple[str, str, float | tuple[str, Mapping[Any, float]] | None]]

_UP = ("database_up", "0 when the database cannot be used; 1 when it answers, even if too slowly for the other gauges")
_STATEMENT_TIMEOUT = "57014"


async def _read_database(runtime: Runtime) -> Readings:
    try:
        outbox, inbox = await status.of_tables(runtime.probes)
        jobs = await status.of_jobs(runtime.probes)
        relay = await status.of_relay(runtime)
        snapshot_seconds = await snapshots.oldest_age_seconds(runtime.probes)
    except sqlalchemy_errors.TimeoutError:
        # Other probes hold the connections. The database was not asked, so nothing is said of it.
        return []
    except (sqlalchemy_errors.SQLAlchemyError, psycopg.Error) as error:
        return [(*_UP, is_contention(error) or sqlstate(error) == _STATEMENT_TIMEOUT)]
    inbox_pauses, job_pauses = ({each.type: each.seconds for each in work.pauses} for work in (inbox, jobs))
    return [
        (*_UP, 1),
        ("database_oldest_snapshot_age_seconds", "How long a transaction has held back vacuum", snapshot_seconds),
        ("outbox_pending_messages", "Events not yet confirmed by the broker", outbox.pending),
        ("outbox_failed_messages", "Events that cannot be sent", outbox.failed),
        ("outbox_oldest_unpublished_age_seconds", "Oldest event never published", outbox.oldest_unpublished_seconds),
        ("outbox_replaying_messages", "Published events that are yet to be sent again", outbox.replaying),
        ("outbox_oldest_replay_age_seconds", "Since the oldest unfinished replay began", outbox.oldest_replay_seconds),
        ("inbox_waiting_messages", "Events that wait for an earlier one, or for their handler", inbox.waiting),
        ("inbox_retrying_messages", "Events whose handler will run again", inbox.retrying),
        ("inbox_failed_messages", "Events that need an operator", inbox.failed),
        ("inbox_unfinished_messages", "Unfinished events by their reason", ("reason", inbox.reasons)),
        ("inbox_oldest_due_age_seconds", "Oldest event that only waits for its turn", inbox.oldest_due_seconds),
        ("inbox_oldest_gap_age_seconds", "Oldest event that waits after a gap", inbox.oldest_gap_seconds),
        ("inbox_oldest_waiting_age_seconds", "The older of those two", inbox.oldest_waiting_seconds),
        ("inbox_oldest_retrying_age_seconds", "Oldest retrying event", inbox.oldest_retrying_seconds),
        ("inbox_paused_seconds", "How long this type of event has been paused", ("type", inbox_pauses)),
        ("jobs_paused_seconds", "How long this type of job has been paused", ("type", job_pauses)),
        ("jobs_unfinished", "Unfinished jobs by their reason, later ones aside", ("reason", jobs.reasons)),
        ("jobs_running", "Jobs that a replica has claimed", jobs.running),
        ("jobs_retrying", "Jobs that will run again", jobs.retrying),
        ("jobs_oldest_retrying_age_seconds", "How long a job has kept retrying", jobs.oldest_retrying_age_seconds),
        ("jobs_failed", "Jobs that need an operator", jobs.failed),
        ("jobs_oldest_due_age_seconds", "How long a job has been due and has not started", jobs.oldest_due_seconds),
        ("outbox_cdc_lag_bytes", "Log that the CDC reader has yet to read", relay.lag_bytes),
        (
            "outbox_cdc_streaming",
            "Whether this replica is the CDC reader",
            relay.stream and relay.stream == "streaming",
        ),
    ]


async def _read_broker(runtime: Runtime) -> Readings:
    if (broker := await of_broker(runtime)).too_busy or broker.absent:
        return []
    return [
        ("broker_up", "Whether this scrape could reach the broker", broker.connected),
        ("broker_blocked", "Whether a memory or disk alarm stops all publishing", broker.blocked),
        ("broker_queued_messages", "Messages ready in this service's queue", broker.queued),
        ("broker_dead_letters", "Messages in this service's dead-letter queue", broker.dead),
    ]


async def render(runtime: Runtime) -> bytes:
    database, broker = await asyncio.gather(_read_database(runtime), _read_broker(runtime))
    registry = CollectorRegistry()
    for name, meaning, value in database + broker:
        if isinstance(value, tuple):
            gauge = Gauge(name, meaning, [value[0]], registry=registry)
            for label, number in value[1].items():
                gauge.labels(label).set(number)
        elif value is not None:
            Gauge(name, meaning, registry=registry).set(value)
    return generate_latest(registry) + generate_latest(metrics.REGISTRY) + generate_latest(REGISTRY)
