"""Run by `shared.migrations.schema.migrate`, which owns the connection."""

import alembic_postgresql_enum  # noqa: F401 - it adds the operations on enums to `op`.
from alembic import context

# A revision's locks are freed before the next one starts.
context.configure(transaction_per_migration=True, **context.config.attributes)
context.run_migrations()
