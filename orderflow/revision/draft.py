"""A migration as it is being written: its steps, and what its reader must be told."""

import re
import textwrap
from dataclasses import dataclass
from itertools import groupby

from alembic.autogenerate import render_python_code
from alembic.operations import ops
from alembic.runtime.migration import MigrationContext


@dataclass
class Step:
    code: str
    # The table that it locks, if replicas may be using that.
    table: str | None = None
    # Whether it belongs in an `autocommit_block()`.
    is_alone: bool = False


class Draft:
    def __init__(self, context: MigrationContext, old_tables: set[str]) -> None:
        self.steps: list[Step] = []
        self.cautions: list[str] = []
        self.old_tables = old_tables
        self.quote = context.dialect.identifier_preparer.quote
        self._context = context

    def add(self, change: ops.MigrateOperation | str, table: str | None = None, *, alone: bool = False) -> None:
        if isinstance(change, str):
            code = _execute(change)
        else:
            code = render_python_code(ops.UpgradeOps([change]), migration_context=self._context)
            code = textwrap.dedent(re.sub(r"(?m)^ *# ###.*\n?", "", code)).strip()
            code = code.replace(".create(op.get_bind())", ".create(op.get_bind(), checkfirst=True)")
        self.steps.append(Step(code, table if table in self.old_tables else None, alone))

    def alter(self, table: str, *actions: str, alone: bool = False) -> None:
        self.add(f"ALTER TABLE {self.quote(table)} {', '.join(actions)}", table, alone=alone)

    def on_failure(self, statement: str) -> None:
        """Undoes what the last step was to complete."""
        step = self.steps[-1]
        step.code = f"try:\n    {step.code}\nexcept Exception:\n    {_execute(statement)}\n    raise"

    def code(self) -> str:
        # A transaction that locks two busy tables would keep one locked while it waits for the other.
        has_several_tables = len({step.table for step in self.steps} - {None}) > 1
        parts = []
        for is_alone, steps in groupby(
            self.steps, lambda step: step.is_alone or (has_several_tables and bool(step.table))
        ):
            code = "\n".join(step.code for step in steps)
            parts.append(
                f"with op.get_context().autocommit_block():\n{textwrap.indent(code, '    ')}" if is_alone else code
            )
        return "\n".join(parts)


def _execute(statement: str) -> str:
    # `op.execute` would take `:word` for a parameter.
    statement = re.sub(r"(?<![:\w]):(?=\w)", r"\\:", statement)
    # In pieces, which the formatter puts on lines of their own if they do not fit on one.
    pieces = re.findall(r"(?s).{1,90}(?= |\Z)|.{1,90}", statement)
    return f"op.execute({' '.join(map(repr, pieces))})"
