from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.execute("CREATE TABLE noted (turn bigserial PRIMARY KEY, event_id text NOT NULL)")
