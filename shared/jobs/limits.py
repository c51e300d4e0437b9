"""Claims under `max_running` and `max_per_second`, which hold over all replicas.

    look: what runs, and when may the next start?  ->  decide  ->  claim, unless another replica has since the look

A row of worker_limits has a new token after each claim, which is how a claim can tell. No lock outlives a statement,
so a frozen replica holds up no other. Jobs that are `running` are what counts, so nothing leaks with a death.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ..database import Database, as_json
from ..runner.claims import suspicion
from ..runner.work import WorkType
from . import claims
from .claims import NOT_STOPPED, WAITING, JobClaim, Wanted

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

# The `per_value` that a job should have: a hash of its `per` field, or nothing if its type has none.
_LABEL = "CASE WHEN %(field)s = '' THEN '' ELSE md5(coalesce(payload ->> %(alias)s, payload ->> %(field)s, '')) END"

# Jobs are labelled once they are due.
# It works from both ends, so that a job which falls due before or after a flood does not wait for the flood's labels.
_WITH_LABEL = f"""
SELECT id FROM worker_jobs
WHERE type = %(type)s AND per_value = label AND state = wanted_state AND run_at <= worker_now() AND {WAITING}
"""
_RELABEL = f"""
UPDATE worker_jobs SET per_value = {_LABEL} WHERE id = ANY (ARRAY (
    SELECT id FROM worker_jobs WHERE per_value <> {_LABEL} AND state <> 'running' AND id = ANY (ARRAY (
        SELECT id FROM unnest(%(labels)s::text[]) AS label, unnest(ARRAY['scheduled', 'retrying']) AS wanted_state,
        LATERAL (({_WITH_LABEL} ORDER BY run_at LIMIT %(limit)s)
            UNION ALL ({_WITH_LABEL} ORDER BY run_at DESC LIMIT %(limit)s)) AS ends))
    FOR UPDATE SKIP LOCKED))
RETURNING 1
"""
# For types that had a `per` field in an earlier release.
_UNLABEL = f"""
UPDATE worker_jobs SET per_value = '' WHERE id = ANY (ARRAY (
    SELECT id FROM unnest(%(types)s::text[]) AS wanted (type), LATERAL (
        SELECT id FROM worker_jobs WHERE type = wanted.type AND per_value > '' AND {WAITING}
        ORDER BY per_value LIMIT %(limit)s FOR UPDATE SKIP LOCKED) AS labelled))
"""

# No start is booked further ahead than the present rate would put it, whatever an earlier release has written.
_NEXT_START = "least(known.next_start_at, known.written_at + make_interval(secs => %(gap)s + %(slack)s))"

# Where the limits stand for each of `per_values`, and whether it has anything to start.
_STANDINGS = f"""
running AS MATERIALIZED (
    SELECT {_LABEL} AS per_value, count(*) FROM worker_jobs WHERE state = 'running' AND type = %(type)s GROUP BY 1
)
SELECT per_values.per_value, token::text, coalesce(running.count, 0),
    coalesce(extract(epoch FROM worker_now() - greatest({_NEXT_START}, held_until))::float8, 'infinity'),
    EXISTS (
        SELECT FROM unnest(ARRAY['scheduled', 'retrying']) AS wanted_state, LATERAL (
            SELECT FROM worker_jobs
            WHERE type = %(type)s AND per_value = per_values.per_value AND state = wanted_state
              AND run_at <= worker_now() AND {WAITING} AND {{suspicion}} ORDER BY run_at LIMIT 1) AS due)
FROM per_values LEFT JOIN running USING (per_value)
LEFT JOIN worker_limits AS known ON known.type = %(type)s AND known.per_value = per_values.per_value
ORDER BY per_values.per_value
"""
# A type with no `per` field has one value, the empty one.
_LOOK_AT_TYPE = "WITH per_values (per_value) AS (SELECT ''::text)," + _STANDINGS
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
{_STANDINGS}
"""

