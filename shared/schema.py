"""Alembic, with one history for each service. Revisions are numbered 0001, 0002 and so on."""

from functools import cache
from importlib.resources import files

import psycopg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, create_engine

from shared.database import connection_string
from shared.topology import Service

_MIGRATION_LOCK = 0x6F72_6465_7266


def _config(service: Service) -> Config:
    folder = str(files("migrations")).replace("%", "%%")
    config = Config()
    config.set_main_option("script_location", folder)
    config.set_main_option("path_separator", "newline")
    config.set_main_option("version_locations", f"{folder}/{service.name}")
    return config


@cache
def newest_revision(service: Service) -> str:
    revision = ScriptDirectory.from_config(_config(service)).get_current_head()
    if revision is None:
        raise LookupError(f"migrations/{service.name} has no revision")
    return revision


def migrate(service: Service, url: str) -> str:
    """Upgrades in one transaction, leaves a newer schema alone, and returns the revision now in place."""
    engine = create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(connection_string(url), prepare_threshold=None),
        poolclass=NullPool,
        use_native_hstore=False,
    )
    with engine.begin() as connection:
        # A transaction's lock, not a session's, so that racing migrations also queue behind PgBouncer.
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        current = MigrationContext.configure(connection).get_current_revision()
        if current and current >= newest_revision(service):
            return current
        config = _config(service)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return newest_revision(service)
