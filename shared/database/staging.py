"""Rows that belong to a session's transaction: events, jobs and inbox messages. It works on any SQLAlchemy session.

An async caller cannot write from a plain function, so its rows wait here until the commit, and then take one
statement. They follow each savepoint and rollback as the session's own objects do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from .sql import connection_of

AnySession = Session | AsyncSession | scoped_session[Any] | async_scoped_session[Any]
Row = dict[str, Any]

_STAGE = "staging.stage"
_HAS_COMMITTED = "staging.has_committed"


class CannotStore(ValueError):
    """`outbox.add`, `jobs.add` or `inbox.add` was given something that could not be handled as it was meant."""


class Kind(NamedTuple):
    # Writes the rows, with whatever driver the connection has.
    store: Callable[[Connection, list[Row]], None]
    # Called after the commit, with the rows.
    announce: Callable[[list[Row]], None]


class _Staged(NamedTuple):
    kind: Kind
    row: Row
    undo: Callable[[], None] | None


@dataclass
class _Stage:
    rows: list[_Staged] = field(default_factory=list)
    sent: int = 0
    is_committing: bool = False
    # How many rows there were, and how many had been sent, when each open savepoint began.
    savepoints: dict[SessionTransaction | None, tuple[int, int]] = field(default_factory=dict)

    def go_back_to(self, count: int, sent: int) -> None:
        self.sent = sent
        while len(self.rows) > count:
            if undo := self.rows.pop().undo:
                undo()


def add(given: AnySession, kind: Kind, row: Row, undo: Callable[[], None] | None = None) -> None:
    """Stores the row if, and only if, the transaction commits. Otherwise `undo` is called."""
    unscoped = given() if callable(given) else given
    session = unscoped.sync_session if isinstance(unscoped, AsyncSession) else unscoped
    if not session.in_transaction():
        # As `session.add` would. A subclass's own `begin` may mean something else.
        Session.begin(session)
    stage = session.info.get(_STAGE) or session.info.setdefault(_STAGE, _Stage())
    stage.rows.append(_Staged(kind, row, undo))
    if stage.is_committing or session is unscoped:
        send(session)
    elif isinstance(bind := session.bind, Connection) and stage.sent == len(stage.rows) - 1:
        event.listen(bind, "commit", partial(_send_before_outer_commit, stage, bind.get_transaction()), once=True)


def has_just_committed(given: AnySession) -> bool:
    """Whether the session has committed a transaction, and has not begun another."""
    return _HAS_COMMITTED in given.info and not (given() if callable(given) else given).in_transaction()


def has_rows(session: Session) -> bool:
    return bool((stage := session.info.get(_STAGE)) and stage.rows)


def send(session: Session) -> None:
    if (stage := session.info.get(_STAGE)) and stage.sent < len(stage.rows):
        _send(stage, connection_of(session))


def _send(stage: _Stage, connection: Connection) -> None:
    for kind, rows in _by_kind(stage.rows[stage.sent :]).items():
        kind.store(connection, rows)
    stage.sent = len(stage.rows)


def _send_before_outer_commit(stage: _Stage, outer: object, connection: Connection) -> None:
    """The caller owns the connection, and may commit it without telling the session."""
    if connection.get_transaction() is outer:
        _send(stage, connection)


def _by_kind(staged: list[_Staged]) -> dict[Kind, list[Row]]:
    rows: dict[Kind, list[Row]] = {}
    for each in staged:
        rows.setdefault(each.kind, []).append(each.row)
    return rows


@event.listens_for(Session, "before_commit")
def _send_before_commit(session: Session) -> None:
    stage = session.info.setdefault(_STAGE, _Stage())
    if stage.sent < len(stage.rows):
        # The session's own rows go first, so that a conflict among those is the error that the caller sees.
        session.flush()
        send(session)
    # Other hooks run after this one, and what they add must be sent at once.
    stage.is_committing = True


@event.listens_for(Session, "after_commit")
def _announce(session: Session) -> None:
    # SQLAlchemy calls this hook for a savepoint too.
    if not session.in_nested_transaction():
        session.info[_HAS_COMMITTED] = True
        for kind, rows in _by_kind(session.info.pop(_STAGE, _Stage()).rows).items():
            kind.announce(rows)


@event.listens_for(Session, "after_transaction_create")
def _note_savepoint(session: Session, transaction: SessionTransaction) -> None:
    if transaction.nested and (stage := session.info.get(_STAGE)):
        stage.savepoints[transaction] = len(stage.rows), stage.sent


@event.listens_for(Session, "after_rollback")
def _undo_rolled_back(session: Session) -> None:
    if stage := session.info.get(_STAGE):
        stage.go_back_to(*stage.savepoints.get(session.get_nested_transaction(), (0, 0)))


@event.listens_for(Session, "after_transaction_end")
def _forget_transaction(session: Session, transaction: SessionTransaction) -> None:
    if not (stage := session.info.get(_STAGE)):
        return
    if transaction.nested:
        stage.savepoints.pop(transaction, None)
        stage.is_committing = False
    elif transaction.parent is None:
        del session.info[_STAGE]
        if not _leaves_commit_to_caller(session):
            stage.go_back_to(0, 0)


def _leaves_commit_to_caller(session: Session) -> bool:
    """Whether closing the session leaves its writes in a transaction of the caller's own connection."""
    bind, mode = session.bind, session.join_transaction_mode
    if not isinstance(bind, Connection) or not bind.in_transaction():
        return False
    return mode == "rollback_only" or (mode == "conditional_savepoint" and not bind.in_nested_transaction())
