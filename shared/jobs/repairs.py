"""What an operator can do to jobs."""

from typing import Any
from uuid import UUID

from sqlalchemy import Row
from sqlmodel.ext.asyncio.session import AsyncSession

from ..database import Database, execute
from ..ids import new_id
from ..refusals import Conflict, NotFound
from ..runner.choice import Choice, Retried

_RETRY = """
UPDATE worker_jobs
SET state = 'retrying', attempts = 0, open_runs = 0, setbacks = 0, run_at = worker_now(),
    retrying_since = NULL, retried_at = now()
"""
# Otherwise a type that `RetryLater` holds would not start. Its backlog is late only from now on.
_END_HOLDS = """
of_types AS (
    UPDATE work_types SET held_until = worker_now()
    WHERE kind = 'jobs' AND held_until > worker_now() AND type IN (TABLE retried)
), of_per_values AS (
    UPDATE worker_limits SET held_until = NULL WHERE held_until IS NOT NULL AND type IN (TABLE retried)
)
"""
_END_HOLDS_OF_ONE = f"WITH retried AS (SELECT type FROM worker_jobs WHERE id = %(id)s), {_END_HOLDS} SELECT 1"
# One that is locked or running is being tried now.
_RETRY_CHOSEN = f"""
WITH retried AS (
    {_RETRY} WHERE id = ANY (ARRAY (
        SELECT id FROM worker_jobs WHERE {{chosen}} AND state <> 'running' FOR UPDATE SKIP LOCKED))
    RETURNING type), {_END_HOLDS}
SELECT count(*), now() FROM retried
"""
_RUN_NOW = """
UPDATE worker_jobs SET run_at = worker_now(), key = CASE WHEN %(is_tick)s THEN NULL ELSE key END WHERE id = %(id)s
"""
# A tick that runs early hands its time and its key to a new one, so that the schedule misses none.
_KEEP_TICK = """
INSERT INTO worker_jobs (id, type, key, payload, run_at, origin)
SELECT %(new_id)s, type, type, payload, %(at)s, jsonb_build_object('correlation_id', %(new_id)s::text)
FROM worker_jobs WHERE id = %(id)s
"""
_LOCK = """
SELECT state, finished_at, run_at, run_at > worker_now() AS is_early,
    coalesce(key = type AND starts_with(type, 'schedule.'), false) AS is_tick
FROM worker_jobs WHERE id = %(id)s FOR UPDATE
"""
# A call that is under way loses its lease, and with it whatever it has yet to commit.
_DISCARD = """
UPDATE worker_jobs SET state = 'discarded', finished_at = now(), lease_token = NULL, discarded_by = %(operator)s
"""


async def _lock_unfinished(session: AsyncSession, job_id: UUID) -> Row[*tuple[Any, ...]]:
    for job in await execute(session, _LOCK, id=job_id):
        if job.finished_at:
            raise Conflict("job-finished", f"The job is already {job.state}.")
        return job
    raise NotFound("There is no such job.")


async def retry(session: AsyncSession, job_id: UUID) -> None:
    async with session.begin():
        job = await _lock_unfinished(session, job_id)
        if job.state == "running":
            raise Conflict("job-not-failed", "The job is running now.")
        await execute(session, _END_HOLDS_OF_ONE, id=job_id)
        if job.state != "scheduled":
            await execute(session, _RETRY + " WHERE id = %(id)s", id=job_id)
        elif job.is_early:
            await execute(session, _RUN_NOW, id=job_id, is_tick=job.is_tick)
            if job.is_tick:
                await execute(session, _KEEP_TICK, id=job_id, new_id=new_id(), at=job.run_at)


async def retry_all(database: Database, choice: Choice) -> Retried:
    async with database.long_transaction() as connection:
        cursor = await connection.execute(_RETRY_CHOSEN.format(chosen=choice.condition), choice.parameters)
        [row] = await cursor.fetchall()
    return Retried._make(row)


async def discard(session: AsyncSession, job_id: UUID, operator: str) -> None:
    async with session.begin():
        await _lock_unfinished(session, job_id)
        await execute(session, _DISCARD + " WHERE id = %(id)s", id=job_id, operator=operator)


async def discard_all(database: Database, choice: Choice, operator: str) -> int:
    async with database.long_transaction() as connection:
        statement = f"{_DISCARD} WHERE {choice.condition}"
        return (await connection.execute(statement, choice.parameters | {"operator": operator})).rowcount
