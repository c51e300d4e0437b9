"""The tables of the benchmark's handler and job."""

from alembic import op

from orderflow.shop.bench import bodies

revision = "0001"
down_revision = None


def upgrade() -> None:
    for table in bodies.TABLES:
        op.execute(table)
