"""Why each unfinished row is unfinished. The lists, the console, the metrics and the alerts all have it from here."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from ..database import Database
from ..runner.choice import ASKED_TO_WAIT
from ..runner.work_types import LIVE_SECONDS
from .schemas import Box, Reason

# Work that could have started, or that has lacked an earlier event, for longer than this is late.
LATE_SECONDS = 10
# Counting stops here: for the outbox's pending events, and for the due and the later jobs of each type.
MAX_COUNTED = 20_000
# And here for the inbox's events that wait for another, each of which costs a look at its aggregate.
MAX_FOLLOWERS = 100_000

TABLES: dict[Box, str] = {"outbox": "outbox_messages", "inbox": "inbox_messages", "jobs": "worker_jobs"}
DUE_AT: dict[Box, str] = {"outbox": "available_at", "inbox": "next_attempt_at", "jobs": "run_at"}


def _type_has(box: Box, condition: str) -> str:
    return f"type IN (SELECT type FROM work_types WHERE kind = '{box}' AND {condition})"


def is_paused(box: Box) -> str:
    return _type_has(box, "paused_at IS NOT NULL")


def _is_left(box: Box) -> str:
    """It does not fit one release's class, and another release is running that may be able to read it."""
    in_two_versions = _type_has(box, f"changed_at > now() - interval '{LIVE_SECONDS} s'")
    return f"(starts_with(last_error, 'BreaksContract: ') AND {in_two_versions})"


def _is_failing(box: Box, being_tried: str) -> str:
    """Work that runs again after a failure still counts, or it would come and go with each attempt."""
    is_no_fault = f"{ASKED_TO_WAIT} OR {_is_left(box)} OR last_error = 'its process was shut down'"
    return f"(state = 'failed' OR state IN ({being_tried}) AND last_error IS NOT NULL AND NOT ({is_no_fault}))"


# Each names only the states of its own table, so that the index of unfinished rows can serve.
IS_FAILING: dict[Box, str] = {
    "outbox": "state = 'failed'",
    "inbox": _is_failing("inbox", "'retrying'"),
    "jobs": _is_failing("jobs", "'retrying', 'running'"),
}


def _put_off(box: Box, now: str) -> str:
    """The branches of a CASE that events and jobs have in common."""
    return f"""
        WHEN {is_paused(box)} THEN 'paused'
        WHEN {_type_has(box, "held_until > worker_now()")} OR {ASKED_TO_WAIT} AND {DUE_AT[box]} > {now} THEN 'held'
        WHEN {_is_left(box)} THEN 'left'
        WHEN state = 'retrying' AND {DUE_AT[box]} > {now} THEN 'retrying'
    """


_OF_FIRST_TO_SEND = """
CASE WHEN state = 'failed' THEN 'failed' WHEN available_at <= now() THEN 'due'
    WHEN lease_token IS NOT NULL THEN 'running' ELSE 'retrying' END
"""
_OF_FIRST_TO_APPLY = f"""
CASE WHEN state = 'failed' THEN 'failed'
    WHEN lease_token IS NOT NULL AND next_attempt_at > now() THEN 'running'
    WHEN next_attempt_at IS NULL AND (
        SELECT coalesce(waits_for, sequence - 1) > applied AND sequence > skipped_through
        FROM inbox_positions AS position WHERE lane = subject AND position.source = {{row}}.source) THEN 'gap'
    {_put_off("inbox", "now()")}
    ELSE 'due' END
"""
# The first unfinished event of the row's aggregate, unless that is the row itself.
FIRST_BEFORE: dict[Box, str] = {
    "outbox": """FROM outbox_messages AS first WHERE lane = outbox_messages.lane AND state IN ('pending', 'failed')
        AND sequence < outbox_messages.sequence ORDER BY sequence LIMIT 1""",
    "inbox": """FROM inbox_messages AS first WHERE subject = inbox_messages.subject AND source = inbox_messages.source
        AND state IN ('waiting', 'retrying', 'failed') AND sequence < inbox_messages.sequence
        ORDER BY sequence LIMIT 1""",
}


