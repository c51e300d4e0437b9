"""Claims under `max_running` and `max_per_second`, which hold over all replicas.

    look: what runs, and when may the next start?  ->  decide  ->  claim, unless another replica has since the look

A row of worker_limits has a new token after each claim, which is how a claim can tell. No lock outlives a statement,
so a frozen replica holds up no other. A place is a job that is `running`, so a dead replica's come back with its jobs.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from shared.database import Database, as_json
from shared.jobs import claims
from shared.jobs.claims import DUE, NOT_STOPPED, WAITING, ClaimedJob, Wanted
from shared.runner.claims import Claim

# A start may follow a late one sooner by this much. Otherwise the time that claims take would lower the rate.
SLACK_SECONDS = 0.025
# Before the next look, when another replica was quicker.
AFTER_LOSING_SECONDS = 0.05
# How many values of the `per` field one look reads. The next look goes on from there.
VALUES_PER_LOOK = 200
# How many jobs are given their `per_value` at a time, from each end of the queue.
LABELS_PER_STEP = 500

_WITH_DUE_JOBS = f"""
SELECT type FROM unnest(%(types)s::text[]) AS wanted (type), LATERAL (
    SELECT FROM worker_jobs WHERE type = wanted.type AND state IN ('scheduled', 'retrying') AND run_at <= worker_now()
    ORDER BY run_at LIMIT 1) AS due
WHERE {NOT_STOPPED}
"""

# Whoever adds a job need not know of `per`, so the worker fills in the value once the job is due. It works from both
# ends, so that a job which is added before or after a flood does not wait until the flood has been labelled.
_UNLABELLED = f"""
SELECT id FROM worker_jobs
WHERE type = %(type)s AND per_value = '' AND state = wanted_state AND run_at <= worker_now() AND {WAITING}
"""
_LABEL = f"""
UPDATE worker_jobs SET per_value = md5(coalesce(payload ->> %(alias)s, payload ->> %(field)s, ''))
WHERE id = ANY (ARRAY (
    SELECT id FROM unnest(ARRAY['scheduled', 'retrying']) AS wanted_state, LATERAL (
        SELECT * FROM ({_UNLABELLED} ORDER BY run_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED) AS oldest
        UNION ALL
        SELECT * FROM ({_UNLABELLED} ORDER BY run_at DESC LIMIT %(limit)s FOR UPDATE SKIP LOCKED) AS newest) AS ends))
RETURNING 1
"""
# For types that had a `per` field in an earlier release.
_UNLABEL = f"""
UPDATE worker_jobs SET per_value = '' WHERE id = ANY (ARRAY (
    SELECT id FROM unnest(%(types)s::text[]) AS wanted (type), LATERAL (
        SELECT id FROM worker_jobs WHERE type = wanted.type AND per_value > '' AND {WAITING}
        ORDER BY per_value LIMIT %(limit)s FOR UPDATE SKIP LOCKED) AS labelled))
"""

# The walk jumps from one value to the next in the index, so the size of a value's backlog costs nothing.
# For a type with no `per` field, it starts and ends at the empty value.
_LOOK = f"""
WITH RECURSIVE walk (per_value, steps) AS (
    SELECT %(after)s::text COLLATE "C", 0
    UNION ALL
    SELECT (
        SELECT per_value FROM worker_jobs WHERE type = %(type)s AND per_value > walk.per_value AND {WAITING}
        ORDER BY per_value LIMIT 1), steps + 1
    FROM walk WHERE per_value IS NOT NULL AND steps < %(steps)s
), running AS MATERIALIZED (
    SELECT CASE WHEN %(steps)s > 0 THEN per_value ELSE '' END AS per_value, count(*) FROM worker_jobs
    WHERE state = 'running' AND type = %(type)s GROUP BY 1
)
SELECT walk.per_value, token::text, coalesce(running.count, 0),
    coalesce(extract(epoch FROM worker_now() - next_start_at)::float8, 'infinity'),
    EXISTS (
        SELECT FROM unnest(ARRAY['scheduled', 'retrying']) AS wanted_state, LATERAL (
            SELECT FROM worker_jobs
            WHERE type = %(type)s AND per_value = walk.per_value AND state = wanted_state
              AND run_at <= worker_now() AND {WAITING} ORDER BY run_at LIMIT 1) AS due)
FROM walk LEFT JOIN running USING (per_value)
LEFT JOIN worker_limits AS known ON known.type = %(type)s AND known.per_value = walk.per_value
WHERE walk.per_value IS NOT NULL AND steps >= least(%(steps)s, 1) ORDER BY walk.per_value
"""

# The rows are written in one order, so that two replicas can never wait on each other.
_CLAIM = f"""
WITH due AS MATERIALIZED ({DUE}), booked AS (
    INSERT INTO worker_limits AS known (type, per_value, next_start_at)
    SELECT type, per_value, worker_now() + make_interval(secs => count(*) * %(gap)s - %(slack)s)
    FROM due GROUP BY type, per_value ORDER BY per_value
    ON CONFLICT (type, per_value) DO UPDATE SET token = excluded.token, written_at = excluded.written_at,
        -- The new starts count from the time that was booked, unless that has passed by more than the slack.
        next_start_at = excluded.next_start_at
            + greatest(known.next_start_at - worker_now() + make_interval(secs => %(slack)s), '0')
    WHERE known.token::text = %(tokens)s::jsonb ->> known.per_value
    RETURNING per_value
), chosen AS (SELECT id FROM due JOIN booked USING (per_value))
"""

_BOOK = """
INSERT INTO worker_limits AS known (type, per_value, next_start_at)
VALUES (%(type)s, %(per_value)s, worker_now() + make_interval(secs => %(after)s + %(gap)s))
ON CONFLICT (type, per_value) DO UPDATE SET token = excluded.token, written_at = excluded.written_at,
    next_start_at = greatest(known.next_start_at + make_interval(secs => %(gap)s), excluded.next_start_at)
