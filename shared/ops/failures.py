"""Failed and retrying work by its cause, and what came of a retry in bulk."""

from datetime import datetime
from uuid import UUID

from pydantic import BaseModel, Field

from ..database import Database
from ..runner.choice import CAUSE, IS_FAILING
from ..runner.work_types import Kind

# Finding the causes of this many different errors takes a second or two, and a statement has five.
MAX_GROUPED = 100_000
MAX_GROUPS = 100

# What the statements below call differently in the two tables.
# `retried_at` has no index, which every row would pay for. `may_be_retried` names the rows that other indexes find.
_TERMS = {
    "inbox": {
        "table": "inbox_messages",
        "due_at": "next_attempt_at",
        "since": "created_at",
        "may_be_retried": "state IN ('waiting', 'retrying', 'failed')"
        " OR state IN ('processed', 'ignored', 'discarded') AND finished_at >= %(at)s",
    },
    "jobs": {
        "table": "worker_jobs",
        "due_at": "run_at",
        "since": "coalesce(retrying_since, least(run_at, now()))",
        "may_be_retried": "state IN ('running', 'retrying', 'failed') OR finished_at >= %(at)s",
    },
}

_GROUPS = """
WITH failing AS (
    SELECT id, type, state, last_error, {since} AS since, {due_at} AS due_at FROM {table}
    WHERE {is_failing} LIMIT %(most_rows)s
), by_error AS (
    -- Equal errors are counted first, so that the cause of each is worked out once.
    SELECT type, last_error, count(*) AS count, count(*) FILTER (WHERE state = 'failed') AS failed,
        min(since) AS since, min(due_at) FILTER (WHERE state <> 'failed') AS due_at, min(id::text) AS id
    FROM failing GROUP BY type, last_error
), by_cause AS (
    SELECT type, {cause} AS cause, sum(count) AS count, sum(failed) AS failed, sum(count - failed) AS retrying,
        min(since) AS since, min(due_at) AS next_attempt_at, min(id)::uuid AS id
    FROM by_error GROUP BY 1, 2
)
SELECT by_cause.*, subject, last_error, sum(count) OVER () AS total
FROM by_cause, LATERAL (SELECT subject, last_error FROM {table} WHERE id = by_cause.id LIMIT 1) AS example
ORDER BY count DESC, type, cause LIMIT %(most_groups)s
"""

_RESULTS = """
SELECT count(*) FILTER (WHERE state IN ('processed', 'done')) AS succeeded,
    count(*) FILTER (WHERE finished_at IS NULL AND has_failed) AS failed,
    count(*) FILTER (WHERE finished_at IS NULL AND NOT has_failed) AS waiting,
    count(*) FILTER (WHERE state IN ('ignored', 'cancelled', 'discarded')) AS dropped
FROM {table}, LATERAL (
    SELECT state = 'failed' OR attempts > 0 OR (state = 'retrying' AND lease_token IS NULL AND {due_at} > now())
) AS tried (has_failed)
WHERE retried_at = %(at)s AND (%(type)s::text IS NULL OR type = %(type)s) AND ({may_be_retried})
"""


class Example(BaseModel):
    id: UUID
    subject: str | None
    last_error: str | None = Field(description="Null without the scope `ops`")


class FailureGroup(BaseModel):
    type: str
    cause: str | None = Field(description="The error, with a # for each id or number")
    count: int
    failed: int = Field(description="Those that wait for an operator")
    retrying: int = Field(description="Those that will be tried again, or are being tried")
    since: datetime = Field(description="When the first of them arrived or, for jobs, began to fail")
    next_attempt_at: datetime | None
    example: Example


class Failures(BaseModel):
    items: list[FailureGroup]
    is_cut: bool = Field(description="There are over 100 groups or 100,000 failures, and only those are counted")


class RetryResults(BaseModel):
    succeeded: int
    failed: int = Field(description="Tried again without success")
    waiting: int = Field(description="Not tried yet, or being tried. The others are final once this is 0")
    dropped: int = Field(description="Ignored, cancelled or discarded since")


async def groups(database: Database, kind: Kind, *, with_errors: bool) -> Failures:
    statement = _GROUPS.format(**_TERMS[kind], is_failing=IS_FAILING[kind], cause=CAUSE)
    rows = await database.query(statement, most_rows=MAX_GROUPED, most_groups=MAX_GROUPS + 1)
    items = [
        FailureGroup(
            **row._asdict(),
            example=Example(id=row.id, subject=row.subject, last_error=row.last_error if with_errors else None),
        )
        for row in rows[:MAX_GROUPS]
    ]
    return Failures(items=items, is_cut=len(rows) > MAX_GROUPS or any(row.total == MAX_GROUPED for row in rows))


async def results(database: Database, kind: Kind, at: datetime, work_type: str | None) -> RetryResults:
    statement = _RESULTS.format(**_TERMS[kind])
    [row] = await database.query(statement, at=at, type=work_type)
    return RetryResults(**row._asdict())
