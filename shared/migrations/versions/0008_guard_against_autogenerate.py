"""A view that keeps the machinery's tables from being dropped by accident.

An application's Alembic does not know them, so autogenerate writes a migration that drops them. PostgreSQL refuses that
and names this view. It reads no column, so a later revision has to replace it only to add or drop a whole table.
"""

from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.execute("""
        CREATE VIEW pass_orderflow_core_migrations_include_name_in_your_env_py AS
        SELECT FROM outbox_messages, outbox_positions, inbox_messages, inbox_positions, inbox_starts,
            worker_jobs, worker_limits, work_types, shared_version WHERE false
    """)