def _of_event(box: Box, may_follow: str, of_first: str) -> str:
    """While the first event of an aggregate is moving, the others only wait for their turn."""
    is_moving = f"{of_first.format(row='first')} IN ('running', 'due') AND NOT {IS_FAILING[box]}"
    of_follower = f"SELECT CASE WHEN {is_moving} THEN 'due' ELSE 'behind' END {FIRST_BEFORE[box]}"
    return f"coalesce(CASE WHEN {may_follow} THEN ({of_follower}) END, {of_first.format(row=TABLES[box])})"


# Only a type with limits has rows in worker_limits: one for each value of its `per` field, written at each start.
_OF_JOB = f"""
CASE WHEN state = 'failed' THEN 'failed'
    WHEN state = 'running' AND (leased_until < now()) IS NOT TRUE THEN 'running'
    WHEN state = 'scheduled' AND run_at > worker_now() THEN 'scheduled'
    {_put_off("jobs", "worker_now()")}
    WHEN (type, per_value) IN (SELECT type, per_value FROM worker_limits WHERE held_until > worker_now()) THEN 'held'
    WHEN (type, per_value) IN (
        SELECT type, per_value FROM worker_limits WHERE next_start_at > worker_now() - interval '2 s'
           OR (type, per_value) IN (
               SELECT type, per_value FROM worker_jobs WHERE state = 'running' AND leased_until > now())) THEN 'limited'
    ELSE 'due' END
"""
# For an unfinished row, in a statement that calls its table by its own name.
REASON: dict[Box, str] = {
    "outbox": _of_event("outbox", "state = 'pending'", _OF_FIRST_TO_SEND),
    "inbox": _of_event("inbox", "state <> 'failed' AND next_attempt_at IS NULL", _OF_FIRST_TO_APPLY),
    "jobs": _OF_JOB,
}


def until(box: Box) -> str:
    """When a wait ends by itself. The statement must have the row's `reason`."""
    holds = f"(SELECT held_until FROM work_types WHERE kind = '{box}' AND type = {TABLES[box]}.type)"
    if box == "jobs":
        holds += """, (SELECT held_until FROM worker_limits
            WHERE type = worker_jobs.type AND per_value = worker_jobs.per_value)"""
    return f"""CASE WHEN reason = 'held' THEN greatest({DUE_AT[box]}, {holds})
        WHEN reason IN ('scheduled', 'retrying') THEN {DUE_AT[box]} END"""


