"""Indexes by which the console finds rare rows among the finished ones, and the mark of an operator's retry."""

from alembic import op

revision = "0007"
down_revision = "0006"
repeatable = True


def upgrade() -> None:
    with op.get_context().autocommit_block():
        op.execute("ALTER TABLE inbox_messages ADD IF NOT EXISTS retried_at timestamptz")
        op.execute("ALTER TABLE worker_jobs ADD IF NOT EXISTS retried_at timestamptz")
        # A row enters these once, when it finishes. Claims and retries do not write to them.
        outcome = "(state, type, finished_at) WHERE state IN"
        for index in (
            f"inbox_by_outcome ON inbox_messages {outcome} ('processed', 'ignored', 'discarded')",
            f"worker_jobs_by_outcome ON worker_jobs {outcome} ('done', 'cancelled', 'discarded')",
            "outbox_discarded ON outbox_messages (created_at, id) WHERE state = 'discarded'",
        ):
            op.execute(f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {index}")
