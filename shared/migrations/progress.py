"""Whether a revision is half done.

Alembic records only whole revisions, but one with an `autocommit_block()` commits several times. So each transaction of
a revision counts itself in a table, which exists only while some revision is unfinished.
"""

import time
from pathlib import Path
from typing import Any

import psycopg
from alembic.script import Script

from .traffic import LOOK_EVERY_SECONDS

_COLUMNS = "revision text PRIMARY KEY, commits bigint NOT NULL, invalid_before oid[] NOT NULL"
_INVALID_INDEXES = """ARRAY(SELECT oid FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE NOT indisvalid AND relkind = 'i' AND pg_has_role(relowner, 'USAGE'))"""
# Those that are under way, and those that still wait for their table.
_BUILDS = """SELECT FROM pg_database WHERE datname = current_database() AND oid IN (
    SELECT datid FROM pg_stat_progress_create_index
    UNION SELECT database FROM pg_locks WHERE mode = 'ShareUpdateExclusiveLock' AND NOT granted)"""


class Progress:
    """Of one revision at a time, from `begin` to `end`."""

    def __init__(self, driver: psycopg.Connection[Any], version_table: str) -> None:
        self.driver, self._table, self._old_table = driver, f"{version_table}_unfinished", f"{version_table}_progress"

    def begin(self, script: Script) -> int:
        """Returns how many transactions of this revision earlier runs have committed."""
        self._revision, execute = script.revision, self.driver.execute
        execute(f"CREATE TABLE IF NOT EXISTS {self._table} ({_COLUMNS})")
        # Format 3 left this table when it stopped, in the revision that is next. It noted most writes there, not all.
        if execute(f"SELECT WHERE to_regclass('{self._old_table}') IS NOT NULL").rowcount:
            if execute(f"TABLE {self._old_table}").rowcount or b"commit" in Path(script.path).read_bytes().lower():
                self.count(1)
            execute(f"""UPDATE {self._table} SET invalid_before = noted.invalid_before
                FROM {self._old_table} AS noted WHERE row_count IS NULL; DROP TABLE {self._old_table}""")
        return self.count(0)

    def count(self, change: int) -> int:
        """Adds to the number of its commits, in the transaction that is open, and returns the sum."""
        add = f"""INSERT INTO {self._table} AS known VALUES (%s, %s, {_INVALID_INDEXES})
            ON CONFLICT (revision) DO UPDATE SET commits = known.commits + excluded.commits RETURNING commits"""
        return int(self.driver.execute(add, [self._revision, change]).fetchall()[0][0])

    def end(self) -> None:
        """Called in the transaction that records the revision."""
        self.driver.execute(f"DELETE FROM {self._table} WHERE revision = %s", [self._revision])
        if not self.driver.execute(f"TABLE {self._table}").rowcount:
            self.driver.execute(f"DROP TABLE {self._table}")

    def drop_half_built_indexes(self) -> bool:
        """A concurrent build that fails leaves an invalid index, which `IF NOT EXISTS` would take for a whole one."""
        # An index is also invalid while it is being built, perhaps still for a run that was killed.
        while self.driver.execute(_BUILDS).rowcount:
            time.sleep(LOOK_EVERY_SECONDS)
        half_built = f"""SELECT invalid::regclass::text FROM {self._table}, unnest({_INVALID_INDEXES}) AS invalid
            WHERE revision = %s AND invalid <> ALL(invalid_before)"""
        for (index,) in (indexes := self.driver.execute(half_built, [self._revision]).fetchall()):
            self.driver.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {index}")
        return bool(indexes)
