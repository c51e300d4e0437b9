"""Lets a revision that was stopped halfway go on from there.

Alembic records only whole revisions, but one with an `autocommit_block()` commits several times. So each write is noted
in its own transaction, and the next run of that revision passes over the writes that it finds noted.
"""

import hashlib
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from textwrap import shorten
from typing import Any

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, event

from .traffic import LOOK_EVERY_SECONDS, START_OF_TRANSACTION

Cursor = psycopg.Cursor[Any]

# The first words of the server's answers to statements that store nothing. Like reads, these run every time.
_OPENS_TRANSACTION = ("BEGIN", "START")
_STORES_NOTHING = (*_OPENS_TRANSACTION, "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE", "SET", "RESET")
_FOUND_NO_ROW = ("UPDATE 0", "DELETE 0", "INSERT 0 0")
# In place of a row count, for a statement whose result is gone: the rows that an INSERT returned, or a temporary table.
_CANNOT_PASS_OVER = -1
_TEMPORARY = re.compile(r"(?i)\bCREATE\s+TEMP")

_INVALID_INDEXES = """
    SELECT indexrelid FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE NOT indisvalid AND relkind = 'i' AND pg_has_role(relowner, 'USAGE')
"""
_BUILDS = "SELECT 1 FROM pg_stat_progress_create_index WHERE datname = current_database()"


class CannotResume(Exception):
    pass


