"""The state of the tables and queues, read from them, so that it is true even when no relay or worker runs."""

import asyncio
import time
from datetime import datetime
from typing import Any, Literal
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field

from ..database import Database, execute
from ..outbox import cdc
from ..runner.work_types import Kind
from ..runtime.process import Runtime
from ..topology import Service, topic_of
from . import peers
from .broker_status import BrokerStatus, of_broker

# Counting takes as long as there are jobs, so a count that is large is taken only this often.
LARGE_COUNT_FRESH_SECONDS = 30
LARGE_COUNT = 20_000

# A replayed event is as old as its replay, and kept apart: it did leave in time once.
_OUTBOX = """
SELECT count(*) FILTER (WHERE state = 'pending') AS pending, count(*) FILTER (WHERE state = 'failed') AS failed,
    now() - min(created_at) FILTER (WHERE NOT {replayed} AND state = 'pending') AS oldest_pending_seconds,
    now() - min(created_at) FILTER (WHERE NOT {replayed}) AS oldest_unpublished_seconds,
    count(*) FILTER (WHERE {replayed}) AS replaying,
    now() - min({replayed_at}) FILTER (WHERE {replayed}) AS oldest_replay_seconds,
    min(created_at) FILTER (WHERE state = 'pending') AS oldest
FROM outbox_messages WHERE state IN ('pending', 'failed')
"""
_OUTBOX_FROM_INDEX = _OUTBOX.format(replayed="false", replayed_at="created_at")
_OUTBOX_FROM_ROWS = _OUTBOX.format(replayed="replays > 0", replayed_at="coalesce(replayed_at, created_at)")
_IS_REPLAY = "SELECT EXISTS (SELECT FROM outbox_messages WHERE created_at = %(oldest)s AND replays > 0) AS it_is"
_PAUSES = """
SELECT type, paused_at, paused_by, greatest(0, extract(epoch FROM now() - paused_at)) AS seconds
FROM work_types WHERE kind = %(kind)s AND paused_at IS NOT NULL ORDER BY type
"""
_INBOX = """
SELECT count(*) FILTER (WHERE state = 'waiting') AS waiting, count(*) FILTER (WHERE state = 'retrying') AS retrying,
    count(*) FILTER (WHERE state = 'failed') AS failed,
    now() - min(created_at) FILTER (WHERE state = 'waiting' AND NOT is_paused) AS oldest_waiting_seconds,
    now() - min(created_at) FILTER (WHERE state = 'retrying' AND NOT is_paused) AS oldest_retrying_seconds
FROM (
    SELECT state, created_at, {is_paused} AS is_paused
    FROM inbox_messages WHERE state IN ('waiting', 'retrying', 'failed')
) AS unfinished
"""
# A paused message holds up the later ones of its aggregate too. Finding those takes a sort, so it is done only then.
_IS_PAUSED = """
CASE WHEN sequence IS NULL THEN type = ANY (%(paused)s)
    ELSE bool_or(type = ANY (%(paused)s)) OVER (PARTITION BY subject, source ORDER BY sequence) END
"""
# The first job of each type, known to a replica or not: one step into the index for each.
FIRST_JOBS = """
WITH RECURSIVE first_jobs AS (
    (SELECT type, run_at FROM worker_jobs WHERE state IN ('scheduled', 'retrying') ORDER BY type, run_at LIMIT 1)
    UNION ALL
    SELECT next.* FROM first_jobs, LATERAL (
        SELECT type, run_at FROM worker_jobs WHERE state IN ('scheduled', 'retrying') AND type > first_jobs.type
        ORDER BY type, run_at LIMIT 1
    ) AS next
)
"""
# A job whose lease has run out is due again. One that hangs in every attempt is mostly `running`, and has an age too.
STUCK_JOBS = f"""{FIRST_JOBS},
paused AS (SELECT type FROM work_types WHERE kind = 'jobs' AND paused_at IS NOT NULL),
-- While a type is held by RetryLater, the job that asked for it is retrying. The others are not overdue.
stopped AS (
    TABLE paused UNION ALL SELECT type FROM work_types
    WHERE kind = 'jobs' AND held_until > worker_now()
      AND type IN (SELECT type FROM worker_jobs WHERE state = 'retrying'))
SELECT count(*) FILTER (WHERE state = 'running') AS running, count(*) FILTER (WHERE state = 'retrying') AS retrying,
    count(*) FILTER (WHERE state = 'failed') AS failed,
    now() - min(coalesce(retrying_since, created_at)) FILTER (
        WHERE (state = 'retrying' OR state = 'running' AND attempts + setbacks > 0 AND retrying_since IS NOT NULL)
          AND type NOT IN (TABLE paused)
    ) AS oldest_retrying_age_seconds,
    greatest(
        worker_now() - (SELECT min(run_at) FROM first_jobs WHERE type NOT IN (TABLE stopped)),
        now() - min(leased_until) FILTER (WHERE state = 'running' AND type NOT IN (TABLE stopped))
    ) AS oldest_due_seconds
FROM worker_jobs WHERE state IN ('running', 'retrying', 'failed')
"""
_SCHEDULED = "SELECT count(*) AS scheduled FROM worker_jobs WHERE state IN ('scheduled', 'retrying')"

_large_counts: WeakKeyDictionary[Database, tuple[int, float]] = WeakKeyDictionary()


