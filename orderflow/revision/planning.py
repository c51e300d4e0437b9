"""The steps that take a database to its models, each in a form that holds up no traffic and is safe to run twice."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TypeVar

from alembic.autogenerate import produce_migrations
from alembic.operations import ops
from alembic.runtime.migration import MigrationContext
from alembic_postgresql_enum.operations.add_enum_values import AddEnumValuesOp
from alembic_postgresql_enum.operations.create_enum import CreateEnumOp
from alembic_postgresql_enum.operations.drop_enum import DropEnumOp
from alembic_postgresql_enum.operations.sync_enum_values import SyncEnumValuesOp
from psycopg import sql
from sqlalchemy import Column, Connection, Enum, MetaData, PrimaryKeyConstraint, TypeDecorator

from orderflow.console import fail
from orderflow.revision import cautions, shapes
from orderflow.revision.draft import Draft
from orderflow.revision.rules import RuleChanges
from orderflow.revision.shapes import ColumnShape

Operation = TypeVar("Operation")

# In each, a type takes every value of those before it, and the code reads them as before.
_WIDENINGS = (("smallint", "integer", "bigint"), ("real", "double precision"), ("character varying", "text"))
_NOT_THE_MODELS = "SELECT relname FROM pg_class WHERE relispartition OR relname ~ '^(shared|alembic)_version'"


def plan(connection: Connection, models: MetaData, ignored: Collection[str] = (), *, allow_drop: bool = True) -> Draft:
    """It changes `models`, which are of no other use afterwards."""
    return _Planner(connection, models, ignored).run(allow_drop=allow_drop)


class _Planner:
    """Alembic finds the tables, columns and comments, its plug-in the enums, and `shapes` the rest."""

    def __init__(self, connection: Connection, models: MetaData, ignored: Collection[str]) -> None:
        self._models = models
        self._present = shapes.of_database(connection)
        self._wanted = shapes.of_models(connection, models, self._present)
        self._ignored = ignored = {*ignored, *connection.exec_driver_sql(_NOT_THE_MODELS).scalars()}
        self._tables = {table for table, _ in self._wanted.columns} - ignored

        def is_alembics(_: object, name: str, kind: str, *__: object) -> bool:
            return kind == "column" or (kind == "table" and name not in ignored)

        _name_plain_types(connection, models)
        context = MigrationContext.configure(connection, opts={"include_object": is_alembics, "compare_type": False})
        found = produce_migrations(context, models).upgrade_ops_list[0].ops
        self._found = [each for group in found for each in getattr(group, "ops", [group])]

        self._draft = Draft(context, old_tables={table for table, _ in self._present.columns})
        self._quote = self._draft.quote
        self._rules = RuleChanges(
            self._draft,
            present=[rule for rule in self._present.rules if rule.table in self._tables],
            wanted=[rule for rule in self._wanted.rules if rule.table in self._tables],
            given={str(each.name) for table in models.tables.values() for each in table.constraints | table.indexes},
        )

    def run(self, *, allow_drop: bool) -> Draft:
        dropped, added = self._only_in(self._present, self._wanted), self._only_in(self._wanted, self._present)
        if dropped and added and not allow_drop:
            fail(cautions.LIKE_A_RENAME.format(dropped=dropped, added=added))
        self._extend_enums()
        self._add_tables_and_columns()
        # A check or foreign key could be in the way of what follows. An index serves until its successor is built.
        self._rules.drop_obsolete(with_index=False)
        self._change_columns()
        self._drop_tables()
        self._rules.add_new()
        self._rules.drop_obsolete(with_index=True)
        self._drop_columns()
        self._reduce_enums()
        return self._draft

    def _only_in(self, one: shapes.Shape, other: shapes.Shape) -> str:
        columns = one.columns.keys() - other.columns.keys()
        return ", ".join(sorted(f"{table}.{name}" for table, name in columns if table not in self._ignored))

    def _each(self, kind: type[Operation]) -> Iterator[Operation]:
        return (each for each in self._found if isinstance(each, kind))

    def _extend_enums(self) -> None:
        for created in self._each(CreateEnumOp):
            self._draft.add(created)
        for enum in self._found:
            if isinstance(enum, AddEnumValuesOp | SyncEnumValuesOp):
                self._add_members(enum.name, enum.old_values, enum.new_values)

    def _add_members(self, enum: str, old: list[str], new: list[str]) -> None:
        """The plug-in's own `add_enum_value` puts a member after the one that it should precede."""
        if members := [member for member in new if member not in old]:
            self._draft.cautions.append(cautions.ADDED_MEMBERS.format(enum=enum, members=", ".join(members)))
        for member in members:
            successors = [each for each in new[new.index(member) :] if each in old]
            place = f" BEFORE {sql.quote(successors[0])}" if successors else ""
            # A member cannot be used in the transaction that adds it.
            add = f"ADD VALUE IF NOT EXISTS {sql.quote(member)}{place}"
            self._draft.add(f"ALTER TYPE {self._quote(enum)} {add}", alone=True)

    def _reduce_enums(self) -> None:
        for enum in self._each(SyncEnumValuesOp):
            enum.affected_columns = [
                replace(each, existing_server_default=self._wanted.columns[each.table_name, each.column_name].default)
                for each in enum.affected_columns
            ]
            self._draft.add(enum)
            if members := [member for member in enum.old_values if member not in enum.new_values]:
                self._draft.cautions.append(cautions.DROPPED_MEMBERS.format(enum=enum.name, members=", ".join(members)))
        for dropped in self._each(DropEnumOp):
            self._draft.add(f"DROP TYPE IF EXISTS {self._quote(dropped.name)}")

    def _add_tables_and_columns(self) -> None:
        for table in self._each(ops.CreateTableOp):
            table.columns = [each for each in table.columns if isinstance(each, Column | PrimaryKeyConstraint)]
            table.if_not_exists = True
            self._draft.add(table)
        for added in self._each(ops.AddColumnOp):
            added.if_not_exists = True
            self._draft.add(added, added.table_name)
            if not added.column.nullable and added.column.server_default is None:
                self._draft.cautions.append(cautions.REQUIRED.format(column=f"{added.table_name}.{added.column.name}"))

    def _change_columns(self) -> None:
        for (table, name), new in self._wanted.columns.items():
            if table in self._tables and (old := self._present.columns.get((table, name))):
                self._change_type_and_default(table, name, old, new)
                if new.is_required and not old.is_required:
                    self._rules.require(table, name)
                    self._draft.cautions.append(cautions.REQUIRED.format(column=f"{table}.{name}"))
                elif old.is_required and not new.is_required:
                    self._draft.alter(table, f"ALTER {self._quote(name)} DROP NOT NULL")
        for each in self._each(ops.AlterColumnOp):
            if each.modify_comment is not False:
                self._draft.add(
                    ops.AlterColumnOp(each.table_name, each.column_name, modify_comment=each.modify_comment)
                )
        for comment in (*self._each(ops.CreateTableCommentOp), *self._each(ops.DropTableCommentOp)):
            self._draft.add(comment)

    def _change_type_and_default(self, table: str, name: str, old: ColumnShape, new: ColumnShape) -> None:
        actions, column = [], f"{table}.{name}"
        is_serial = all((each.default or "").startswith("nextval(") for each in (old, new))
        has_new_default = old.default != new.default and not is_serial
        if (old.type, old.collation) != (new.type, new.collation):
            change = f"TYPE {new.type}" + (f" COLLATE {new.collation}" if new.collation else "")
            if not _is_wider(old, new):
                self._draft.cautions.append(cautions.OTHER_TYPE.format(column=column, old=old.type, new=new.type))
            if not _is_wider(old, new) and old.base_type != new.base_type and not old.is_generated:
                # A cast to the full type would cut off a value that is too long, where this fails.
                change += f" USING {self._quote(name)}{'::text' if old.is_enum else ''}::{new.base_type}"
            if old.default and not (old.is_generated or is_serial):
                actions.append("DROP DEFAULT")
                has_new_default = bool(new.default)
            actions.append(change)
            if dependents := old.dependents if old.collation == new.collation else "any index on it":
                self._draft.cautions.append(cautions.REBUILT.format(dependents=dependents, column=column, table=table))
        if old.sequence and new.sequence and old.sequence_type != new.sequence_type:
            self._draft.add(f"ALTER SEQUENCE {old.sequence} AS {new.sequence_type}", table)
        if old.is_generated and not new.is_generated:
            self._draft.alter(table, f"ALTER {self._quote(name)} DROP EXPRESSION IF EXISTS")
        if has_new_default and new.is_generated:
            actions.append(f"SET EXPRESSION AS ({self._models.tables[table].c[name].computed.sqltext})")  # type: ignore[union-attr]
            self._draft.cautions.append(cautions.NEW_EXPRESSION.format(column=column))
        elif has_new_default:
            actions.append(f"SET DEFAULT {new.default}" if new.default else "DROP DEFAULT")
        if old.default and not new.default and new.is_required:
            self._draft.cautions.append(cautions.DROPPED_DEFAULT.format(column=column))
        if actions:
            self._draft.alter(table, *(f"ALTER {self._quote(name)} {action}" for action in actions))

    def _drop_tables(self) -> None:
        for table in self._each(ops.DropTableOp):
            self._draft.add(f"DROP TABLE IF EXISTS {self._quote(table.table_name)}", table.table_name)
            self._draft.cautions.append(cautions.DROPPED_TABLE.format(table=table.table_name))

    def _drop_columns(self) -> None:
        for dropped in self._each(ops.DropColumnOp):
            table, name = dropped.table_name, dropped.column_name
            self._draft.alter(table, f"DROP IF EXISTS {self._quote(name)}")
            self._draft.cautions.append(cautions.DROPPED_COLUMN.format(column=f"{table}.{name}"))


def _is_wider(old: ColumnShape, new: ColumnShape) -> bool:
    if old.base_type != new.base_type:
        chains = (chain for chain in _WIDENINGS if {old.base_type, new.base_type} <= set(chain))
        is_later = any(chain.index(old.base_type) < chain.index(new.base_type) for chain in chains)
        return is_later or (old.base_type, new.type) == ("text", "character varying")
    # A length, or a precision and a scale. None means no limit.
    before, after = ([int(number) for number in re.findall(r"\d+", each.type)] for each in (old, new))
    return not after or (bool(before) and before[0] <= after[0] and before[1:] == after[1:])


def _name_plain_types(connection: Connection, models: MetaData) -> None:
    """A migration names the database's types, so that it outlives the classes that wrap them."""
    for table in models.tables.values():
        for column in table.columns:
            while isinstance(column.type, TypeDecorator):
                column.type = column.type.load_dialect_impl(connection.dialect)
            if isinstance(column.type, Enum):
                # Its check is added as any other is.
                column.type.create_constraint = False