# The types that have a job waiting, known to a replica or not: one step into the index for each.
JOB_TYPES = """
WITH RECURSIVE found AS (
    SELECT min(type) AS type FROM worker_jobs WHERE state IN ('scheduled', 'retrying')
    UNION ALL
    SELECT (SELECT min(type) FROM worker_jobs WHERE state IN ('scheduled', 'retrying') AND type > found.type)
    FROM found WHERE type IS NOT NULL
) TABLE found
"""
# Each limit is taken in the order of an index of unfinished rows, or the planner might look for them in the table.
_SOME = "SELECT *, count(*) OVER () = {most} AS is_cut FROM (SELECT * FROM {rows} LIMIT {most}) AS some_rows"
_SCHEDULED = "worker_jobs WHERE type = types.type AND state = 'scheduled' AND run_at {} worker_now() ORDER BY run_at"
_FOLLOWERS = "inbox_messages WHERE state = 'waiting' AND next_attempt_at IS NULL ORDER BY subject, source"
_COUNTED: dict[Box, str] = {
    "outbox": f"""
        {_SOME.format(rows="outbox_messages WHERE state = 'pending' ORDER BY lane", most=MAX_COUNTED)}
        UNION ALL SELECT *, false FROM outbox_messages WHERE state = 'failed'
    """,
    "inbox": f"""
        {_SOME.format(rows=_FOLLOWERS, most=MAX_FOLLOWERS)}
        UNION ALL SELECT *, false FROM inbox_messages
        WHERE state IN ('waiting', 'retrying', 'failed') AND (state <> 'waiting' OR next_attempt_at IS NOT NULL)
    """,
    "jobs": f"""
        SELECT scheduled.* FROM ({JOB_TYPES}) AS types, LATERAL (
            {_SOME.format(rows=_SCHEDULED.format("<="), most=MAX_COUNTED)}
            UNION ALL {_SOME.format(rows=_SCHEDULED.format(">"), most=MAX_COUNTED)} WHERE %(with_later)s) AS scheduled
        UNION ALL SELECT *, false FROM worker_jobs WHERE state IN ('running', 'retrying', 'failed')
    """,
}
_WAITS_SINCE: dict[Box, str] = {
    "outbox": "coalesce(replayed_at, created_at)",
    "inbox": "coalesce(CASE WHEN state = 'retrying' THEN next_attempt_at END, retried_at, created_at)",
    "jobs": "CASE WHEN state = 'running' THEN leased_until ELSE run_at END",
}
FAILS_SINCE: dict[Box, str] = {
    "outbox": "failed_at",
    "inbox": "created_at",
    "jobs": "coalesce(retrying_since, least(run_at, now()))",
}
# `held_until` is also when a pause or a hold has ended. The time before that is not counted as a delay.
TALLIES = {
    box: f"""
    SELECT tally.*, greatest(0, extract(epoch FROM worker_now() - greatest(since, held_until))) AS seconds,
        greatest(0, extract(epoch FROM now() - greatest(coalesce(failing_since, now()), held_until))) AS failing_seconds
    FROM (
        SELECT type, reason, count(*), bool_or(is_cut) AS is_cut, count(*) FILTER (WHERE is_failing) AS failing,
            min({_WAITS_SINCE[box]}) AS since, min({FAILS_SINCE[box]}) FILTER (WHERE is_failing) AS failing_since,
            CASE WHEN reason = 'held' THEN max(until) ELSE min(until) END AS until, max(created_at) AS newest_at
        FROM ({_COUNTED[box]}) AS {table},
            LATERAL (SELECT {REASON[box]} AS reason, {IS_FAILING[box]} AS is_failing OFFSET 0) AS why,
            LATERAL (SELECT {until(box)} AS until) AS wait
        GROUP BY type, reason
    ) AS tally LEFT JOIN work_types AS known ON kind = '{box}' AND known.type = tally.type
    """
    for box, table in TABLES.items()
}


class Tally(BaseModel):
    """The unfinished rows of one type that have one reason."""

    type: str
    reason: Reason
    count: int
    is_cut: bool = Field(description="Counting stopped, so there may be more")
    since: datetime | None
    seconds: float = Field(description="The longest wait, since the type was last paused or held")
    until: datetime | None = Field(description="When the first is due, or the last hold ends")
    newest_at: datetime = Field(description="When the last was stored")
    failing: int = Field(description="Those whose last attempt failed")
    failing_since: datetime | None
    failing_seconds: float
    trouble: Literal["failed", "failing", "late"] | None = Field(default=None, description="Null if it is none")


def _trouble_of(box: Box, tally: Tally) -> Literal["failed", "failing", "late"] | None:
    if tally.reason == "failed":
        return "failed"
    if tally.reason in ("paused", "held", "left", "behind"):
        return None
    if tally.failing:
        return "failing"
    could_move = tally.reason in ("due", "gap") or (box, tally.reason) == ("outbox", "retrying")
    return "late" if could_move and tally.seconds > LATE_SECONDS else None


async def tallies(database: Database, box: Box, *, with_later: bool = False) -> list[Tally]:
    """`with_later` also counts the jobs whose time has not come, of which there may be very many."""
    found = [Tally(**row._asdict()) for row in await database.query(TALLIES[box], with_later=with_later)]
    for tally in found:
        tally.trouble = _trouble_of(box, tally)
    return found