# The rows are written in one order, so that two replicas can never wait on each other.
# A job whose label is from another `per` field is passed over, until it has been labelled anew.
_BOOK = f"""
labelled AS (SELECT * FROM due WHERE per_value = {_LABEL}), booked AS (
    INSERT INTO worker_limits AS known (type, per_value, next_start_at)
    SELECT type, per_value, worker_now() + make_interval(secs => count(*) * %(gap)s - %(slack)s)
    FROM labelled GROUP BY type, per_value ORDER BY per_value
    ON CONFLICT (type, per_value) DO UPDATE SET token = excluded.token, written_at = excluded.written_at,
        -- This comes to: the later of the booked time and (now - slack), plus one gap for each new start.
        next_start_at = excluded.next_start_at
            + greatest({_NEXT_START} - worker_now() + make_interval(secs => %(slack)s), '0')
    WHERE known.token::text = %(tokens)s::jsonb ->> known.per_value
    RETURNING per_value
), chosen AS (SELECT id FROM labelled JOIN booked USING (per_value))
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
    # The field's name and its alias. A payload is stored by its aliases, unless it could not be read back from them.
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

    def __init__(self, database: Database, work: WorkType, limits: Limits) -> None:
        self._database, self._work, self._type, self._limits = database, work, work.name, limits
        self._gap = 1 / limits.max_per_second if limits.max_per_second else 0.0
        self._field = {"field": limits.per or "", "alias": limits.per_alias or ""}
        self._parameters = {**self._field, "gap": self._gap, "slack": SLACK_SECONDS}
        self._go_on_after = ""

    async def claim(self, room: int, *, suspects: bool) -> tuple[list[JobClaim], float]:
        """Returns the claims, and the seconds after which another look may find more."""
        has_labelled = await self._label([""])
        standings, is_whole = await self._look(suspicion(suspects))
        ready = [each for each in standings if each.has_due_jobs and self._allowance(each) > 0][:room]
        if standings:
            self._go_on_after = (ready or standings)[-1].per_value
        if not ready:
            waits = [-each.seconds_free for each in standings if each.has_due_jobs and each.seconds_free < 0]
            return [], 0 if has_labelled else min([*waits, inf if is_whole else AFTER_LOSING_SECONDS])
        share = room // len(ready)
        wanted = [Wanted(self._type, int(min(share, self._allowance(each))), each.per_value) for each in ready]
        tokens = {each.per_value: each.token for each in ready}
        work, parameters = {self._type: self._work}, {**self._parameters, "tokens": as_json(tokens)}
        claimed = await claims.lease(self._database, work, wanted, _BOOK, suspects=suspects, **parameters)
        has_labelled |= await self._label(tokens.keys() - {claim.content.per_value for claim in claimed})
        return claimed, 0 if claimed or has_labelled else AFTER_LOSING_SECONDS

    async def hold(self, per_value: str, seconds: float) -> None:
        await self._database.query(_HOLD, type=self._type, per_value=per_value, seconds=seconds)

    def _allowance(self, standing: _Standing) -> float:
        """How many may start now."""
        if standing.seconds_free < 0:
            return 0
        slots = self._limits.max_running - standing.running if self._limits.max_running else inf
        return min(slots, 1 + min(standing.seconds_free, SLACK_SECONDS) // self._gap if self._gap else inf)

    async def _label(self, labels: Collection[str]) -> bool:
        """Corrects the jobs that have one of these labels. Returns whether any had a wrong one."""
        if not (self._limits.per and labels):
            return False
        chosen = {"type": self._type, "labels": list(labels), "limit": LABELS_PER_STEP}
        return bool(await self._database.query(_RELABEL, **chosen, **self._field))

    async def _look(self, condition: str) -> tuple[list[_Standing], bool]:
        """Those after the value that was last served come first. Also returns whether these are all."""

        async def read(statement: str, **more: object) -> list[_Standing]:
            statement = statement.format(suspicion=condition)
            rows = await self._database.query(statement, type=self._type, **self._parameters, **more)
            return list(map(_Standing._make, rows))

        if not self._limits.per:
            return await read(_LOOK_AT_TYPE), True
        after = self._go_on_after
        found = await read(_LOOK_AT_VALUES, after=after, steps=VALUES_PER_LOOK)
        if after and (steps := VALUES_PER_LOOK - len(found)):
            found += [each for each in await read(_LOOK_AT_VALUES, after="", steps=steps) if each.per_value <= after]
        return found, len(found) < VALUES_PER_LOOK


async def with_due_jobs(database: Database, types: Collection[str]) -> list[str]:
    """One statement for all types, so that an idle schedule costs no look."""
    return [row.type for row in await database.query(_WITH_DUE_JOBS, types=list(types))] if types else []


async def tidy_up(database: Database, types_without_per: Sequence[str]) -> None:
    await database.query(_UNLABEL, types=list(types_without_per), limit=10 * LABELS_PER_STEP)
    await database.query(_FORGET)
