"""Claims under `max_running` and `max_per_second`, which hold over all replicas.

    look: what runs, and when may the next start?  ->  decide  ->  claim, unless another replica has since the look

A row of worker_limits has a new token after each claim, which is how a claim can tell. No lock outlives a statement,
so a frozen replica holds up no other. A place is a job that is `running`, so a dead replica's come back with its jobs.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from ..database import Database, as_json
from ..runner.claims import Claim
from . import claims
from .claims import DUE, NOT_STOPPED, WAITING, ClaimedJob, Wanted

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

# `jobs.add` labels a job that is due at once, if its process knows the type. The others are labelled here, once due.
# It works from both ends, so that a job which falls due before or after a flood does not wait for the flood's labels.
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

# Where the limits stand for each of `per_values`, and whether it has anything to start.
_STANDINGS = f"""
running AS MATERIALIZED (
    SELECT {{per_value_of_running}} AS per_value, count(*) FROM worker_jobs
    WHERE state = 'running' AND type = %(type)s GROUP BY 1
)
SELECT per_values.per_value, token::text, coalesce(running.count, 0),
    coalesce(extract(epoch FROM worker_now() - greatest(next_start_at, held_until))::float8, 'infinity'),
    EXISTS (
        SELECT FROM unnest(ARRAY['scheduled', 'retrying']) AS wanted_state, LATERAL (
            SELECT FROM worker_jobs
            WHERE type = %(type)s AND per_value = per_values.per_value AND state = wanted_state
              AND run_at <= worker_now() AND {WAITING} ORDER BY run_at LIMIT 1) AS due)
FROM per_values LEFT JOIN running USING (per_value)
LEFT JOIN worker_limits AS known ON known.type = %(type)s AND known.per_value = per_values.per_value
ORDER BY per_values.per_value
"""
# A type with no `per` field has one value, the empty one.
_LOOK_AT_TYPE = "WITH per_values (per_value) AS (SELECT ''::text)," + _STANDINGS.format(per_value_of_running="''::text")
# The walk jumps from one value to the next in the index, so the size of a value's backlog costs nothing.
_LOOK_AT_VALUES = f"""
WITH RECURSIVE walk (per_value, steps) AS (
    SELECT %(after)s::text COLLATE "C", 0
    UNION ALL
    SELECT (
        SELECT per_value FROM worker_jobs WHERE type = %(type)s AND per_value > walk.per_value AND {WAITING}
        ORDER BY per_value LIMIT 1), steps + 1
    FROM walk WHERE per_value IS NOT NULL AND steps < %(steps)s
), per_values AS (SELECT per_value FROM walk WHERE steps > 0 AND per_value IS NOT NULL),
{_STANDINGS.format(per_value_of_running="per_value")}
"""

# The rows are written in one order, so that two replicas can never wait on each other.
_CLAIM = f"""
WITH due AS MATERIALIZED ({DUE}), booked AS (
    INSERT INTO worker_limits AS known (type, per_value, next_start_at)
    SELECT type, per_value, worker_now() + make_interval(secs => count(*) * %(gap)s - %(slack)s)
    FROM due GROUP BY type, per_value ORDER BY per_value
    ON CONFLICT (type, per_value) DO UPDATE SET token = excluded.token, written_at = excluded.written_at,
        -- This comes to: the later of the booked time and (now - slack), plus one gap for each new start.
        next_start_at = excluded.next_start_at
            + greatest(known.next_start_at - worker_now() + make_interval(secs => %(slack)s), '0')
    WHERE known.token::text = %(tokens)s::jsonb ->> known.per_value
    RETURNING per_value
), chosen AS (SELECT id FROM due JOIN booked USING (per_value))
"""

_BOOK_ONE = """
INSERT INTO worker_limits AS known (type, per_value, next_start_at)
VALUES (%(type)s, %(per_value)s, worker_now() + make_interval(secs => %(gap)s))
ON CONFLICT (type, per_value) DO UPDATE SET token = excluded.token, written_at = excluded.written_at,
    next_start_at = greatest(known.next_start_at, worker_now()) + make_interval(secs => %(gap)s)
RETURNING extract(epoch FROM next_start_at - worker_now() + greatest(held_until - worker_now(), '0'))::float8 - %(gap)s
"""
_HOLD = """
INSERT INTO worker_limits AS known (type, per_value, next_start_at, held_until)
VALUES (%(type)s, %(per_value)s, worker_now(), worker_now() + make_interval(secs => %(seconds)s))
ON CONFLICT (type, per_value) DO UPDATE SET token = excluded.token, written_at = excluded.written_at,
    held_until = greatest(known.held_until, excluded.held_until)
"""

# Rows that limit nothing any more, and those that were written while the database's clock was ahead.
_FORGET = """
DELETE FROM worker_limits WHERE ctid = ANY (ARRAY (
    SELECT ctid FROM worker_limits
    WHERE written_at > worker_now() + '1 minute' OR (
        greatest(next_start_at, held_until) < worker_now() - interval '1 minute'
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

    def key_in(self, payload: Any) -> str | None:
        """A payload is stored by its aliases, unless it could not be read back from them."""
        return self.per_alias if self.per_alias in payload else self.per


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
        self._go_on_after = ""

    async def claim(self, wanted: Wanted) -> tuple[list[Claim[ClaimedJob]], float]:
        """Returns the claims, and the seconds after which another look may find more."""
        has_labelled = await self._label()
        standings, is_whole = await self._look()
        ready = [each for each in standings if each.has_due_jobs and self._allowance(each) > 0][: wanted.room]
        if standings:
            self._go_on_after = (ready or standings)[-1].per_value
        if not ready:
            waits = [-each.seconds_free for each in standings if each.has_due_jobs and each.seconds_free < 0]
            return [], 0 if has_labelled else min([*waits, inf if is_whole else AFTER_LOSING_SECONDS])
        share = wanted.room // len(ready)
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
        per_value = job.per_value if self._limits.per else ""
        [(wait,)] = await self._database.query(_BOOK_ONE, type=self._type, per_value=per_value, gap=self._gap)
        return float(wait)

    async def hold(self, job: ClaimedJob, seconds: float) -> None:
        await self._database.query(_HOLD, type=self._type, per_value=job.per_value, seconds=seconds)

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
            return await self._read(_LOOK_AT_TYPE), True
        after = self._go_on_after
        found = await self._read(_LOOK_AT_VALUES, after=after, steps=VALUES_PER_LOOK)
        if after and (steps := VALUES_PER_LOOK - len(found)):
            found += [
                each for each in await self._read(_LOOK_AT_VALUES, after="", steps=steps) if each.per_value <= after
            ]
        return found, len(found) < VALUES_PER_LOOK

    async def _read(self, statement: str, **parameters: object) -> list[_Standing]:
        return [_Standing._make(row) for row in await self._database.query(statement, type=self._type, **parameters)]


async def with_due_jobs(database: Database, types: Collection[str]) -> list[str]:
    """One statement for all types, so that an idle schedule costs no look."""
    return [row.type for row in await database.query(_WITH_DUE_JOBS, types=list(types))] if types else []


async def tidy_up(database: Database, types_without_per: Sequence[str]) -> None:
    await database.query(_UNLABEL, types=list(types_without_per), limit=10 * LABELS_PER_STEP)
    await database.query(_FORGET)
