from datetime import datetime
from typing import Any
from uuid import UUID

from pydantic import BaseModel, Field

from shared.inbox.models import InboxState
from shared.outbox.models import OutboxState
from shared.values import Moment, Name
from shared.web.routing import RequestBody


class _Message(BaseModel):
    id: UUID
    type: str
    subject: str | None
    sequence: int | None
    attempts: int
    last_error: str | None
    payload: Any = Field(description="The event's data; null when it is larger than an event may be")
    created_at: datetime
    discarded_by: str | None


class OutboxEntry(_Message):
    state: OutboxState
    payload_bytes: int
    published_at: datetime | None
    discarded_at: datetime | None


class InboxEntry(_Message):
    state: InboxState
    event_id: str
    source: str
    next_attempt_at: datetime | None
    finished_at: datetime | None


class DeadLetter(BaseModel):
    message_id: str | None
    body: str = Field(description="The first 10,000 bytes; those that are not UTF-8 are escaped")
    body_bytes: int
    error: str = Field(description="Why the consumer cannot store it")


class Count(BaseModel):
    count: int


class Replay(RequestBody):
    since: Moment


class RetryFailed(RequestBody):
    type: Name | None = Field(default=None, examples=["invoice.paid.v1"])
    since: Moment | None = None


class SkipGaps(RequestBody):
    source: Name = Field(examples=["/invoices"])
    subject: Name | None = None