class OutboxStatus(BaseModel):
    pending: int
    failed: int
    oldest_pending_seconds: float = Field(description="Replays aside")
    oldest_unpublished_seconds: float = Field(description="Pending or failed, replays aside")
    replaying: int = Field(description="Those of the pending and failed that were published before")
    oldest_replay_seconds: float


class Pause(BaseModel):
    type: str
    paused_at: datetime
    paused_by: str | None
    seconds: float


class _Pausable(BaseModel):
    paused: list[str] = Field(description="The paused types. Their work is in the counts, but not in the ages")
    pauses: list[Pause] = Field(description="Who paused each of them, and when")


class InboxStatus(_Pausable):
    waiting: int
    retrying: int
    failed: int
    oldest_waiting_seconds: float
    oldest_retrying_seconds: float


class StuckJobs(_Pausable):
    running: int
    retrying: int
    failed: int
    oldest_retrying_age_seconds: float = Field(description="Since the first failure of a job that is still being tried")
    oldest_due_seconds: float = Field(description="How long a job has been due and has not started")


class JobsStatus(StuckJobs):
    scheduled: int = Field(description="Waiting for a first or a further run. Above 20,000 it is up to 30 s old")


class RelayStatus(BaseModel):
    mode: Literal["poll", "cdc", "off"]
    stream: cdc.StreamState | None = Field(default=None, description="This replica's part in CDC mode")
    lag_bytes: int | None = Field(default=None, description="How far the CDC reader is behind the log")
    advice: str | None = Field(default=None, description="What to change when CDC is misconfigured")


class Status(BaseModel):
    service: str
    outbox: OutboxStatus
    inbox: InboxStatus
    jobs: JobsStatus
    broker: BrokerStatus
    relay: RelayStatus
    subscribers: dict[str, tuple[str, ...]] = Field(description="Who receives this service's events, and which topics")
    peers: tuple[str, ...] = Field(description="CONSOLE_PEERS")


def subscribers_of(service: Service) -> list[Service]:
    """A topic that no service lists in `publishes` may be this one's too."""
    publishers = {(topic_of(event.type), each.name) for each in service.topology for event in each.publishes}
    listed = {topic for topic, _ in publishers}
    return [
        each
        for each in service.topology
        if any((topic, service.name) in publishers or topic not in listed for topic in each.subscribes_to)
    ]


async def _read(database: Database, statement: str, **parameters: object) -> dict[str, Any]:
    """In a transaction, for its time limits: a locked table then shows as that, and not as a silent server."""
    async with database.session() as session, session.begin():
        [row] = await execute(session, statement, **parameters)
    return {
        name: max(0, value.total_seconds() if value else 0) if name.endswith("_seconds") else value
        for name, value in row._asdict().items()
    }


async def _of_outbox(database: Database) -> OutboxStatus:
    """Only the rows tell a replay. Those of a large backlog are read only if it begins with one."""
    counts = await _read(database, _OUTBOX_FROM_INDEX)
    small = 0 < counts["pending"] + counts["failed"] <= LARGE_COUNT
    if small or (counts["oldest"] and (await _read(database, _IS_REPLAY, oldest=counts["oldest"]))["it_is"]):
        counts = await _read(database, _OUTBOX_FROM_ROWS)
    return OutboxStatus.model_validate(counts)


async def _pauses(database: Database, kind: Kind) -> dict[str, Any]:
    rows = await database.query(_PAUSES, kind=kind)
    return {"paused": [row.type for row in rows], "pauses": [row._asdict() for row in rows]}


async def _of_inbox(database: Database) -> InboxStatus:
    pauses = await _pauses(database, "inbox")
    statement = _INBOX.format(is_paused=_IS_PAUSED if pauses["paused"] else "false")
    return InboxStatus(**pauses, **await _read(database, statement, paused=pauses["paused"]))


async def of_tables(database: Database) -> tuple[OutboxStatus, InboxStatus]:
    return await _of_outbox(database), await _of_inbox(database)


async def of_jobs(database: Database) -> StuckJobs:
    return StuckJobs(**await _pauses(database, "jobs"), **await _read(database, STUCK_JOBS))


async def _scheduled_jobs(database: Database) -> int:
    count, taken_at = _large_counts.get(database, (0, 0.0))
    if count <= LARGE_COUNT or time.monotonic() - taken_at > LARGE_COUNT_FRESH_SECONDS:
        count = (await _read(database, _SCHEDULED))["scheduled"]
        _large_counts[database] = count, time.monotonic()
    return count


async def of_relay(runtime: Runtime) -> RelayStatus:
    status = RelayStatus(mode=runtime.settings.relay_mode)
    if stream := runtime.change_stream:
        status.stream, status.advice = stream.state, stream.advice
        status.lag_bytes = await cdc.lag_bytes(runtime.probes)
    return status


async def of_service(runtime: Runtime) -> Status:
    subscribers = subscribers_of(runtime.service)
    (outbox, inbox), broker = await asyncio.gather(of_tables(runtime.probes), of_broker(runtime, subscribers))
    jobs = await of_jobs(runtime.probes)
    return Status(
        service=runtime.service.name,
        outbox=outbox,
        inbox=inbox,
        jobs=JobsStatus(**jobs.model_dump(), scheduled=await _scheduled_jobs(runtime.probes)),
        broker=broker,
        relay=await of_relay(runtime),
        subscribers={each.name: each.subscribes_to for each in subscribers},
        peers=peers.of(runtime),
    )
