"""Alembic, with one history for each service. Revisions are numbered 0001, 0002 and so on."""

from functools import cache
from importlib.resources import files

import psycopg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, create_engine

from shared.database import Database, connection_string
from shared.refusals import Unavailable
from shared.topology import Service

_MIGRATION_LOCK = 0x6F72_6465_7266
# Every history has a 0001, and every database an outbox. So a comment on Alembic's table names the owner.
_OWNER = "obj_description(to_regclass('alembic_version'), 'pg_class')"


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


def _check_owner(service: Service, owner: str | None) -> None:
    if owner not in (None, service.name):
        detail = f"{service.env_prefix}DATABASE_URL names the database of {owner}. Each service needs its own."
        raise Unavailable("wrong-database", detail)


async def check(service: Service, database: Database) -> None:
    """Raises unless the database answers, is this service's, and has this schema or a newer one."""
    [(revision, owner)] = await database.query(f"SELECT max(version_num), {_OWNER} FROM alembic_version")
    _check_owner(service, owner)
    if (revision or "") < newest_revision(service):
        raise Unavailable("not-migrated", f"Run `orderflow migrate {service.name}`.")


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
        _check_owner(service, connection.exec_driver_sql(f"SELECT {_OWNER}").scalar())
        current = MigrationContext.configure(connection).get_current_revision()
        if current and current >= newest_revision(service):
            return current
        config = _config(service)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
        connection.exec_driver_sql(f"COMMENT ON TABLE alembic_version IS '{service.name}'")
    return newest_revision(service)
