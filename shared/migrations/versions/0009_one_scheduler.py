"""Indexes by which the scheduler finds the due messages of one type, and the suspects among many rows.

The index inbox_due stays, as replicas of format 3 claim by it.
"""

from alembic import op

revision = "0009"
down_revision = "0008"
repeatable = True


def upgrade() -> None:
    with op.get_context().autocommit_block():
        op.execute("""
            CREATE INDEX CONCURRENTLY IF NOT EXISTS inbox_due_by_type ON inbox_messages (type, next_attempt_at)
            WHERE next_attempt_at IS NOT NULL
        """)
        op.execute(
            "CREATE INDEX CONCURRENTLY IF NOT EXISTS inbox_suspects ON inbox_messages (type) WHERE open_runs >= 2"
        )
        op.execute(
            "CREATE INDEX CONCURRENTLY IF NOT EXISTS worker_jobs_suspects ON worker_jobs (type) WHERE open_runs >= 2"
        )
