from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from sqlalchemy import Index, Integer, Text, Uuid, text
from sqlalchemy.dialects.postgresql import JSONB

from ..columns import BYTEWISE_TEXT, MachineryTable, column, moment

JobState = Literal["scheduled", "running", "retrying", "done", "failed", "cancelled", "discarded"]


class StoredJob(MachineryTable, table=True):
    __tablename__ = "worker_jobs"
    __table_args__ = (
        Index(
            "worker_jobs_by_key", "key", unique=True, postgresql_where=text("key IS NOT NULL AND finished_at IS NULL")
        ),
        Index("worker_jobs_by_age", "created_at", "id"),
        Index("worker_jobs_due", "type", "run_at", postgresql_where=text("state IN ('scheduled', 'retrying')")),
        Index(
            "worker_jobs_waiting",
            "type",
            "per_value",
            "state",
            "run_at",
            postgresql_where=text("finished_at IS NULL AND state <> 'running'"),
        ),
        Index("worker_jobs_by_subject", "subject", postgresql_where=text("subject IS NOT NULL")),
        Index("worker_jobs_started", "state", postgresql_where=text("state IN ('running', 'retrying', 'failed')")),
        Index(
            "worker_jobs_by_outcome",
            "state",
            "type",
            "finished_at",
            postgresql_where=text("state IN ('done', 'cancelled', 'discarded')"),
        ),
        Index("worker_jobs_suspects", "type", postgresql_where=text("open_runs >= 2")),
        Index("worker_jobs_finished", "finished_at", postgresql_where=text("finished_at IS NOT NULL")),
    )

    id: UUID = column(Uuid, primary_key=True)
    type: str = column(BYTEWISE_TEXT)
    key: str | None = column(BYTEWISE_TEXT, nullable=True)
    payload: Any = column(JSONB)
    traceparent: str | None = column(Text, nullable=True)
    origin: Any = column(JSONB, nullable=True)
    # The aggregate that it is about, if that is known.
    subject: str | None = column(BYTEWISE_TEXT, nullable=True)
    # What its last checkpoint has saved.
    progress: Any = column(JSONB, nullable=True)
    # If its type has limits `per` some field: a hash of that field's value, while the job is due. See limits.py.
    per_value: str = column(BYTEWISE_TEXT, default_sql="''")
    state: str = column(Text, default_sql="'scheduled'")
    # When it is next due: its own time, or the end of a back-off.
    run_at: datetime = moment()
    leased_until: datetime | None = moment(nullable=True)
    lease_token: UUID | None = column(Uuid, nullable=True)
    attempts: int = column(Integer, default_sql="0")
    # Claims that came to no verdict, as when the process died. See SUSPECT in runner/claims.py.
    open_runs: int = column(Integer, default_sql="0")
    # How many calls in a row have met a locked row or lost their connection. Each lengthens the pause.
    setbacks: int = column(Integer, default_sql="0")
    # When a call first failed, since the job was added or last made a checkpoint.
    retrying_since: datetime | None = moment(nullable=True)
    last_error: str | None = column(Text, nullable=True)
    created_at: datetime = moment(default_sql="clock_timestamp()")
    # Null until it is done, cancelled or discarded. A failed job is unfinished, and keeps its key.
    finished_at: datetime | None = moment(nullable=True)
    # When an operator last retried it. The rows of one retry in bulk have the same time.
    retried_at: datetime | None = moment(nullable=True)
    discarded_by: str | None = column(Text, nullable=True)


class JobLimit(MachineryTable, table=True):
    """Where the limits of one type of job stand, for one value of its `per` field. See limits.py."""

    __tablename__ = "worker_limits"

    type: str = column(BYTEWISE_TEXT, primary_key=True)
    per_value: str = column(BYTEWISE_TEXT, primary_key=True)
    next_start_at: datetime = moment()
    # From `RetryLater(hold_type=True)`.
    held_until: datetime | None = moment(nullable=True)
    # New with every write, so that a claim can tell that another has come in between.
    token: UUID = column(Uuid, default_sql="gen_random_uuid()")
    written_at: datetime = moment(default_sql="worker_now()")
