"""`jobs.add` and `jobs.cancel`: both are part of the session's transaction."""

from datetime import datetime, timedelta
from typing import ClassVar

from pydantic import BaseModel
from sqlalchemy import Connection, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from ..database import as_json, staging, wakeups
from ..database.sql import connection_of
from ..database.staging import CannotStore
from ..events import payloads
from ..ids import new_id
from ..origin import Origin, inherited
from ..telemetry import tracing
from ..telemetry.logs import log
from .running import own_id_with_key

MAX_KEY_LENGTH = 255

# A job that adds its own key again means its successor, so it gives the key up.
# The count makes PostgreSQL do that before the insert.
_INSERT = text("""
WITH new AS (
    SELECT * FROM jsonb_to_recordset(CAST(:rows AS text)::jsonb) AS job (
        id uuid, type text, key text, payload jsonb, traceparent text, origin jsonb, subject text,
        at timestamptz, after float8, successor_of uuid)
), succeeded AS (
    UPDATE worker_jobs SET key = NULL WHERE id = ANY (ARRAY (SELECT successor_of FROM new)) RETURNING 1
)
INSERT INTO worker_jobs (id, type, key, payload, traceparent, origin, subject, run_at)
SELECT id, type, key, payload, traceparent, origin, subject,
    coalesce(at, worker_now() + make_interval(secs => after))
FROM new WHERE (SELECT count(*) FROM succeeded) >= 0
ON CONFLICT (key) WHERE key IS NOT NULL AND finished_at IS NULL DO NOTHING
RETURNING id::text
""")
_KEY_HOLDERS = text("""
SELECT key, type FROM worker_jobs
WHERE key = ANY (ARRAY (SELECT json_array_elements_text(CAST(:keys AS text)::json))) AND finished_at IS NULL
""")

# Cancelling and completing both write the job's row, so whichever comes second finds it finished.
_CANCEL = text("""
UPDATE worker_jobs SET state = 'cancelled', finished_at = now(), lease_token = NULL
WHERE key = :key AND finished_at IS NULL AND id IS DISTINCT FROM CAST(:own AS uuid) RETURNING id
""")
_HOLDS_KEY = text(
    "SELECT 1 FROM worker_jobs WHERE key = :key AND finished_at IS NULL AND id IS DISTINCT FROM CAST(:own AS uuid)"
)


class Job(BaseModel):
    """What a job needs to know. `type` names it for good, and ends in its version."""

    type: ClassVar[str]


def add(
    session: staging.AnySession,
    job: Job,
    *,
    after: timedelta | None = None,
    at: datetime | None = None,
    key: str | None = None,
    subject: object = None,
    traceparent: str | None = None,
    origin: Origin | None = None,
) -> None:
    """Stores the job if, and only if, the session's transaction commits. What cannot be stored raises.

    While a job with this `key` is unfinished, it does nothing, and the commit raises if that job has another type.
    `subject` names the aggregate that it is about, which by default is that of the running event or job.
    `traceparent` and `origin` are as for `outbox.add`.
    """
    if at is not None and (after is not None or at.utcoffset() is None):
        raise CannotStore("give a job either `after`, or an `at` with a time zone")
    if key is not None and not 1 <= len(key := str(key)) <= MAX_KEY_LENGTH:
        raise CannotStore(f"a job's key must be 1 to {MAX_KEY_LENGTH} characters")
    job_id, payload = str(new_id()), payloads.dump(job)
    about = None if subject is None else payloads.subject_text(subject)
    origin = origin or inherited(session, payload, about)
    row = {"id": job_id, "type": job.type, "key": key, "payload": payload, "origin": origin.to_store()}
    row |= {"subject": about or origin.subject, "successor_of": own_id_with_key(session, key)}
    span = tracing.start_job("create", job.type, job_id, traceparent)
    span.end()
    row |= {"at": at, "after": (after or timedelta()).total_seconds(), "traceparent": tracing.traceparent_of(span)}
    staging.add(session, _JOBS, row)


async def cancel(session: AsyncSession, key: str) -> bool:
    """True if the job will now have no database effect, provided that this transaction commits.

    False if it is finished or unknown, or is the very job that asks. A call that it has made outside stays made.
    """

    def in_order(sync: Session) -> bool:
        staging.send(sync)
        connection, parameters = connection_of(sync), {"key": str(key), "own": own_id_with_key(sync, str(key))}
        # A job that finished while this waited for its row may have left a successor with the same key.
        while not connection.execute(_CANCEL, parameters).first():
            if not connection.execute(_HOLDS_KEY, parameters).first():
                return False
        return True

    return await session.run_sync(in_order)


def _store(connection: Connection, rows: list[staging.Row]) -> None:
    while rows:
        stored = set(connection.scalars(_INSERT, {"rows": as_json(rows)}))
        for row in rows:
            row["is_stored"] = row["id"] in stored
        if not (dropped := [row for row in rows if not row["is_stored"]]):
            return
        found = connection.execute(_KEY_HOLDERS, {"keys": as_json([row["key"] for row in dropped])})
        holders = {holder.key: holder.type for holder in found}
        for row in dropped:
            if (holder := holders.get(row["key"], row["type"])) != row["type"]:
                raise CannotStore(f"the key of this {row['type']} is held by a {holder}: give each type its own keys")
        # The job that held one of these keys has finished in the meantime.
        rows = [row for row in dropped if row["key"] not in holders]


def _announce(rows: list[staging.Row]) -> None:
    if any(row["after"] <= 0 for row in rows):
        wakeups.NEW_WORK.send()
    for row in rows:
        what = "job committed" if row["is_stored"] else "job not added, as an unfinished one has its key"
        fields = {name: row[name] for name in ("type", "key", "subject", "traceparent")}
        log.info(what, job_id=row["id"], **fields, **row["origin"])


_JOBS = staging.Kind(_store, _announce)
