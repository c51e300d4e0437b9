"""Failed and retrying work by its cause, and what came of a retry in bulk."""

from datetime import datetime
from uuid import UUID

from pydantic import BaseModel, Field

from ..database import Database
from ..runner.choice import CAUSE
from ..runner.work_types import Kind
from .reasons import DUE_AT, FAILS_SINCE, IS_FAILING, TABLES, is_paused
from .schemas import Box

# Finding the causes of this many different errors takes a second or two, and a statement has five.
MAX_GROUPED = 100_000
MAX_GROUPS = 100
MAX_ERRORS = 20

# `retried_at` has no index, which every row would pay for. These are the rows that other indexes find.
_MAY_BE_RETRIED = {
    "inbox": "state IN ('waiting', 'retrying', 'failed')"
    " OR state IN ('processed', 'ignored', 'discarded') AND finished_at >= %(at)s",
    "jobs": "state IN ('running', 'retrying', 'failed') OR finished_at >= %(at)s",
}

_GROUPS = """
WITH failing AS (
    SELECT id, type COLLATE "C", state, last_error, created_at, {since} AS since, {due_at} AS due_at
    FROM {table} WHERE {is_failing} LIMIT %(most_rows)s + 1
), by_error AS MATERIALIZED (
    -- Equal errors are counted first, so that the cause of each is worked out once.
    SELECT type, last_error, {cause} COLLATE "C" AS cause, count(*), count(*) FILTER (WHERE state = 'failed') AS failed,
        min(since) AS since, max(created_at) AS newest_at, min(due_at) FILTER (WHERE state <> 'failed') AS due_at,
        min(id::text COLLATE "C") AS id
    FROM failing GROUP BY type, last_error
), by_cause AS (
    SELECT type, cause, sum(count) AS count, sum(failed) AS failed, sum(count - failed) AS retrying,
        count(*) AS different, min(since) AS since, max(newest_at) AS newest_at, min(due_at) AS next_attempt_at,
        min(id)::uuid AS id
    FROM by_error GROUP BY type, cause
    -- The types take turns, so that one with many causes does not crowd out the only cause of another.
    ORDER BY row_number() OVER (PARTITION BY type ORDER BY sum(count) DESC, cause), 3 DESC, type
    LIMIT %(most_groups)s
), errors AS (
    SELECT type, cause, json_agg(json_build_object('last_error', last_error, 'digest', md5(last_error), 'count', count,
        'failed', failed, 'retrying', count - failed) ORDER BY place) AS errors
    FROM (
        SELECT by_error.*,
            row_number() OVER (PARTITION BY by_cause.id ORDER BY by_error.count DESC, hashtext(last_error)) AS place
        FROM by_error JOIN by_cause USING (type, cause)
    ) AS ranked WHERE place <= %(most_errors)s GROUP BY type, cause
)
SELECT by_cause.*, coalesce(errors, '[]') AS errors, subject, last_error, (SELECT sum(count) FROM by_error) AS total
FROM by_cause LEFT JOIN errors USING (type, cause),
    LATERAL (SELECT subject, last_error FROM {table} WHERE id = by_cause.id LIMIT 1) AS example
ORDER BY count DESC, type, cause
"""

_RESULTS = """
SELECT count(*) FILTER (WHERE state IN ('processed', 'done')) AS succeeded,
    count(*) FILTER (WHERE finished_at IS NULL AND has_failed) AS failed,
    count(*) FILTER (WHERE finished_at IS NULL AND NOT has_failed) AS waiting,
    count(*) FILTER (WHERE finished_at IS NULL AND NOT has_failed AND {is_paused}) AS paused,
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


class _Counts(BaseModel):
    count: int
    failed: int = Field(description="Those that wait for an operator")
    retrying: int = Field(description="Those that will be tried again, or are being tried")


class SameError(_Counts):
    last_error: str
    digest: str = Field(description="Names this error in a list's address or a repair")


class FailureGroup(_Counts):
    type: str
    cause: str | None = Field(description="The error, with a # for each id or number")
    different: int = Field(description="How many different errors have this cause")
    errors: list[SameError] = Field(description="The 20 most frequent of them. Empty without the scope `ops`")
    newest_at: datetime = Field(description="When the last was stored")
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
    paused: int = Field(description="Those of the waiting whose type is paused")
    dropped: int = Field(description="Ignored, cancelled or discarded since")


def _for(kind: Box, statement: str) -> str:
    terms = {"table": TABLES[kind], "due_at": DUE_AT[kind], "since": FAILS_SINCE[kind], "is_failing": IS_FAILING[kind]}
    return statement.format(**terms, cause=CAUSE, is_paused=is_paused(kind), may_be_retried=_MAY_BE_RETRIED.get(kind))


async def groups(database: Database, kind: Box, *, with_errors: bool) -> Failures:
    limits = {"most_rows": MAX_GROUPED, "most_groups": MAX_GROUPS, "most_errors": MAX_ERRORS}
    items, total = list[FailureGroup](), 0
    for row in await database.query(_for(kind, _GROUPS), **limits):
        fields, total = row._asdict(), row.total
        if not with_errors:
            fields.update(errors=[], last_error=None)
        items.append(FailureGroup(**fields, example=Example(**fields)))
    return Failures(items=items, is_cut=total > min(MAX_GROUPED, sum(each.count for each in items)))


async def results(database: Database, kind: Kind, at: datetime, work_type: str | None) -> RetryResults:
    [row] = await database.query(_for(kind, _RESULTS), at=at, type=work_type)
    return RetryResults(**row._asdict())
