"""The state of the tables and queues, read from them, so that it is true even when no relay or worker runs."""

import asyncio
import time
from datetime import datetime
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field

from ..database import Database, execute
from ..outbox import cdc
from ..runner.work_types import Kind
from ..runtime.process import Runtime
from ..topology import Service, topic_of
from . import reasons
from .broker_status import BrokerStatus, of_broker
from .reasons import Tally
from .schemas import Reason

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
    count(*) FILTER (WHERE state = 'failed') AS failed
FROM inbox_messages WHERE state IN ('waiting', 'retrying', 'failed')
"""
_JOBS = """
SELECT count(*) FILTER (WHERE state = 'running') AS running, count(*) FILTER (WHERE state = 'retrying') AS retrying,
    count(*) FILTER (WHERE state = 'failed') AS failed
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


class _Work(BaseModel):
    retrying: int
    failed: int
    reasons: dict[Reason, int] = Field(description="The unfinished rows by their reason, later jobs aside")
    oldest_due_seconds: float = Field(description="How long one has waited only for its turn")
    paused: list[str] = Field(description="The paused types. Their work is in the counts, but not in the ages")
    pauses: list[Pause] = Field(description="Who paused each of them, and when")


class InboxStatus(_Work):
    waiting: int
    oldest_gap_seconds: float = Field(description="How long one has waited for an event that has not arrived")
    oldest_waiting_seconds: float = Field(description="The longer of the waits for a turn and after a gap")
    oldest_retrying_seconds: float


class StuckJobs(_Work):
    running: int
    oldest_retrying_age_seconds: float = Field(description="Since the first failure of a job that is still being tried")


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


def _longest(tallies: list[Tally], reason: Reason) -> float:
    return max((each.seconds for each in tallies if each.reason == reason), default=0)


def _longest_retrying(tallies: list[Tally]) -> float:
    return max((each.failing_seconds for each in tallies if each.trouble == "failing"), default=0)


async def _of_work(database: Database, kind: Kind, by_state: str) -> tuple[dict[str, Any], list[Tally]]:
    tallies, pauses = await reasons.tallies(database, kind), await database.query(_PAUSES, kind=kind)
    names = [name for name in get_args(Reason) if name != "scheduled"]
    return {
        **await _read(database, by_state),
        "reasons": {name: sum(each.count for each in tallies if each.reason == name) for name in names},
        "oldest_due_seconds": _longest(tallies, "due"),
        "paused": [row.type for row in pauses],
        "pauses": [row._asdict() for row in pauses],
    }, tallies


async def of_tables(database: Database) -> tuple[OutboxStatus, InboxStatus]:
    outbox, (fields, tallies) = await _of_outbox(database), await _of_work(database, "inbox", _INBOX)
    return outbox, InboxStatus(
        **fields,
        oldest_gap_seconds=_longest(tallies, "gap"),
        oldest_waiting_seconds=max(_longest(tallies, "gap"), _longest(tallies, "due")),
        oldest_retrying_seconds=_longest_retrying(tallies),
    )


async def of_jobs(database: Database) -> StuckJobs:
    fields, tallies = await _of_work(database, "jobs", _JOBS)
    return StuckJobs(**fields, oldest_retrying_age_seconds=_longest_retrying(tallies))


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
        peers=runtime.settings.console_peers,
    )
