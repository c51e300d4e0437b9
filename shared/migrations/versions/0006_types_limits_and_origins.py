"""The types that replicas handle, the limits on jobs, their progress, and where work comes from."""

from alembic import op

revision = "0006"
down_revision = "0005"
repeatable = True


def upgrade() -> None:
    op.execute("""
        CREATE TABLE IF NOT EXISTS work_types (
            kind text,
            type text COLLATE "C",
            version text NOT NULL,
            seen_at timestamptz NOT NULL DEFAULT now(),
            changed_at timestamptz,
            paused_at timestamptz,
            paused_by text,
            held_until timestamptz,
            PRIMARY KEY (kind, type)
        );
        CREATE TABLE IF NOT EXISTS worker_limits (
            type text COLLATE "C",
            per_value text COLLATE "C",
            next_start_at timestamptz NOT NULL,
            held_until timestamptz,
            token uuid NOT NULL DEFAULT gen_random_uuid(),
            written_at timestamptz NOT NULL DEFAULT worker_now(),
            PRIMARY KEY (type, per_value)
        ) WITH (fillfactor = 50);
    """)
    with op.get_context().autocommit_block():
        op.execute("ALTER TABLE outbox_messages ADD IF NOT EXISTS origin jsonb")
        op.execute("""
            ALTER TABLE worker_jobs ADD IF NOT EXISTS origin jsonb, ADD IF NOT EXISTS subject text COLLATE "C",
                ADD IF NOT EXISTS progress jsonb, ADD IF NOT EXISTS per_value text COLLATE "C" NOT NULL DEFAULT '',
                ADD IF NOT EXISTS retrying_since timestamptz
        """)
        for index in (
            "worker_jobs_by_subject ON worker_jobs (subject) WHERE subject IS NOT NULL",
            "worker_jobs_waiting ON worker_jobs (type, per_value, state, run_at)"
            " WHERE finished_at IS NULL AND state <> 'running'",
        ):
            op.execute(f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {index}")
