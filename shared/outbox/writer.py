"""`outbox.add`: an event becomes part of the session's transaction."""

from typing import Any, Protocol

import structlog
from sqlalchemy import event as sqlalchemy_event
from sqlalchemy.orm import SessionTransaction
from sqlmodel import Session
from sqlmodel.ext.asyncio.session import AsyncSession

from shared.database import ServiceSession, as_json, defer
from shared.events import Event
from shared.ids import new_id
from shared.telemetry import tracing
from shared.topology import EXCHANGE

log = structlog.get_logger()

# In a session's info: a function that is given the subjects of the events just committed.
ON_COMMIT = "outbox.on_commit"
_ROWS = "outbox.rows"
_SAVEPOINTS = "outbox.savepoints"

_INSERT = """
INSERT INTO outbox_messages (id, type, subject, sequence, payload, traceparent)
SELECT * FROM jsonb_to_recordset(%(rows)s::jsonb)
    AS event (id uuid, type text, subject text, sequence bigint, payload jsonb, traceparent text)
"""


class Aggregate(Protocol):
    """The row that an event is about. It must be new or locked, as its counter numbers the events."""

    event_count: int

    @property
    def subject(self) -> str: ...


def add(session: AsyncSession, aggregate: Aggregate, event: Event, *, traceparent: str | None = None) -> None:
    """Stores the event if, and only if, the session's transaction commits.

    The event joins the current trace, or that of `traceparent` in a handler that works on a batch.
    """
    if not session.in_transaction():
        raise RuntimeError("outbox.add needs the transaction that makes the change")
    aggregate.event_count += 1
    event_id = str(new_id())
    span = tracing.start("create", EXCHANGE, event_id, event.type, traceparent)
    session.info.setdefault(_ROWS, []).append(
        {
            "id": event_id,
            "type": event.type,
            "subject": aggregate.subject,
            "sequence": aggregate.event_count,
            "payload": event.model_dump(mode="json"),
            "traceparent": tracing.traceparent_of(span),
        }
    )
    span.end()


def _rows(session: Session) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = session.info.setdefault(_ROWS, [])
    return rows


@sqlalchemy_event.listens_for(ServiceSession, "before_commit")
def _insert(session: Session) -> None:
    # However many events a transaction has, they take one statement.
    if _rows(session) and not session.in_nested_transaction():
        session.flush()
        defer(session.connection(), _INSERT, rows=as_json(_rows(session)))


@sqlalchemy_event.listens_for(ServiceSession, "after_commit")
def _announce(session: Session) -> None:
    if session.in_nested_transaction():
        return
    if wake_relay := session.info.get(ON_COMMIT):
        wake_relay([row["subject"] for row in _rows(session)])
    for row in _rows(session):
        log.info(
            "event committed",
            event_id=row["id"],
            type=row["type"],
            subject=row["subject"],
            traceparent=row["traceparent"],
        )


@sqlalchemy_event.listens_for(ServiceSession, "after_transaction_create")
def _remember_savepoint(session: Session, transaction: SessionTransaction) -> None:
    if transaction.nested:
        session.info.setdefault(_SAVEPOINTS, {})[transaction] = len(_rows(session))


@sqlalchemy_event.listens_for(ServiceSession, "after_soft_rollback")
def _drop_rolled_back(session: Session, transaction: SessionTransaction) -> None:
    if transaction.nested:
        del _rows(session)[session.info[_SAVEPOINTS][transaction] :]


@sqlalchemy_event.listens_for(ServiceSession, "after_transaction_end")
def _forget(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        session.info.pop(_ROWS, None)
        session.info.pop(_SAVEPOINTS, None)
