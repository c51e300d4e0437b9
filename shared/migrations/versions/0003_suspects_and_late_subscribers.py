"""What the inbox needs to tell a deadly message, a reused subject and an event from before its time."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE inbox_messages ADD open_runs integer NOT NULL DEFAULT 0, ADD waits_for bigint;
        ALTER TABLE inbox_positions ADD fingerprints text NOT NULL DEFAULT '';
        CREATE TABLE inbox_starts (topic text PRIMARY KEY, started_at timestamptz NOT NULL);
    """)
