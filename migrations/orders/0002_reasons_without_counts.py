"""An order's reason is shown to its customer as it is stored, so it holds no stock counts."""

from alembic import op

revision = "0002"
down_revision = "0001"
repeatable = True

COUNTS = r"' \(\d+ of \d+\)'"
REMOVE_STORED_COUNTS = f"""
    UPDATE orders SET reason = regexp_replace(reason, {COUNTS}, '', 'g')
    WHERE id = ANY(ARRAY(SELECT id FROM orders WHERE status = 'rejected' AND reason ~ {COUNTS} LIMIT 10000))
"""


def upgrade() -> None:
    # Replicas of the previous release go on writing counts during a rolling upgrade.
    op.execute(f"""
        CREATE OR REPLACE FUNCTION orders_remove_counts() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            NEW.reason = regexp_replace(NEW.reason, {COUNTS}, '', 'g');
            RETURN NEW;
        END $$;
        CREATE OR REPLACE TRIGGER orders_remove_counts BEFORE UPDATE OF reason ON orders
            FOR EACH ROW WHEN (NEW.reason ~ {COUNTS}) EXECUTE FUNCTION orders_remove_counts();
    """)
    # The block commits first, because making the trigger holds up new orders until then.
    with op.get_context().autocommit_block():
        while op.get_bind().exec_driver_sql(REMOVE_STORED_COUNTS).rowcount:
            pass
