"""Keeps a handler or job from ending its transaction round the session, as with COMMIT in SQL."""

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection

from ..database.engine import driver_of
from .verdicts import CannotHandle

# PostgreSQL runs a held cursor at the commit, and this one fails. So nothing can commit until `end_call` closes it.
_DECLARE = "DECLARE commit_guard CURSOR WITH HOLD FOR SELECT current_setting('only its session may commit this')"


def refusal() -> CannotHandle:
    return CannotHandle("a handler or job must not commit or roll back except through its session, where that is local")


class Guard:
    """Watches one transaction. The server judges the SQL, so this never has to understand it."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.driver = connection, driver_of(connection)
        self.is_declared = False
        # psycopg sends BEGIN with the first statement. Under AUTOCOMMIT it never will.
        self._must_be_open = self.driver.autocommit

    @property
    def has_ended(self) -> bool:
        return self._must_be_open and self.driver.info.transaction_status == TransactionStatus.IDLE

    def declare(self) -> None:
        """It costs a round trip, so it is left until the code has some way to commit."""
        if not self.is_declared:
            self.is_declared = True
            self.connection.exec_driver_sql(_DECLARE)

    def check(self, statement: str, has_parameters: bool) -> str:
        """Returns the statement to send. Nothing can stop a ROLLBACK, so nothing may be written after one."""
        if self.has_ended or driver_of(self.connection) is not self.driver:
            raise refusal()
        # With parameters the server takes only one statement, and that cannot be a COMMIT.
        if not (has_parameters and "%" in statement):
            self.declare()
            # The rest of a string would run on after a ROLLBACK, and commit by itself. These two statements need a
            # transaction, so they make the server undo that. Where the word is harmless, as in a comment, so are they.
            if ";" in statement and ("rollback" in statement.lower() or "abort" in statement.lower()):
                statement += "\n; SAVEPOINT still_open; RELEASE still_open"
        self._must_be_open = True
        return statement
