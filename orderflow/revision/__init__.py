"""`orderflow revision`: a migration for the difference between a service's models and its history."""

import re
import textwrap
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import MetaData
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import SQLModel

from orderflow.console import fail, out
from orderflow.revision import cautions
from orderflow.revision.planning import plan
from orderflow.scaffold import tidy
from shared.migrations import TABLES, schema
from shared.telemetry.errors import describe
from shared.testing.postgres import query
from shared.testing.servers import throwaway
from shared.topology import Service

MAX_MESSAGE_LENGTH = 100

# A table that is rewritten gets a new file.
_TABLE_FILES = "SELECT relname, relfilenode FROM pg_class WHERE relkind = 'r'"

# `tidy` takes out the imports that are not used.
_FILE = '''"""{message}"""

import sqlalchemy as sa
from alembic import op
from alembic_postgresql_enum import ColumnType, TableReference
from alembic_postgresql_enum.sql_commands.indexes import TableIndex
from sqlalchemy.dialects import postgresql

revision = "{revision}"
down_revision = {previous}
# Every step is safe to run twice, so `migrate` starts it again by itself. Take this out if you add one that is not.
repeatable = True


def upgrade() -> None:
{operations}
'''


def write(service: Service, message: str, *, allow_drop: bool) -> None:
    message = " ".join(message.split())
    if not (0 < len(message) <= MAX_MESSAGE_LENGTH and message.isprintable()):
        fail(f"the message must be 1 to {MAX_MESSAGE_LENGTH} printable characters", code=2)
    try:
        models = models_of(service.package)
    except Exception as error:
        fail(f"{service.package} cannot be imported. {describe(error)}")
    with throwaway(broker=False) as servers:
        servers.postgres.ensure_database(service.name, owner=service.name)
        write_with(servers.database_url(service), service, models, message, allow_drop=allow_drop)


def models_of(package: str) -> MetaData:
    """All models share one registry, so a process can do this for one service only."""
    for module in filter(find_spec, (f"{package}.models", f"{package}.main")):
        import_module(module)
    return SQLModel.metadata


def write_with(url: str, service: Service, models: MetaData, message: str, *, allow_drop: bool = False) -> None:
    """Tries the history, and then the new migration, on the empty database at `url`."""
    _migrate(service, url, "the history")
    try:
        with schema.connect(url) as connection:
            draft = plan(connection, models, TABLES, allow_drop=allow_drop)
    except SQLAlchemyError as error:
        fail(f"PostgreSQL cannot make the tables of these models, so nothing was written. {describe(error)}")
    if not draft.steps:
        return out.print(f"The models of {service.name} agree with its history, so nothing was written.")
    files_before = set(query(url, _TABLE_FILES))
    for caution in draft.cautions:
        out.print(f"{caution}\n", style="bold")
    path = _save(service, message, draft.code())
    try:
        _migrate(service, url, "the new migration")
    except BaseException:
        path.unlink()
        raise
    for table in sorted({table for table, _ in set(query(url, _TABLE_FILES)) - files_before} & draft.old_tables):
        out.print(f"{cautions.LOCKED.format(table=table)}\n", style="bold")
    return out.print(f"Wrote {path}")


def _migrate(service: Service, url: str, what: str) -> None:
    try:
        schema.migrate(service, url)
    except Exception as error:
        fail(f"{what} of {service.name} fails on an empty database, so nothing was written. {describe(error)}")


def _save(service: Service, message: str, operations: str) -> Path:
    history = schema.history_of(service)
    scripts = history.read()
    known, heads = [script.revision for script in scripts.walk_revisions()], sorted(scripts.get_heads())
    # A history may also have Alembic's own ids, which are 12 characters long and now and then all digits.
    numbers = [int(each) for each in known if re.fullmatch(r"[0-9]{1,11}", each)]
    revision = f"{max([len(known), *numbers]) + 1:04}"
    words = "_".join(re.findall(r"[a-z0-9]+", message.lower())[:6]) or "change"
    text = _FILE.format(
        message=message.replace("\\", "\\\\").replace('"', r"\""),
        revision=revision,
        # Following all the heads merges them.
        previous=repr(heads[0] if len(heads) == 1 else tuple(heads)),
        operations=textwrap.indent(operations, "    "),
    )
    path = Path(history.folder, f"{revision}_{words}.py")
    path.write_text(text, encoding="utf-8")
    tidy(path.parent, [path])
    return path
