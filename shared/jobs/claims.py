"""The statements that claim and finish jobs, and that keep each schedule's next tick."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from shared.database import Database, as_array, as_json
from shared.ids import new_id
from shared.jobs.worker import Schedule
from shared.runner.claims import LEASE_SECONDS, SUSPECT, Claim, Table

_TICK_NAMESPACE = UUID(int=0)

JOBS = Table(
    name="worker_jobs",
    lease_end="leased_until",
    reschedule="""
        run_at = worker_now() + make_interval(secs => new.pause),
        retrying_since = coalesce(retrying_since, CASE WHEN new.state = 'retrying' THEN now() END)
    """,
    finish="""
        UPDATE worker_jobs
        SET state = 'done', finished_at = now(), lease_token = NULL, open_runs = 0, setbacks = 0, last_error = NULL
        WHERE id = ANY ($1) AND lease_token = $2
    """,
)

# A tick gives up its key, so that the next one can be added.
_LEASE = """
UPDATE worker_jobs
SET state = 'running', lease_token = %(token)s, leased_until = now() + make_interval(secs => %(lease)s),
    open_runs = open_runs + 1, key = CASE WHEN key = type AND starts_with(type, 'schedule.') THEN NULL ELSE key END
WHERE id = ANY (ARRAY ({chosen}))
RETURNING id::text, type, payload, traceparent, attempts, open_runs, setbacks
"""
_DUE = """
SELECT due.id FROM json_each_text(%(room)s::json) AS room, LATERAL (
    SELECT id FROM worker_jobs WHERE type = room.key AND state IN ('scheduled', 'retrying') AND run_at <= worker_now()
    ORDER BY run_at LIMIT room.value::int FOR UPDATE SKIP LOCKED) AS due
"""
# A schedule's oldest due tick, unless another is running. It is chosen first and locked afterwards: so replicas that
# ask at the same moment all choose the same one, and do not pass over each other's.
_DUE_TICKS = """
SELECT free.id FROM json_object_keys(%(room)s::json) AS schedule, LATERAL (
    SELECT id FROM worker_jobs WHERE type = schedule AND state IN ('scheduled', 'retrying') AND run_at <= worker_now()
    ORDER BY run_at, id LIMIT 1
) AS oldest, LATERAL (
    SELECT id FROM worker_jobs WHERE id = oldest.id AND state IN ('scheduled', 'retrying') AND run_at <= worker_now()
    FOR UPDATE SKIP LOCKED
) AS free
WHERE NOT EXISTS (SELECT FROM worker_jobs WHERE type = schedule AND state = 'running')
"""
# Jobs whose lease has run out, and which this process is not still running. Suspects are taken one at a time.
_ABANDONED = """
SELECT abandoned.id FROM json_each_text(%(room)s::json) AS room, LATERAL (
    SELECT id FROM worker_jobs
    WHERE type = room.key AND state = 'running' AND leased_until < now() AND id <> ALL (%(running)s::uuid[])
      AND (open_runs >= %(suspect)s) = %(suspects)s
    ORDER BY open_runs LIMIT room.value::int FOR UPDATE SKIP LOCKED) AS abandoned
LIMIT CASE WHEN %(suspects)s THEN 1 END
"""

# The next tick holds its schedule's key, and its id follows from its time. So whichever replicas add it, and
# however late, there is one.
_ADD_TICK = """
INSERT INTO worker_jobs (id, type, key, payload, run_at) VALUES (%(id)s, %(type)s, %(type)s, %(schedule)s, %(at)s)
ON CONFLICT DO NOTHING
"""
# A tick from another version of the cron line, or one that was added while the database's clock was ahead.
_DROP_OUTDATED_TICK = """
DELETE FROM worker_jobs
WHERE key = %(type)s AND finished_at IS NULL AND run_at > worker_now()
  AND (payload <> %(schedule)s::jsonb OR (run_at > %(at)s AND worker_now() < %(at)s))
"""
# The tick that has just been claimed does the work of earlier ones that wait for another attempt. It takes over their
# count, so that a schedule which always fails still ends `failed`.
_REPLACE_EARLIER_TICKS = """
WITH replaced AS (
    UPDATE worker_jobs SET state = 'cancelled', finished_at = now()
    WHERE type = %(type)s AND state = 'retrying' RETURNING attempts
)
UPDATE worker_jobs SET attempts = greatest(attempts, (SELECT max(attempts) FROM replaced)) WHERE id = %(id)s
RETURNING attempts
"""


class ClaimedJob(NamedTuple):
    type: str
    payload: Any
    traceparent: str | None


async def _lease(
    database: Database, chosen: str, room: Mapping[str, int], **parameters: object
) -> list[Claim[ClaimedJob]]:
    if not room:
        return []
    token, statement = str(new_id()), _LEASE.format(chosen=chosen)
    rows = await database.query(statement, token=token, lease=LEASE_SECONDS, room=as_json(room), **parameters)
    # Jobs have no order, so each has a lane to itself.
    return [
        Claim(job_id, token, job_id, ClaimedJob(job_type, payload, traceparent), attempts, open_runs, setbacks)
        for job_id, job_type, payload, traceparent, attempts, open_runs, setbacks in rows
    ]


async def claim_due(database: Database, room: Mapping[str, int]) -> list[Claim[ClaimedJob]]:
    return await _lease(database, _DUE, room)


async def claim_due_ticks(database: Database, room: Mapping[str, int]) -> list[Claim[ClaimedJob]]:
    ticks = await _lease(database, _DUE_TICKS, room)
    for tick in ticks:
        [(tick.attempts,)] = await database.query(_REPLACE_EARLIER_TICKS, type=tick.content.type, id=tick.id)
    return ticks


async def claim_abandoned(
    database: Database, room: Mapping[str, int], running: Iterable[str], *, suspects: bool
) -> list[Claim[ClaimedJob]]:
    return await _lease(database, _ABANDONED, room, running=as_array(running), suspect=SUSPECT, suspects=suspects)


async def add_next_tick(database: Database, job_type: str, schedule: Schedule) -> None:
    [(now,)] = await database.query("SELECT worker_now()")
    at = schedule.tick_after(now)
    parameters = {"type": job_type, "schedule": as_json(asdict(schedule)), "at": at}
    await database.query(_DROP_OUTDATED_TICK, **parameters)
    await database.query(_ADD_TICK, id=uuid5(_TICK_NAMESPACE, f"{job_type} {at}"), **parameters)