RETURNING extract(epoch FROM next_start_at - worker_now())::float8 - %(gap)s
"""

# Rows that limit nothing any more, and those that were written while the database's clock was ahead.
_FORGET = """
DELETE FROM worker_limits WHERE ctid = ANY (ARRAY (
    SELECT ctid FROM worker_limits
    WHERE written_at > worker_now() + '1 minute' OR (
        next_start_at < worker_now() - interval '1 minute'
        AND (type, per_value) NOT IN (SELECT type, per_value FROM worker_jobs WHERE state = 'running'))
    FOR UPDATE SKIP LOCKED))
"""


@dataclass(frozen=True)
class Limits:
    max_running: int | None = None
    max_per_second: float | None = None
    # The field's name, and the name that it has in a stored payload.
    per: str | None = None
    per_alias: str | None = None


class _Standing(NamedTuple):
    """Of one value of the `per` field, or of a whole type that has none."""

    per_value: str
    token: str | None
    running: int
    # Since the next start has been allowed. Negative if it is not yet.
    seconds_free: float
    has_due_jobs: bool


class Limiter:
    """Claims the jobs of one type. The values of its `per` field take turns."""

    def __init__(self, database: Database, job_type: str, limits: Limits) -> None:
        self._database, self._type, self._limits = database, job_type, limits
        self._gap = 1 / limits.max_per_second if limits.max_per_second else 0.0
        self._last_served = ""

    async def claim(self, wanted: Wanted) -> tuple[list[Claim[ClaimedJob]], float]:
        """Returns the claims, and the seconds after which another look may find more."""
        has_labelled = await self._label()
        standings, is_whole = await self._look()
        ready = [each for each in standings if each.has_due_jobs and self._allowance(each) > 0][: wanted.room]
        if not ready:
            waits = [-each.seconds_free for each in standings if each.has_due_jobs and each.seconds_free < 0]
            return [], 0 if has_labelled else min([*waits, inf if is_whole else AFTER_LOSING_SECONDS])
        self._last_served, share = ready[-1].per_value, wanted.room // len(ready)
        rows = [
            wanted._replace(per_value=each.per_value, room=int(min(share, self._allowance(each)))) for each in ready
        ]
        tokens = as_json({each.per_value: each.token for each in ready})
        claimed = await claims.lease(
            self._database, _CLAIM, wanted=claims.as_rows(rows), tokens=tokens, gap=self._gap, slack=SLACK_SECONDS
        )
        return claimed, 0 if claimed else AFTER_LOSING_SECONDS

    async def book_start(self, job: ClaimedJob) -> float:
        """For a job that was taken over from a dead process. Returns the seconds until it may start."""
        return await self._book(job, after=0.0, gap=self._gap)

    async def hold(self, job: ClaimedJob, seconds: float) -> None:
        await self._book(job, after=seconds, gap=0.0)

    async def _book(self, job: ClaimedJob, after: float, gap: float) -> float:
        per_value = job.per_value if self._limits.per else ""
        [(wait,)] = await self._database.query(_BOOK, type=self._type, per_value=per_value, after=after, gap=gap)
        return float(wait)

    def _allowance(self, standing: _Standing) -> float:
        """How many may start now."""
        if standing.seconds_free < 0:
            return 0
        places = self._limits.max_running - standing.running if self._limits.max_running else inf
        return min(places, 1 + min(standing.seconds_free, SLACK_SECONDS) // self._gap if self._gap else inf)

    async def _label(self) -> bool:
        if not self._limits.per:
            return False
        names = {"field": self._limits.per, "alias": self._limits.per_alias}
        return bool(await self._database.query(_LABEL, type=self._type, limit=LABELS_PER_STEP, **names))

    async def _look(self) -> tuple[list[_Standing], bool]:
        """Those after the value that was last served come first. Also returns whether these are all."""
        if not self._limits.per:
            return await self._read("", steps=0), True
        after, found = self._last_served, await self._read(self._last_served, VALUES_PER_LOOK)
        if len(found) < VALUES_PER_LOOK and after:
            found += [each for each in await self._read("", VALUES_PER_LOOK - len(found)) if each.per_value <= after]
        self._last_served = found[-1].per_value if found else ""
        return found, len(found) < VALUES_PER_LOOK

    async def _read(self, after: str, steps: int) -> list[_Standing]:
        rows = await self._database.query(_LOOK, type=self._type, after=after, steps=steps)
        return [_Standing._make(row) for row in rows]


async def with_due_jobs(database: Database, types: Collection[str]) -> list[str]:
    """One statement for all types, so that an idle schedule costs no look."""
    return [row.type for row in await database.query(_WITH_DUE_JOBS, types=list(types))] if types else []


async def tidy_up(database: Database, types_without_per: Sequence[str]) -> None:
    await database.query(_UNLABEL, types=list(types_without_per), limit=10 * LABELS_PER_STEP)
    await database.query(_FORGET)
