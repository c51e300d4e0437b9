"""An index for one customer's orders of one status."""

from alembic import op

revision = "0004"
down_revision = "0003"
repeatable = True


def upgrade() -> None:
    with op.get_context().autocommit_block():
        op.execute("""
            CREATE INDEX CONCURRENTLY IF NOT EXISTS orders_by_customer_and_status
            ON orders (customer_id, status, created_at, id)
        """)
