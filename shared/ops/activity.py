"""Signs of life for each type of event and job. They come from the tables, so they cover every replica.

Each statement reads a bounded part of an index, however many finished rows are kept.
"""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from pydantic import BaseModel, Field

from ..database import Database
from ..runner import work_types
from ..runner.work_types import Kind
from ..topology import Service
from .schemas import Box
from .status import FIRST_JOBS

# A rate is counted among this many rows at most. Beyond that it is worked out from the time that they span.
RATE_ROWS = 2000
MAX_BACKLOG = 20_000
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

# Each limit is taken in the order of the index of unfinished rows, or the planner might look for them in the table.
_UNSENT = """
SELECT type, count(*) FILTER (WHERE state = 'pending') AS backlog, count(*) FILTER (WHERE state = 'failed') AS failed,
    min(coalesce(replayed_at, created_at)) FILTER (WHERE state = 'pending') AS backlog_since,
    min(coalesce(failed_at, created_at)) FILTER (WHERE state = 'failed') AS failed_since,
    sum(count(*)) OVER () = %(most)s AS backlog_is_cut
FROM (
    SELECT type, state, created_at, replayed_at, failed_at FROM outbox_messages WHERE state IN ('pending', 'failed')
    ORDER BY lane LIMIT %(most)s
) AS unsent GROUP BY type
"""
_UNAPPLIED = """
SELECT type, count(*) AS backlog, min(coalesce(retried_at, created_at)) AS backlog_since,
    sum(count(*)) OVER () = %(most)s AS backlog_is_cut
FROM (
    SELECT type, created_at, retried_at FROM inbox_messages
    WHERE state = 'waiting' OR state = 'retrying' AND last_error IS NULL ORDER BY subject, source LIMIT %(most)s
) AS unapplied GROUP BY type
"""
# A job whose lease has run out is due again.
_DUE = f"""{FIRST_JOBS}
SELECT type, sum(count) AS backlog, min(since) AS backlog_since, max(count) = %(most)s AS backlog_is_cut FROM (
    SELECT type, CASE WHEN run_at <= worker_now() THEN run_at END AS since, (
        SELECT count(*) FROM (
            SELECT FROM worker_jobs WHERE state IN ('scheduled', 'retrying') AND type = first_jobs.type
            AND run_at <= worker_now() ORDER BY run_at LIMIT %(most)s) AS due)
    FROM first_jobs
    UNION ALL
    SELECT type, min(leased_until) FILTER (WHERE leased_until < now()), count(*) FROM worker_jobs
    WHERE state = 'running' GROUP BY type
) AS due_or_running GROUP BY type
"""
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

_STATEMENTS: dict[Box, tuple[str, ...]] = {
    "outbox": (_SENT, _UNSENT),
    "inbox": (_APPLIED, _UNAPPLIED),
    "jobs": (_DONE, _DUE, _TICKS),
}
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
    backlog: int = Field(default=0, description="Events that are pending or waiting; jobs that are due or running")
    backlog_is_cut: bool = Field(default=False, description="Counting stopped at 20,000")
    backlog_since: datetime | None = Field(default=None, description="Since when the oldest of them has waited")
    failed: int = Field(default=0, description="For the outbox. The others are in `failures`")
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


async def of_service(database: Database, service: Service) -> Activity:
    found: dict[tuple[Box, str], dict[str, Any]] = {("outbox", event.type): {} for event in service.publishes}
    for kind in _KINDS:
        for each in await work_types.listed(database, kind):
            found[kind, each.type] = {"is_live": each.is_live, "paused_at": each.paused_at, "paused_by": each.paused_by}
    for box, statements in _STATEMENTS.items():
        for statement in statements:
            rows = await database.query(statement, rate_rows=RATE_ROWS, most=MAX_BACKLOG, most_types=MAX_TYPES)
            for row in rows[:MAX_TYPES]:
                figures = {name: value for name, value in row._asdict().items() if value is not None}
                found.setdefault((box, row.type), {}).update(figures)
    latest = [LatestEvent(**row._asdict()) for row in await database.query(_LATEST, limit=LATEST_EVENTS)]
    [(now, read_from)] = await database.query(_TIMES, rate_rows=RATE_ROWS)
    types = [TypeActivity(**{"box": box, "type": name, **figures}) for (box, name), figures in sorted(found.items())]
    return Activity(now=now, types=types, outbox_read_from=read_from, latest=latest)