class Progress:
    """Runs every statement of `connection`. Its table exists only until the history is complete."""

    def __init__(self, connection: Connection, table: str, report: Callable[[str], object]) -> None:
        self._driver: psycopg.Connection[Any] = connection.connection.driver_connection  # type: ignore[assignment]
        self._table, self._report = table, report
        self._driver.execute(START_OF_TRANSACTION)
        # `row_count` is null for a statement that was begun outside a transaction, and was not seen to end.
        self._driver.execute(f"""
            CREATE TABLE IF NOT EXISTS {table} (
                id bigserial PRIMARY KEY, digest text NOT NULL, row_count bigint, invalid_before oid[])
        """)
        self._done: defaultdict[str, deque[int]] = defaultdict(deque)
        self._begun: set[str] = set()
        notes = self._driver.execute(f"SELECT digest, row_count FROM {table} ORDER BY id").fetchall()
        self._driver.commit()
        for digest, row_count in notes:
            if row_count is None:
                self._begun.add(digest)
            else:
                self._done[digest].append(row_count)
        if self._begun:
            self._driver.autocommit = True
            self._drop_half_built_indexes()
            self._driver.autocommit = False
        event.listen(connection.engine, "do_execute", partial(self._run, "execute"))
        event.listen(connection.engine, "do_executemany", partial(self._run, "executemany"))
        event.listen(connection.engine, "do_execute_no_params", self._run_without_parameters)

    def end_revision(self) -> None:
        """Called in the transaction in which Alembic records the revision."""
        # Notes that it has not used are those of a revision which has since been put after it.
        unused = [*self._begun, *(digest for digest, counts in self._done.items() if counts)]
        self._driver.execute(f"DELETE FROM {self._table} WHERE digest <> ALL (%s::text[])", [unused])

    def end_history(self) -> None:
        self._driver.execute(f"DROP TABLE {self._table}")
        self._driver.commit()

    def _run_without_parameters(self, cursor: Cursor, statement: str, context: object) -> bool:
        return self._run("execute", cursor, statement, None, context)

    def _run(self, method: str, cursor: Cursor, statement: str, parameters: object, _: object) -> bool:
        digest = hashlib.sha256(repr((statement, parameters)).encode()).hexdigest()
        execute = partial(getattr(cursor, method), statement, parameters)
        if counts := self._done.get(digest):
            if counts[0] == _CANNOT_PASS_OVER:
                raise CannotResume(
                    f"An earlier run has committed a statement whose result is gone: {shorten(statement, 80)}"
                    f" Take what is done out of the revision, or undo it all and drop the table {self._table}."
                )
            if len(counts) == 1:
                self._report(f"Passed over, as an earlier run has committed it: {shorten(statement, 80)}")
            # The same row count as then, so that a loop over batches goes on to those that are left.
            cursor.execute("SELECT FROM generate_series(1, %s::bigint)", [counts.popleft()])
        elif self._driver.autocommit and self._is_between_transactions():
            self._run_in_own_transaction(cursor, execute, statement, digest)
        else:
            self._run_and_note(cursor, execute, statement, digest)
        # Tells SQLAlchemy that the statement has been run.
        return True

    def _is_between_transactions(self) -> bool:
        return self._driver.info.transaction_status == TransactionStatus.IDLE

    def _run_and_note(self, cursor: Cursor, execute: Callable[[], object], statement: str, digest: str) -> None:
        if self._is_between_transactions():
            self._driver.execute(START_OF_TRANSACTION)
        execute()
        if (row_count := self._row_count_to_note(cursor, statement)) is not None:
            self._driver.execute(f"INSERT INTO {self._table} (digest, row_count) VALUES (%s, %s)", [digest, row_count])

    def _row_count_to_note(self, cursor: Cursor, statement: str) -> int | None:
        """None for a statement that the next run must run again."""
        # A string may hold several statements.
        answers = [(each.statusmessage or "", each.description is not None) for each in cursor.results()]
        if not answers:
            # `executemany` keeps none, and is always a write.
            return max(cursor.rowcount, 0)
        cursor.set_result(0)
        if _TEMPORARY.search(statement) or any(has_rows and words.startswith("INSERT") for words, has_rows in answers):
            return _CANNOT_PASS_OVER
        # The last turn of a loop over batches runs again, for the rows that replicas have written since.
        repeatable = (*_STORES_NOTHING, *(_FOUND_NO_ROW if self._driver.autocommit else ()))
        has_stored = any(not has_rows and not words.startswith(repeatable) for words, has_rows in answers)
        return max(cursor.rowcount, 0) if has_stored else None

    def _run_in_own_transaction(
        self, cursor: Cursor, execute: Callable[[], object], statement: str, digest: str
    ) -> None:
        try:
            self._driver.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; {START_OF_TRANSACTION}")
            self._run_and_note(cursor, execute, statement, digest)
        except (errors.ActiveSqlTransaction, errors.InvalidTransactionTermination):
            self._driver.rollback()
            self._run_outside_transaction(execute, digest)
        except psycopg.Error:
            if not self._driver.closed:
                self._driver.rollback()
            raise
        else:
            if not (cursor.statusmessage or "").startswith(_OPENS_TRANSACTION):
                self._driver.commit()

    def _run_outside_transaction(self, execute: Callable[[], object], digest: str) -> None:
        """For CREATE INDEX CONCURRENTLY and its like. No query queues behind them, so they wait as long as it takes."""
        begin = f"INSERT INTO {self._table} (digest, invalid_before) VALUES (%s, ARRAY({_INVALID_INDEXES}))"
        unfinished = "digest = %s AND row_count IS NULL"
        if digest not in self._begun:
            self._driver.execute(begin, [digest])
        try:
            execute()
        except (errors.DuplicateTable, errors.UndefinedObject):
            # If an earlier run began it, the server has finished it after that run was killed.
            if digest not in self._begun:
                self._driver.execute(f"DELETE FROM {self._table} WHERE {unfinished}", [digest])
                raise
        except psycopg.Error:
            # At once, as a unique index refuses writes even while it is invalid. Failing that, the next run does it.
            with suppress(psycopg.Error):
                self._drop_half_built_indexes()
            raise
        self._begun.discard(digest)
        self._driver.execute(f"UPDATE {self._table} SET row_count = 0 WHERE {unfinished}", [digest])

    def _drop_half_built_indexes(self) -> None:
        # An index is also invalid while it is being built, perhaps still for a run that was killed.
        while self._driver.execute(_BUILDS).fetchone():
            time.sleep(LOOK_EVERY_SECONDS)
        half_built = self._driver.execute(f"""
            SELECT DISTINCT indexrelid::regclass::text FROM ({_INVALID_INDEXES}) AS invalid, {self._table}
            WHERE row_count IS NULL AND indexrelid <> ALL(invalid_before)
        """)
        for (index,) in half_built.fetchall():
            self._driver.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {index}")
