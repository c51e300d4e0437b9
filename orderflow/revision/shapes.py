"""A database's columns, constraints and indexes in PostgreSQL's own words, so that two can be compared as text.

Alembic compares a check by its name alone and an index without its condition, and it evaluates defaults, which fails
for json. So the models are built in a transaction that is rolled back, and read just as the history's tables are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo
from sqlalchemy import Column, Connection, DefaultClause, MetaData, Text, cast, func, inspect, literal, select
from sqlmodel import SQLModel

_TABLES = "SELECT oid FROM pg_class WHERE relnamespace = current_schema()::regnamespace AND relkind IN ('r', 'p')"

_COLUMNS = f"""
    SELECT relname, attname, format_type(atttypid, atttypmod), format_type(atttypid, -1),
        nullif(attcollation, typcollation)::regcollation::text, attnotnull, pg_get_expr(adbin, adrelid, true),
        attgenerated <> '', typtype = 'e', seqrelid::regclass::text, seqtypid::regtype::text,
        (SELECT string_agg(DISTINCT pg_describe_object(classid, objid, 0), ', ') FROM pg_depend
            LEFT JOIN pg_index ON indexrelid = objid LEFT JOIN pg_constraint ON pg_constraint.oid = objid
            WHERE (refobjid, refobjsubid) = (attrelid, attnum)
                AND (contype = 'c' OR indexprs IS NOT NULL OR indpred IS NOT NULL))
    FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid JOIN pg_type ON pg_type.oid = atttypid
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        LEFT JOIN pg_sequence ON seqrelid = pg_get_serial_sequence(attrelid::regclass::text, attname)::regclass
    WHERE attrelid IN ({_TABLES}) AND attnum > 0 AND NOT attisdropped ORDER BY relname, attnum
"""

# An index's definition is taken from "ON" onwards, so that it does not hold the name.
_RULES = f"""
    WITH indexes AS (
        SELECT indexrelid, indrelid, relname AS name, indisunique,
            substring(pg_get_indexdef(indexrelid, 0, true) FROM ' (ON .*)') AS body
        FROM pg_index JOIN pg_class ON oid = indexrelid)
    SELECT relname, conname,
        CASE contype WHEN 'c' THEN 'CHECK' WHEN 'f' THEN 'FOREIGN KEY' WHEN 'p' THEN 'PRIMARY KEY'
            WHEN 'u' THEN 'UNIQUE' ELSE 'EXCLUDE' END,
        pg_get_constraintdef(pg_constraint.oid, true), body
    FROM pg_constraint JOIN pg_class ON pg_class.oid = conrelid
        LEFT JOIN indexes ON indexrelid = conindid AND contype <> 'f'
    WHERE conrelid IN ({_TABLES}) AND contype IN ('c', 'f', 'p', 'u', 'x')
    UNION ALL
    SELECT relname, name, CASE WHEN indisunique THEN 'UNIQUE INDEX' ELSE 'INDEX' END, body, body
    FROM indexes JOIN pg_class ON oid = indrelid
    WHERE indrelid IN ({_TABLES}) AND indexrelid NOT IN (SELECT conindid FROM pg_constraint WHERE contype <> 'f')
    ORDER BY 1, 2
"""

# A Python default of any other type, such as a time, may differ from one import to the next.
_CONSTANT = (bool, int, float, Decimal, str, Enum, list, dict)


class ColumnShape(NamedTuple):
    type: str
    # Without its length or precision.
    base_type: str
    collation: str | None
    is_required: bool
    # Of a generated column, its expression.
    default: str | None
    is_generated: bool
    is_enum: bool
    sequence: str | None
    sequence_type: str | None
    # The checks and indexes that read every row anew when its type changes, even if the table is not rewritten.
    dependents: str | None


class Rule(NamedTuple):
    """A constraint or an index."""

    table: str
    name: str
    kind: str
    definition: str
    index_body: str | None

    @property
    def meaning(self) -> tuple[str, str, str]:
        return self.table, self.kind, self.definition

    @property
    def is_index(self) -> bool:
        return self.kind.endswith("INDEX")


@dataclass
class Shape:
    # By table and column.
    columns: dict[tuple[str, str], ColumnShape]
    rules: list[Rule]


def of_database(connection: Connection) -> Shape:
    quote = connection.dialect.identifier_preparer.quote
    with connection.begin_nested() as trial:
        # PostgreSQL words a list of values in another way once it has read its own wording. After that it stays.
        for rule in (Rule(*row) for row in _run(connection, _RULES) if "ARRAY" in row[3]):
            name, table = quote(rule.name), quote(rule.table)
            if rule.is_index:
                _run(connection, f"DROP INDEX {name}; CREATE {rule.kind} {name} {rule.definition}")
            else:
                _run(connection, f"ALTER TABLE {table} DROP CONSTRAINT {name}, ADD CONSTRAINT {name} {rule.definition}")
        columns = {(table, name): ColumnShape(*rest) for table, name, *rest in _run(connection, _COLUMNS)}
        rules = [Rule(*row) for row in _run(connection, _RULES)]
        trial.rollback()
    return Shape(columns, rules)


def of_models(connection: Connection, models: MetaData, present: Shape) -> Shape:
    """Also gives the columns of `models` the server defaults that stand for their Python defaults."""
    quote = connection.dialect.identifier_preparer.quote
    with connection.begin_nested() as trial:
        # What else the history has made stays, as the models may use its extensions and functions.
        for table in {table for table, _ in present.columns}:
            _run(connection, f"DROP TABLE IF EXISTS {quote(table)} CASCADE")
        for (enum,) in _run(connection, "SELECT DISTINCT enumtypid::regtype::text FROM pg_enum"):
            _run(connection, f"DROP TYPE {enum} CASCADE")
        models.create_all(connection)
        for column, value in _python_defaults(models):
            existing = present.columns.get((column.table.name, column.name))
            # A new column needs it, for the rows that are there and those that older replicas insert.
            if isinstance(value, _CONSTANT) and (existing is None or existing.default):
                as_text = connection.scalar(select(cast(cast(literal(value, column.type), column.type), Text)))
                column.server_default = DefaultClause(str(as_text))
                default = connection.scalar(select(func.quote_literal(cast(as_text, Text))))
            elif existing and existing.default:
                default = existing.default
            else:
                continue
            _run(connection, f"ALTER TABLE {quote(column.table.name)} ALTER {quote(column.name)} SET DEFAULT {default}")
        shape = of_database(connection)
        trial.rollback()
    return shape


def _python_defaults(models: MetaData) -> Iterator[tuple[Column[Any], object]]:
    """The columns that have a default in Python alone, each with its value or with what makes one."""
    fields = dict(_fields(SQLModel))
    for table in models.tables.values():
        for column in table.columns:
            value = getattr(column.default, "arg", None)
            if (field := fields.get(column)) and not field.is_required():
                factory = field.default_factory
                declared = field.get_default(call_default_factory=True) if factory in (None, list, dict) else factory
                value = value if declared is None else declared
            if value is not None and column.server_default is None and not column.primary_key:
                yield column, value


def _fields(model: type[SQLModel]) -> Iterator[tuple[Column[Any], FieldInfo]]:
    if mapper := inspect(model, raiseerr=False):
        yield from ((mapper.columns[name], each) for name, each in model.model_fields.items() if name in mapper.columns)
    for subclass in model.__subclasses__():
        yield from _fields(subclass)


def _run(connection: Connection, statement: str) -> list[Any]:
    result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    return list(result) if result.returns_rows else []
