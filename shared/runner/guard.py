"""Keeps a handler or job from ending its transaction round the session, as with COMMIT in SQL."""

import re
from collections.abc import Sequence
from contextlib import suppress

from psycopg import Error as DriverError
from psycopg import IsolationLevel
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection
from sqlalchemy.util import await_only

from ..database import as_array
from ..database.engine import ConnectionState, driver_of
from ..database.watchdog import is_waiting
from .verdicts import CannotHandle

# PostgreSQL runs a held cursor at the commit, and this one fails. So nothing can commit until `end_call` closes it.
_DECLARE = "DECLARE commit_guard CURSOR WITH HOLD FOR SELECT current_setting('only its session may commit this')"
# Above READ COMMITTED, a renewal of the lease would make the record fail, for every call that lasts so long.
# This lock keeps renewals and other replicas off the rows, and still lets a job be cancelled.
# The code may have changed its role by now, so the connection's own is borrowed.
_HOLD_LEASE = """;
SELECT set_config('call.role', current_setting('role'), true); SET LOCAL role TO DEFAULT;
SELECT FROM {table} WHERE id = ANY ('{ids}'::uuid[]) FOR KEY SHARE;
SELECT set_config('role', current_setting('call.role'), true)
"""

# In a connection's info: nothing of its last call is left on it, so the pool may keep it.
IS_CLEAN = "call.is_clean"

# Spaces and plain comments, and then the first word. Any statement of a string starts at its head or after a ";".
_FIRST_WORD = re.compile(r"(?:\s|--[^\r\n]*+|/\*[^*/]*+\*/)*+(\w*)(.?)", re.DOTALL)
# These take no snapshot, so SET TRANSACTION and LOCK TABLE still come first after them. Our own statements do take one.
_BEFORE_SNAPSHOT = {"set", "lock", "show", ""}
_CANNOT_COMMIT = _BEFORE_SNAPSHOT | {"select", "insert", "update", "delete", "with"}
_SAVEPOINT = re.compile(r"(ROLLBACK TO |RELEASE |)SAVEPOINT (sa_savepoint_\d+)")


def refusal() -> CannotHandle:
    return CannotHandle("a handler or job must not commit or roll back except through its session, where that is local")


class Guard:
    """Watches one transaction. The server judges the SQL: this only tells what is plainly harmless from the rest."""

    def __init__(self, connection: Connection, table: str, ids: Sequence[str]) -> None:
        self.connection, self.driver = connection, driver_of(connection)
        self.state: ConnectionState = connection.info[ConnectionState]
        self.is_declared = False
        self._table, self._ids = table, ids
        self._is_strict = self.driver.isolation_level != IsolationLevel.READ_COMMITTED
        # A rollback to one of these undoes the declaration too.
        self._earlier_savepoints: set[str] = set()
        # psycopg sends BEGIN with the first statement. Under AUTOCOMMIT it never will.
        self._must_be_open = self.driver.autocommit
        self._is_watching, self._is_rolled_back, self._is_exposed = True, False, False

    @property
    def has_ended(self) -> bool:
        """Whether the code has ended the transaction."""
        return self._must_be_open and self.driver.pgconn.transaction_status == TransactionStatus.IDLE

    def expose(self) -> None:
        """The code can reach the driver. It may commit with that, or keep it, so no other call gets this connection."""
        self._is_exposed = True
        self._declare()

    def note_clean(self) -> None:
        self.connection.info[IS_CLEAN] = not self._is_exposed

    def _declare(self) -> None:
        """It costs a round trip, so it is left until the code has some way to commit."""
        if not self.is_declared:
            self.is_declared = True
            self.connection.exec_driver_sql(self._declaration())

    def _declaration(self) -> str:
        return _DECLARE + (_HOLD_LEASE.format(table=self._table, ids=as_array(self._ids)) if self._is_strict else "")

    def check(self, statement: str, has_parameters: bool) -> str:
        """Returns the statement to send. Nothing can stop a ROLLBACK, so nothing may be written after one."""
        if not self._is_watching:
            return statement
        self._refuse_if_ended()
        if savepoint := _SAVEPOINT.fullmatch(statement):
            if not self.is_declared:
                self._earlier_savepoints.add(savepoint[2])
            elif savepoint[1] == "ROLLBACK TO " and savepoint[2] in self._earlier_savepoints:
                statement += "; " + self._declaration()
        else:
            words = _first_words(statement)
            self._is_strict |= "set" in words and bool(re.search(r"(?i)\b(transaction_)?isolation", statement))
            if not words <= (_BEFORE_SNAPSHOT if self._is_strict else _CANNOT_COMMIT):
                self._declare()
            # The rest of a string would run on after a ROLLBACK, and commit by itself. These two statements need a
            # transaction, so they make the server undo that. Where the word is harmless, as in a comment, so are they.
            # With parameters the server takes only one statement.
            if not has_parameters and ";" in statement and re.search("(?i)rollback|abort", statement):
                statement += "\n; SAVEPOINT still_open; RELEASE still_open"
        self._must_be_open = True
        return statement

    def _refuse_if_ended(self) -> None:
        if self.has_ended or self._is_rolled_back or driver_of(self.connection) is not self.driver:
            raise refusal()

    def stand_down(self) -> None:
        """The call itself is about to commit."""
        self._refuse_if_ended()
        self._is_watching = self._must_be_open = False

    def roll_back(self) -> None:
        """Leaves the connection fit for the next call. It is thrown away if its state is not known."""
        if self._is_rolled_back or self.connection.invalidated:
            return
        is_known = not (self.has_ended or is_waiting(self.driver))
        self._is_rolled_back, self._must_be_open = True, False
        with suppress(DriverError):
            # As one string, so that a pooler sends both to the same connection.
            if is_known and await_only(self.driver.execute("ROLLBACK; SELECT pg_advisory_unlock_all()")):
                self.note_clean()
                return
        self.connection.invalidate()


def _first_words(statement: str) -> set[str]:
    """Where no word comes first, as after a nested comment, it gives the character that does."""
    starts = (_FIRST_WORD.match(piece) for piece in statement.split(";"))
    return {start[1].lower() or start[2] for start in starts if start}
