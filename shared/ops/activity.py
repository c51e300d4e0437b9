"""Signs of life for each type of event and job. They come from the tables, so they cover every replica.

Each statement reads a bounded part of an index, however many finished rows are kept.
"""

from datetime import datetime
from typing import Any, Literal, get_args
from uuid import UUID

from pydantic import BaseModel, Field

from ..database import Database
from ..runner import work_types
from ..runner.work_types import Kind
from ..topology import Service
from . import reasons
from .reasons import Tally
from .schemas import Box, Reason

# A rate is counted among this many rows at most. Beyond that it is worked out from the time that they span.
RATE_ROWS = 2000
# Whoever can publish can make up types.
MAX_TYPES = 200
LATEST_EVENTS = 10

# The outbox has no index by type, which the relay would pay for with every event. So this reads its latest rows.
_SENT = """
WITH latest AS (SELECT type, created_at FROM outbox_messages ORDER BY created_at DESC LIMIT %(rate_rows)s),
reach AS (SELECT CASE WHEN count(*) = %(rate_rows)s THEN min(created_at) END AS oldest FROM latest)
SELECT type, max(created_at) AS last_at,
    count(*) FILTER (WHERE created_at > now() - interval '1 minute')
        * 60 / least(60, extract(epoch FROM clock_timestamp() - oldest)) AS per_minute
FROM latest, reach GROUP BY type, oldest
"""

# The last row of each state and type, with one step into the index for each.
_FINISHED = """
WITH RECURSIVE last AS (
    (SELECT state, type, finished_at FROM {table} WHERE state IN {finished}
     ORDER BY state DESC, type DESC, finished_at DESC LIMIT 1)
    UNION ALL
    SELECT previous.* FROM last, LATERAL (
        SELECT state, type, finished_at FROM {table}
        WHERE state IN {finished} AND (state, type) < (last.state, last.type)
        ORDER BY state DESC, type DESC, finished_at DESC LIMIT 1
    ) AS previous
)
SELECT type, max(finished_at) FILTER (WHERE state = '{success}') AS last_at,
    max(finished_at) FILTER (WHERE state = 'ignored') AS last_ignored_at,
    sum(per_minute) FILTER (WHERE state IN ('{success}', 'ignored')) AS per_minute
FROM (TABLE last LIMIT 3 * %(most_types)s) AS last, LATERAL (
    SELECT CASE WHEN count(*) < %(rate_rows)s THEN count(*)
        ELSE count(*) * 60 / extract(epoch FROM clock_timestamp() - min(finished_at)) END AS per_minute
    FROM (
        SELECT finished_at FROM {table}
        WHERE state IN {finished} AND state = last.state AND type = last.type
          AND finished_at > now() - interval '1 minute' ORDER BY finished_at DESC LIMIT %(rate_rows)s
    ) AS recent
) AS rate
GROUP BY type
"""
_APPLIED = _FINISHED.format(
    table="inbox_messages", finished="('processed', 'ignored', 'discarded')", success="processed"
)
_DONE = _FINISHED.format(table="worker_jobs", finished="('done', 'cancelled', 'discarded')", success="done")

_TICKS = """
SELECT type, json_build_object('id', id, 'at', run_at, 'cron', payload ->> 'cron', 'timezone', payload ->> 'timezone')
    AS next_tick
FROM worker_jobs WHERE key LIKE 'schedule.%%' AND key = type AND finished_at IS NULL
"""
_TIMES = """
SELECT now(), (SELECT created_at FROM outbox_messages ORDER BY created_at DESC OFFSET %(rate_rows)s LIMIT 1)
"""
_LATEST = """
(SELECT 'outbox' AS box, id, type, subject, state, created_at FROM outbox_messages
 ORDER BY created_at DESC LIMIT %(limit)s)
UNION ALL
(SELECT 'inbox', id, type, subject, state, created_at FROM inbox_messages ORDER BY created_at DESC LIMIT %(limit)s)
ORDER BY created_at DESC LIMIT %(limit)s
"""

_STATEMENTS: dict[Box, tuple[str, ...]] = {"outbox": (_SENT,), "inbox": (_APPLIED,), "jobs": (_DONE, _TICKS)}
_KINDS: tuple[Kind, ...] = ("inbox", "jobs")


class Tick(BaseModel):
    id: UUID
    at: datetime
    cron: str | None
    timezone: str | None


class TypeActivity(BaseModel):
    box: Box
    type: str
    per_minute: float = Field(default=0, description="Events written or taken in, or jobs done, in the last minute")
    last_at: datetime | None = Field(default=None, description="When the last was written, applied or done")
    last_ignored_at: datetime | None = None
    unfinished: list[Tally] = Field(default=[], description="By reason")
    backlog: int = Field(default=0, description="Those of them that are neither failing nor scheduled for later")
    backlog_is_cut: bool = False
    backlog_since: datetime | None = None
    failed: int = Field(default=0, description="Those that wait for an operator")
    failed_since: datetime | None = None
    is_live: bool = Field(default=False, description="Whether a running replica handles it")
    paused_at: datetime | None = None
    paused_by: str | None = None
    next_tick: Tick | None = None


class LatestEvent(BaseModel):
    box: Literal["outbox", "inbox"]
    id: UUID
    type: str
    subject: str | None
    state: str
    created_at: datetime


class Activity(BaseModel):
    now: datetime = Field(description="By the database's clock, as the other times are")
    types: list[TypeActivity]
    outbox_read_from: datetime | None = Field(description="A type with no `last_at` may have been sent before this")
    latest: list[LatestEvent]


def _totals(tallies: list[Tally]) -> dict[str, Any]:
    waiting = [each for each in tallies if each.reason != "scheduled" and each.count > each.failing]
    failed = [each for each in tallies if each.reason == "failed"]
    return {
        "unfinished": sorted(tallies, key=lambda each: get_args(Reason).index(each.reason)),
        "backlog": sum(each.count - each.failing for each in waiting),
        "backlog_is_cut": any(each.is_cut for each in waiting),
        "backlog_since": min((each.since for each in waiting if each.since), default=None),
        **({"failed": failed[0].count, "failed_since": failed[0].failing_since} if failed else {}),
    }


async def of_service(database: Database, service: Service) -> Activity:
    found: dict[tuple[Box, str], dict[str, Any]] = {("outbox", event.type): {} for event in service.publishes}
    for kind in _KINDS:
        for each in await work_types.listed(database, kind):
            found[kind, each.type] = {"is_live": each.is_live, "paused_at": each.paused_at, "paused_by": each.paused_by}
    for box, statements in _STATEMENTS.items():
        for statement in statements:
            rows = await database.query(statement, rate_rows=RATE_ROWS, most_types=MAX_TYPES)
            for row in rows[:MAX_TYPES]:
                figures = {name: value for name, value in row._asdict().items() if value is not None}
                found.setdefault((box, row.type), {}).update(figures)
        tallies = await reasons.tallies(database, box, with_later=True)
        for name in sorted({each.type for each in tallies})[:MAX_TYPES]:
            found.setdefault((box, name), {}).update(_totals([each for each in tallies if each.type == name]))
    latest = [LatestEvent(**row._asdict()) for row in await database.query(_LATEST, limit=LATEST_EVENTS)]
    [(now, read_from)] = await database.query(_TIMES, rate_rows=RATE_ROWS)
    types = [TypeActivity(**{"box": box, "type": name, **figures}) for (box, name), figures in sorted(found.items())]
    return Activity(now=now, types=types, outbox_read_from=read_from, latest=latest)
