"""Indexes by which the console finds rare rows among the finished ones, and the mark of an operator's retry."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    with op.get_context().autocommit_block():
        op.execute("ALTER TABLE inbox_messages ADD retried_at timestamptz")
        op.execute("ALTER TABLE worker_jobs ADD retried_at timestamptz")
        # A row enters these two once, when it finishes. Claims and retries do not write to them.
        op.execute("""
            CREATE INDEX CONCURRENTLY inbox_by_outcome ON inbox_messages (state, type, finished_at)
            WHERE state IN ('processed', 'ignored', 'discarded')
        """)
        op.execute("""
            CREATE INDEX CONCURRENTLY worker_jobs_by_outcome ON worker_jobs (state, type, finished_at)
            WHERE state IN ('done', 'cancelled', 'discarded')
        """)
        op.execute("""
            CREATE INDEX CONCURRENTLY outbox_discarded ON outbox_messages (created_at, id) WHERE state = 'discarded'
        """)
