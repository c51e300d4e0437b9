"""The statements that claim and finish jobs. limits.py claims those of a type with limits."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..database import Database, as_array, as_json
from ..ids import new_id
from ..origin import Origin
from ..runner.claims import LEASE_SECONDS, SUSPECT, Claim, Table

JOBS = Table(
    name="worker_jobs",
    waiting="scheduled",
    lease_end="leased_until",
    reschedule="""
        run_at = worker_now() + make_interval(secs => new.pause), per_value = '',
        retrying_since = coalesce(retrying_since, CASE WHEN new.state = 'retrying' THEN now() END)
    """,
    finish="""
        UPDATE worker_jobs
        SET state = 'done', finished_at = now(), lease_token = NULL, open_runs = 0, setbacks = 0, last_error = NULL
        WHERE id = ANY ($1) AND lease_token = $2
    """,
)
# A checkpoint commits as a whole job does, with this in place of the record that it is done.
CHECKPOINTS = JOBS._replace(
    finish="""
        UPDATE worker_jobs SET progress = $3::jsonb,
            -- A job that has got further is healthy, however many deaths it has seen.
            open_runs = CASE WHEN progress = $3::jsonb THEN open_runs ELSE 1 END,
            retrying_since = CASE WHEN progress = $3::jsonb THEN retrying_since END
        WHERE id = ANY ($1) AND lease_token = $2
    """
)

# The condition of the index worker_jobs_waiting. Statements repeat it, so that they can use that index and no other.
WAITING = "finished_at IS NULL AND state <> 'running'"
# Executors learn of a pause within a second. With this, their claims heed it at once.
NOT_STOPPED = """NOT EXISTS (
    SELECT FROM work_types
    WHERE kind = 'jobs' AND type = wanted.type AND (paused_at IS NOT NULL OR held_until > worker_now()))"""

# A tick gives up its key, so that the next one can be added.
_LEASE = """
{chosen}
UPDATE worker_jobs
SET state = 'running', lease_token = %(token)s, leased_until = now() + make_interval(secs => %(lease)s),
    open_runs = open_runs + 1, key = CASE WHEN key = type AND starts_with(type, 'schedule.') THEN NULL ELSE key END
WHERE id = ANY (ARRAY (SELECT id FROM chosen))
RETURNING id::text, attempts, open_runs, setbacks, type, payload, traceparent, origin, subject, key, per_value, progress
"""
# For each `Wanted`, the oldest due jobs in the first of its states, and then in the second if there is still room.
DUE = f"""
SELECT due.id, wanted.type, wanted.per_value
FROM json_to_recordset(%(wanted)s::json) AS wanted (type text, per_value text, room int, states text[]), LATERAL (
    SELECT oldest.id FROM unnest(wanted.states) AS wanted_state, LATERAL (
        SELECT id FROM worker_jobs
        WHERE type = wanted.type AND per_value = wanted.per_value AND state = wanted_state
          AND run_at <= worker_now() AND {WAITING}
        ORDER BY run_at LIMIT wanted.room FOR UPDATE SKIP LOCKED) AS oldest
    LIMIT wanted.room) AS due
WHERE {NOT_STOPPED}
"""
# Jobs whose lease has run out, and which this process is not still running. Suspects are taken one at a time.
_ABANDONED = """
WITH chosen AS (
    SELECT abandoned.id FROM json_each_text(%(room)s::json) AS room, LATERAL (
        SELECT id FROM worker_jobs
        WHERE type = room.key AND state = 'running' AND leased_until < now() AND id <> ALL (%(running)s::uuid[])
          AND (open_runs >= %(suspect)s) = %(suspects)s
        ORDER BY open_runs LIMIT room.value::int FOR UPDATE SKIP LOCKED) AS abandoned
    LIMIT CASE WHEN %(suspects)s THEN 1 END)
"""


class Wanted(NamedTuple):
    type: str
    room: int
    states: Sequence[str] = ("scheduled", "retrying")
    per_value: str = ""


class ClaimedJob(NamedTuple):
    type: str
    payload: Any
    traceparent: str | None
    stored_origin: Any
    subject: str | None
    key: str | None
    per_value: str
    progress: Any

    @property
    def origin(self) -> Origin:
        return Origin.from_stored(self.stored_origin)


async def lease(database: Database, chosen: str, **parameters: object) -> list[Claim[ClaimedJob]]:
    """`chosen` is a WITH clause, whose table of that name has the ids of jobs that it has locked."""
    token = str(new_id())
    rows = await database.query(_LEASE.format(chosen=chosen), token=token, lease=LEASE_SECONDS, **parameters)
    # Jobs have no order, so each has a lane to itself.
    return [
        Claim(job_id, token, job_id, ClaimedJob._make(content), attempts, open_runs, setbacks)
        for job_id, attempts, open_runs, setbacks, *content in rows
    ]


def as_rows(wanted: Iterable[Wanted]) -> str:
    return as_json([each._asdict() for each in wanted])


async def claim_due(database: Database, wanted: Sequence[Wanted]) -> list[Claim[ClaimedJob]]:
    return await lease(database, f"WITH chosen AS ({DUE})", wanted=as_rows(wanted)) if wanted else []


async def claim_abandoned(
    database: Database, room: Mapping[str, int], running: Iterable[str], *, suspects: bool
) -> list[Claim[ClaimedJob]]:
    if not room:
        return []
    return await lease(
        database, _ABANDONED, room=as_json(room), running=as_array(running), suspect=SUSPECT, suspects=suspects
    )
