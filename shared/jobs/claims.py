"""The statements that claim and finish jobs. limits.py claims those of a type with limits."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..database import Database, as_array, as_json
from ..ids import new_id
from ..origin import Origin
from ..runner.claims import LEASE_SECONDS, Claim, Table, suspicion
from ..runner.work import WorkType

JOBS = Table(
    name="worker_jobs",
    waiting="scheduled",
    lease_end="leased_until",
    reschedule="""
        run_at = coalesce(worker_now() + make_interval(secs => new.pause), run_at), per_value = '',
        retrying_since = coalesce(retrying_since, CASE WHEN new.state = 'retrying' THEN now() END)
    """,
    finish="""
        UPDATE worker_jobs
        SET state = 'done', finished_at = now(), lease_token = NULL, open_runs = 0, setbacks = 0, last_error = NULL
        WHERE id = ANY ($1) AND lease_token = $2
    """,
)
# A checkpoint commits as a whole job does, with one of these in place of the record that it is done.
# It renews the lease too, which nothing else can do during a transaction above READ COMMITTED.
CHECKPOINT = f"""UPDATE worker_jobs SET progress = $3::jsonb, leased_until = clock_timestamp() + '{LEASE_SECONDS}s'{{}}
WHERE id = ANY ($1) AND lease_token = $2"""
# A job that has got further is healthy, however many failures and deaths it has seen.
AFRESH = ", attempts = 0, setbacks = 0, open_runs = 1, last_error = NULL, retrying_since = NULL"

# The condition of the index worker_jobs_waiting. Statements repeat it, so that they can use that index and no other.
WAITING = "finished_at IS NULL AND state <> 'running'"
# A process learns of a pause within a second. With this, its claims heed it at once.
NOT_STOPPED = """NOT EXISTS (
    SELECT FROM work_types
    WHERE kind = 'jobs' AND type = wanted.type AND (paused_at IS NOT NULL OR held_until > worker_now()))"""

# For each `Wanted`, the oldest due jobs. New ones and retries alternate, so a backlog of either starves neither.
# A tick gives up its key, so that the next one can be added.
_LEASE = f"""
WITH due AS MATERIALIZED (
    SELECT due.id, wanted.type, wanted.per_value, due.payload
    FROM json_to_recordset(%(wanted)s::json) AS wanted (type text, per_value text, room int), LATERAL (
        SELECT id, payload FROM unnest(ARRAY['scheduled', 'retrying']) AS wanted_state, LATERAL (
            SELECT id, payload, run_at FROM worker_jobs
            WHERE type = wanted.type AND per_value = wanted.per_value AND state = wanted_state
              AND run_at <= worker_now() AND {WAITING} AND {{suspicion}}
            ORDER BY run_at LIMIT wanted.room FOR UPDATE SKIP LOCKED) AS oldest
        ORDER BY row_number() OVER (PARTITION BY wanted_state ORDER BY run_at), run_at LIMIT wanted.room) AS due
    WHERE {NOT_STOPPED}
), {{chosen}}
UPDATE worker_jobs
SET state = 'running', lease_token = %(token)s, leased_until = now() + make_interval(secs => %(lease)s),
    open_runs = open_runs + 1, key = CASE WHEN key = type AND starts_with(type, 'schedule.') THEN NULL ELSE key END
WHERE id = ANY (ARRAY (SELECT id FROM chosen))
RETURNING id::text, type, subject, traceparent, origin, attempts, open_runs, setbacks, payload, key, per_value, progress
"""
# Jobs whose lease has run out, and which this process is not still running. They keep their place in the queue.
_TAKE_BACK = """
UPDATE worker_jobs SET state = CASE WHEN attempts + setbacks > 0 THEN 'retrying' ELSE 'scheduled' END,
    lease_token = NULL
WHERE id = ANY (ARRAY (
    SELECT id FROM worker_jobs
    WHERE state = 'running' AND leased_until < now() AND (lease_token = ANY (%(own_tokens)s::uuid[])) IS NOT TRUE
    FOR UPDATE SKIP LOCKED))
"""


class Wanted(NamedTuple):
    type: str
    room: int
    per_value: str = ""


class ClaimedJob(NamedTuple):
    payload: Any
    key: str | None
    per_value: str
    progress: Any


JobClaim = Claim[ClaimedJob]


async def lease(
    database: Database,
    work: Mapping[str, WorkType],
    wanted: Sequence[Wanted],
    chosen: str = "chosen AS (TABLE due)",
    *,
    suspects: bool,
    **parameters: object,
) -> list[JobClaim]:
    """`chosen` continues the WITH clause, and picks from `due` the jobs that are to be leased."""
    token, statement = str(new_id()), _LEASE.format(suspicion=suspicion(suspects), chosen=chosen)
    parameters |= {"wanted": as_json([each._asdict() for each in wanted]), "token": token, "lease": LEASE_SECONDS}
    claimed = []
    for job_id, name, subject, traceparent, origin, *rest in await database.query(statement, **parameters):
        facts = name, job_id, subject, traceparent, Origin.from_stored(origin)
        claimed.append(Claim(job_id, token, work[name], ClaimedJob._make(rest[3:]), *facts, *rest[:3]))
    return claimed


async def take_back_abandoned(database: Database, own_tokens: Iterable[str]) -> None:
    await database.query(_TAKE_BACK, own_tokens=as_array(own_tokens))
