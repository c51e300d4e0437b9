"""Whether a session holds changes that closing it would lose."""

from psycopg.pq import TransactionStatus
from sqlalchemy.orm import Session

from . import staging
from .engine import connections_in_use, driver_of

# A transaction also gets an id when it only locks rows. But only one that writes holds this lock on a table.
_HOLDS_WRITE_LOCK = """
SELECT EXISTS (
    SELECT FROM pg_locks JOIN pg_class ON pg_class.oid = relation
    WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock' AND relkind = 'r' AND relpersistence <> 't')
"""


def has_uncommitted_changes(session: Session) -> bool:
    """Those in memory, and those that have been sent, by whatever means."""
    if session.new or session.deleted or any(map(session.is_modified, session.dirty)) or staging.has_rows(session):
        return True
    return any(
        driver_of(connection).info.transaction_status == TransactionStatus.INTRANS
        and connection.exec_driver_sql("SELECT pg_current_xact_id_if_assigned() IS NOT NULL").scalar()
        and connection.exec_driver_sql(_HOLDS_WRITE_LOCK).scalar()
        for connection in (connections_in_use(session) if session.is_active else ())
    )
