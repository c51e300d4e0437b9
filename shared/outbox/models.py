from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from sqlalchemy import BigInteger, CheckConstraint, Index, Integer, Text, Uuid, text
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from ..columns import BYTEWISE_TEXT, MachineryTable, column, generated, moment

OutboxState = Literal["pending", "published", "failed", "discarded"]


def lane_of(event_id: object, subject: str, sequence: object) -> str:
    """The value of the `lane` column."""
    return f"#{event_id}" if sequence is None else subject


class OutboxMessage(MachineryTable, table=True):
    __tablename__ = "outbox_messages"
    __table_args__ = (
        CheckConstraint("sequence > 0", name="outbox_sequence_starts_at_one"),
        Index("outbox_by_subject", "subject", "sequence", unique=True),
        Index("outbox_by_age", "created_at", "id"),
        Index("outbox_discarded", "created_at", "id", postgresql_where=text("state = 'discarded'")),
        Index(
            "outbox_unpublished",
            "lane",
            "sequence",
            postgresql_include=["state", "created_at"],
            postgresql_where=text("state IN ('pending', 'failed')"),
        ),
    )

    id: UUID = column(Uuid, primary_key=True)
    type: str = column(Text)
    subject: str = column(BYTEWISE_TEXT)
    sequence: int | None = column(BigInteger, nullable=True)
    payload: Any = column(JSONB)
    traceparent: str | None = column(Text, nullable=True)
    origin: Any = column(JSONB, nullable=True)
    created_at: datetime = moment(default_sql="clock_timestamp()")

    # No relay may claim the row before this: it is the end of a lease, or of a back-off.
    available_at: datetime = moment(default_sql="now()")
    lease_token: UUID | None = column(Uuid, nullable=True)
    # Times the broker refused it. They lengthen the back-off and never run out.
    attempts: int = column(Integer, default_sql="0")
    # Times an operator sent it again. A confirm from before a replay must not mark the row.
    replays: int = column(Integer, default_sql="0")
    last_error: str | None = column(Text, nullable=True)

    # These are null until the first replay. `published_at` is then that of the latest sending.
    first_published_at: datetime | None = moment(nullable=True)
    replayed_at: datetime | None = moment(nullable=True)
    # The queues that the replay is for, or null for all.
    replay_to: list[str] | None = column(ARRAY(Text), nullable=True)
    # Kept equal to `replays` and never read. Replicas of the previous release ignore `replay_to` unless it is.
    replay_to_number: int | None = column(Integer, nullable=True)

    published_at: datetime | None = moment(nullable=True)
    failed_at: datetime | None = moment(nullable=True)
    discarded_at: datetime | None = moment(nullable=True)
    discarded_by: str | None = column(Text, nullable=True)

    state: str = generated(
        Text,
        "CASE WHEN published_at IS NOT NULL THEN 'published' WHEN discarded_at IS NOT NULL THEN 'discarded'"
        " WHEN failed_at IS NOT NULL THEN 'failed' ELSE 'pending' END",
    )
    # Rows in one lane go out one at a time, in order. An event with no sequence has a lane to itself.
    lane: str = generated(BYTEWISE_TEXT, "CASE WHEN sequence IS NULL THEN '#' || id::text ELSE subject END")
    payload_bytes: int = generated(Integer, "octet_length(payload::text)")


class OutboxPosition(MachineryTable, table=True):
    """An aggregate's last event on one topic among those that retention has removed."""

    __tablename__ = "outbox_positions"

    subject: str = column(BYTEWISE_TEXT, primary_key=True)
    topic: str = column(BYTEWISE_TEXT, primary_key=True)
    sequence: int = column(BigInteger)
    created_at: datetime = moment()
