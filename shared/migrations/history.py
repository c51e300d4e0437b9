"""An Alembic history, and where a database stands in it. A revision's id says nothing about its place."""

import warnings
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from alembic.script import ScriptDirectory
from alembic.util import CommandError

from ..refusals import Unavailable
from ..topology import Service


class History(NamedTuple):
    folder: str
    version_table: str

    def read(self) -> ScriptDirectory:
        scripts = ScriptDirectory(Path(__file__).parent, version_locations=[self.folder])
        with warnings.catch_warnings():
            # Of an id that is used twice Alembic only warns, and then leaves one of the two files out.
            warnings.filterwarnings("error", "Revision ")
            try:
                heads = scripts.get_heads()
            except UserWarning as warning:
                raise CommandError(str(warning)) from None
        if not heads:
            raise CommandError(f"{self.folder} has no revision")
        return scripts

    @property
    def standing_sql(self) -> str:
        """Reads the last two arguments of `is_behind`."""
        table = self.version_table
        return f"SELECT ARRAY(SELECT version_num FROM {table} ORDER BY 1), col_description('{table}'::regclass, 1)"


SHARED = History(str(Path(__file__).parent / "versions"), "shared_version")


def history_of(service: Service) -> History:
    return History(str(service.migrations or files("migrations") / service.name), "alembic_version")


def histories_of(service: Service) -> tuple[History, ...]:
    """A service with no package is part of an application, whose history is not ours to run or to check."""
    return (SHARED, history_of(service)) if service.package or service.migrations else (SHARED,)


def lineage(scripts: ScriptDirectory, revisions: Collection[str]) -> set[str]:
    """These revisions and all before them."""
    return {script.revision for script in scripts.iterate_revisions(tuple(revisions), "base")}


def is_behind(scripts: ScriptDirectory, current: Collection[str], noted_lineage: str | None) -> bool:
    """Whether a database at the `current` revisions lacks any of `scripts`.

    A revision that is not among them comes from another release. Its lineage, which `migrate` notes in a comment on
    the version table's column, tells whether that release is a later one or went another way.
    """
    known = {script.revision for script in scripts.walk_revisions()}
    if not (unknown := set(current) - known):
        return not current or lineage(scripts, current) != known
    applied = set((noted_lineage or "").split())
    if unknown <= applied and (lacking := set(scripts.get_heads()) - applied):
        found = f"The database has revision {min(unknown)}, which this release lacks, but not {min(lacking)}."
        raise Unavailable("not-migrated", f"{found} Put the file of {min(unknown)} back into the history.")
    return False
