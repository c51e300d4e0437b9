"""Column declarations that SQLModel's defaults get wrong for PostgreSQL."""

from typing import Any

from sqlalchemy import Computed, DateTime, Text, text
from sqlalchemy.orm import registry
from sqlmodel import Column, Field, SQLModel

# Compared byte by byte: faster than a language's rules, and sorted as Python sorts.
BYTEWISE_TEXT = Text(collation="C")


class MachineryTable(SQLModel, registry=registry()):
    """The base of the tables of `shared`. They stay out of `SQLModel.metadata`, which is the application's."""


def column(kind: Any, *, default_sql: str | None = None, nullable: bool = False, **field: Any) -> Any:
    server_default = text(default_sql) if default_sql else None
    primary_key = field.pop("primary_key", False)
    return Field(
        sa_column=Column(kind, nullable=nullable, server_default=server_default, primary_key=primary_key),
        **field,
    )


def moment(**options: Any) -> Any:
    return column(DateTime(timezone=True), **options)


def generated(kind: Any, expression: str) -> Any:
    return Field(sa_column=Column(kind, Computed(expression, persisted=True), nullable=False))
