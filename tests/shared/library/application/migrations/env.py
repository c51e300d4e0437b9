from alembic import context
from crm.database import Base, sync_engine

with sync_engine.connect() as connection:
    context.configure(connection=connection, target_metadata=Base.metadata)
    with context.begin_transaction():
        context.run_migrations()
