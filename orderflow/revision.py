"""`orderflow revision`: a migration for the difference between a service's models and its history."""

import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from alembic.autogenerate import produce_migrations, render_python_code
from alembic.operations.ops import UpgradeOps
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection, TypeDecorator, inspect
from sqlmodel import SQLModel

from orderflow.console import fail, out
from orderflow.scaffold import tidy
from shared.migrations import schema
from shared.telemetry.errors import describe
from shared.testing.servers import throwaway
from shared.topology import Service

MAX_MESSAGE_LENGTH = 100

_FILE = '''"""{message}"""

{imports}

revision = "{revision}"
down_revision = "{previous}"


def upgrade() -> None:
    {operations}
'''


def write(service: Service, message: str) -> None:
    message = " ".join(message.split())
    if not (0 < len(message) <= MAX_MESSAGE_LENGTH and message.isprintable()):
        fail(f"the message must be 1 to {MAX_MESSAGE_LENGTH} printable characters", code=2)
    try:
        # The models share one registry, so this process imports no other service.
        for module in filter(find_spec, (f"{service.package}.models", f"{service.package}.main")):
            import_module(module)
    except Exception as error:
        fail(f"{service.package} cannot be imported. {describe(error)}")
    with throwaway(broker=False) as servers:
        servers.postgres.ensure_database(service.name, owner=service.name)
        url = servers.database_url(service)
        with schema.only_migration(service, url) as connection:
            schema.upgrade(schema.SHARED, url, connection, out.print)
            not_its_own = set(inspect(connection).get_table_names())
        previous = _migrate(service, url, "the history")
        with schema.connect(url) as connection:
            operations = _operations(connection, not_its_own)
        if not operations:
            return out.print(f"The models of {service.name} agree with its history, so nothing was written.")
        path = _save(service, previous, message, operations)
        try:
            _migrate(service, url, "the new migration")
        except BaseException:
            path.unlink()
            raise
    out.print(f"Wrote {path}")
    if re.search(r"op\.drop_(table|column)", operations):
        return out.print("It drops data, and a rename looks like a drop. Read it before you run it.", style="bold")
    return None


def _migrate(service: Service, url: str, what: str) -> str:
    try:
        return schema.migrate(service, url)
    except Exception as error:
        fail(f"{what} of {service.name} fails on an empty database, so nothing was written. {describe(error)}")


def _operations(connection: Connection, not_its_own: set[str]) -> str:
    for table in SQLModel.metadata.tables.values():
        for column in table.columns:
            # A migration names the database's types, so that it outlives the classes that wrap them.
            while isinstance(column.type, TypeDecorator):
                column.type = column.type.load_dialect_impl(connection.dialect)

    def is_its_own(_: object, name: str, kind: str, *__: object) -> bool:
        return kind != "table" or name not in not_its_own

    context = MigrationContext.configure(connection, opts={"include_object": is_its_own})
    changes = produce_migrations(context, SQLModel.metadata).upgrade_ops or UpgradeOps([])
    if changes.is_empty():
        return ""
    return re.sub(r"(?m)^ *# ###.*\n?", "", render_python_code(changes, migration_context=context)).strip()


def _save(service: Service, previous: str, message: str, operations: str) -> Path:
    revision = f"{int(previous) + 1:04}"
    words = "_".join(re.findall(r"[a-z0-9]+", message.lower())[:6]) or "change"
    needed = {
        "sa.": "import sqlalchemy as sa",
        "op.": "from alembic import op",
        "postgresql.": "from sqlalchemy.dialects import postgresql",
    }
    text = _FILE.format(
        message=message.replace("\\", "\\\\").replace('"', r"\""),
        imports="\n".join(line for prefix, line in needed.items() if prefix in operations),
        revision=revision,
        previous=previous,
        operations=operations,
    )
    path = Path(schema.history_of(service).folder, f"{revision}_{words}.py")
    path.write_text(text, encoding="utf-8")
    tidy(path.parent, [path])
    return path
