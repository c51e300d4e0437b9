"""Runs revisions. What has committed is never passed over, and never run again unless someone has said that it may."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from alembic.config import Config
from alembic.operations import Operations
from alembic.runtime.environment import EnvironmentContext
from psycopg import errors, pq, sql
from sqlalchemy import Connection, event, inspect

from ..database.errors import is_contention
from .history import SHARED, History, is_behind, lineage
from .progress import Progress
from .traffic import START_OF_TRANSACTION, Report, Stopped, tries

# `op` is one object for all threads.
_ALEMBIC = threading.Lock()
_NEEDS_NO_TRANSACTION = (errors.ActiveSqlTransaction, errors.InvalidTransactionTermination)


def run_pending(history: History, connection: Connection, report: Report, accepted: dict[str, int] | None) -> None:
    """One try. With `--again`, `accepted` keeps between tries how many commits each revision had to begin with."""
    scripts, table = history.read(), history.version_table
    if history != SHARED:
        # It adds the operations on enums to `op`. It also changes autogenerate, so an application must not get it.
        import alembic_postgresql_enum  # noqa: F401
    with connection.begin():
        # This waits for the last transaction of a run that was killed, which may yet commit.
        connection.exec_driver_sql(START_OF_TRANSACTION)
        has_table = inspect(connection).has_table(table)
        current, noted = connection.exec_driver_sql(history.standing_sql).one() if has_table else ((), None)
    if not is_behind(scripts, current, noted):
        return
    driver: psycopg.Connection[Any] = connection.connection.driver_connection  # type: ignore[assignment]
    applied, progress = lineage(scripts, current), Progress(driver, table)
    for hook, method in (("execute", "execute"), ("execute_no_params", "execute"), ("executemany", "executemany")):
        event.listen(connection.engine, f"do_{hook}", partial(_run_statement, progress, report, method))

    for script in reversed([each for each in scripts.walk_revisions() if each.revision not in applied]):
        commits = progress.begin(script)
        is_accepted = accepted is not None and accepted.setdefault(script.revision, commits) == commits
        if commits and not (is_accepted or getattr(script.module, "repeatable", False)):
            raise Stopped(
                f"Revision {script.revision} may be half done, and is not `repeatable`. Check which steps of"
                f" {script.path} have committed. Undo them, take them out, or make them safe to run twice."
                " Then `migrate --again` runs the whole file."
            )
        driver.commit()
        if commits:
            driver.autocommit = True
            progress.drop_half_built_indexes()
            driver.autocommit = False
        with _ALEMBIC, EnvironmentContext(Config(), scripts) as alembic:
            alembic.configure(connection, version_table=table)
            with Operations.context(alembic.get_context()), alembic.begin_transaction():
                script.module.upgrade()
                alembic.get_context().stamp(scripts, script.revision)
                applied.add(script.revision)
                driver.execute(f"COMMENT ON COLUMN {table}.version_num IS {sql.quote(' '.join(sorted(applied)))}")
                progress.end()
        # Alembic has no transaction to commit if the revision has called `commit()` itself.
        connection.commit()


def _run_statement(progress: Progress, report: Report, method: str, cursor: psycopg.Cursor[Any], *rest: object) -> bool:
    """In SQLAlchemy's place, which True tells it. `rest` is the statement, any parameters, and its own context."""
    driver, execute = progress.driver, partial(getattr(cursor, method), *rest[:-1])
    if driver.info.transaction_status != pq.TransactionStatus.IDLE:
        execute()
    elif not _start_transaction_with(execute, progress, report):
        _run_outside_transaction(execute, progress)
    # In an `autocommit_block()` each statement commits by itself, unless it is the revision's own BEGIN.
    elif driver.autocommit and not (cursor.statusmessage or "").startswith(("BEGIN", "START")):
        driver.commit()
    return True


def _start_transaction_with(execute: Callable[[], object], progress: Progress, report: Report) -> bool:
    """Nothing is rolled back with a transaction's first statement, so after a lock it is tried again alone.

    Returns False if PostgreSQL will not run it in a transaction.
    """
    driver = progress.driver
    for _ in tries(report):
        driver.execute(("BEGIN ISOLATION LEVEL READ COMMITTED;" if driver.autocommit else "") + START_OF_TRANSACTION)
        commits = progress.count(1)
        try:
            execute()
            break
        except psycopg.Error as error:
            if driver.closed:
                raise
            driver.rollback()
            # A text of several statements may have a COMMIT among them.
            has_committed = progress.count(0) == commits
            driver.rollback()
            if not has_committed and driver.autocommit and isinstance(error, _NEEDS_NO_TRANSACTION):
                return False
            if has_committed or not is_contention(error):
                raise
    return True


def _run_outside_transaction(execute: Callable[[], object], progress: Progress) -> None:
    """For CREATE INDEX CONCURRENTLY and its like. No query queues behind them, so they wait as long as it takes."""
    progress.count(1)
    try:
        execute()
    except psycopg.Error:
        # At once, as a unique index refuses writes even while it is invalid. Failing that, the next run does it.
        with suppress(psycopg.Error):
            if progress.drop_half_built_indexes():
                progress.count(-1)
        raise
