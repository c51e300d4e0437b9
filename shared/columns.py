"""Column declarations that SQLModel's defaults get wrong for PostgreSQL."""

from typing import Any

from sqlalchemy import DateTime, Text, Uuid, sql, text
from sqlmodel import Column, Field

# Compared byte by byte: faster than a language's rules, and sorted as Python sorts.
BYTEWISE_TEXT = Text(collation="C")


def column(kind: Any, *, default_sql: str | None = None, nullable: bool = False, **field: Any) -> Any:
    server_default = text(default_sql) if default_sql else None
    primary_key = field.pop("primary_key", False)
    return Field(
        sa_column=Column(kind, nullable=nullable, server_default=server_default, primary_key=primary_key),
        **field,
    )


def moment(**options: Any) -> Any:
    return column(DateTime(timezone=True), **options)


def columns_of(table: str, own_names: str) -> Any:
    """What the console reads of one of the machinery's tables. It is in no `MetaData`, as that is the application's."""
    plain: list[Any] = list(map(sql.column, f"type subject state attempts last_error discarded_by {own_names}".split()))
    return sql.table(table, sql.column("id", Uuid), sql.column("created_at", DateTime(timezone=True)), *plain).c
