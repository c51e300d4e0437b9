from datetime import datetime
from typing import Literal
from uuid import UUID

from sqlalchemy import BigInteger, Index, Integer, Text, Uuid, text

from ..columns import BYTEWISE_TEXT, MachineryTable, column, moment

InboxState = Literal["processed", "ignored", "waiting", "retrying", "failed", "discarded"]
UNFINISHED: tuple[InboxState, ...] = ("waiting", "retrying", "failed")


class InboxPosition(MachineryTable, table=True):
    """How far one aggregate has got. It outlives the inbox rows, so a late duplicate is still known."""

    __tablename__ = "inbox_positions"

    lane: str = column(BYTEWISE_TEXT, primary_key=True)
    source: str = column(BYTEWISE_TEXT, primary_key=True)
    applied: int = column(BigInteger, default_sql="0")
    # Events up to this sequence do not wait for predecessors: an operator skipped the gaps.
    skipped_through: int = column(BigInteger, default_sql="0")
    # A short hash of the id of each of its first events, which tells a late duplicate from a reused subject.
    fingerprints: str = column(Text, default_sql="''")


class InboxStart(MachineryTable, table=True):
    """When a service that starts "now" first bound its queue to a topic."""

    __tablename__ = "inbox_starts"

    topic: str = column(Text, primary_key=True)
    started_at: datetime = moment()


class InboxMessage(MachineryTable, table=True):
    __tablename__ = "inbox_messages"
    __table_args__ = (
        Index("inbox_by_subject", "subject", "sequence"),
        Index("inbox_by_age", "created_at", "id"),
        Index(
            "inbox_unfinished",
            "subject",
            "source",
            "sequence",
            "created_at",
            postgresql_where=text("state IN ('waiting', 'retrying', 'failed')"),
        ),
        Index(
            "inbox_by_outcome",
            "state",
            "type",
            "finished_at",
            postgresql_where=text("state IN ('processed', 'ignored', 'discarded')"),
        ),
        Index("inbox_due_by_type", "type", "next_attempt_at", postgresql_where=text("next_attempt_at IS NOT NULL")),
        Index("inbox_suspects", "type", postgresql_where=text("open_runs >= 2")),
    )

    # A hash of `source` and `event_id`, so the primary key is what makes an event unique.
    id: UUID = column(Uuid, primary_key=True)
    source: str = column(BYTEWISE_TEXT)
    event_id: str = column(Text)
    type: str = column(Text)
    subject: str | None = column(BYTEWISE_TEXT, nullable=True)
    sequence: int | None = column(BigInteger, nullable=True)
    # The sequence that must be applied first, or 0 for none. Null means the one just before.
    waits_for: int | None = column(BigInteger, nullable=True)
    # The message as it arrived. Text rather than jsonb, which refuses some valid JSON.
    body: str = column(Text)
    state: str = column(Text)
    attempts: int = column(Integer, default_sql="0")
    # Claims that came to no verdict, as when the process died. See SUSPECT in runner/claims.py.
    open_runs: int = column(Integer, default_sql="0")
    # How many calls in a row have met a locked row or lost their connection. Each lengthens the pause.
    setbacks: int = column(Integer, default_sql="0")
    last_error: str | None = column(Text, nullable=True)
    lease_token: UUID | None = column(Uuid, nullable=True)
    # The end of its pause or of its lease. Null while it waits for an earlier message, or for an operator.
    next_attempt_at: datetime | None = moment(nullable=True)
    created_at: datetime = moment(default_sql="clock_timestamp()")
    finished_at: datetime | None = moment(nullable=True)
    # When an operator last retried it. The rows of one retry in bulk have the same time.
    retried_at: datetime | None = moment(nullable=True)
    discarded_by: str | None = column(Text, nullable=True)
