from datetime import datetime
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, BaseModel, Field, model_validator

from ..inbox.models import InboxState
from ..jobs.models import JobState
from ..outbox.models import OutboxState
from ..runner.choice import Choice
from ..values import Moment, Name, Text
from ..web.paging import Page
from ..web.routing import RequestBody

Box = Literal["outbox", "inbox", "jobs"]
Reason = Literal[
    "failed", "retrying", "gap", "behind", "paused", "held", "left", "limited", "due", "running", "scheduled"
]
TypeName = Annotated[Name, AfterValidator(str.strip), Field(examples=["invoice.paid.v1"])]


class OriginEntry(BaseModel):
    actor: str | None = Field(default=None, description="The token subject that began the chain")
    correlation_id: str | None = None
    causation_id: str | None = Field(default=None, description="The event or job whose code added this")
    baggage: dict[str, str] = Field(default={}, description="Empty without the scope `ops`")


class Entry(BaseModel):
    id: UUID
    type: str
    subject: str | None
    origin: OriginEntry | None
    reason: Reason | None = Field(description="Why it is not finished. Null once it is")
    until: datetime | None = Field(description="When that wait ends by itself")
    is_failing: bool = Field(description="Whether it is unfinished, and its last attempt failed")
    attempts: int
    cause: str | None = Field(description="The last error, with a # for each id or number")
    last_error: str | None = Field(description="Null without the scope `ops`")
    payload: Any = Field(description="Null when it is larger than `payload_limit`, and without the scope `ops`")
    payload_bytes: int = Field(description="In the inbox, with its envelope")
    created_at: datetime
    discarded_by: str | None

    def for_viewer(self) -> Self:
        """Without what may hold a customer's data."""
        hidden = [name for name in ("payload", "payload_start", "progress", "last_error") if hasattr(self, name)]
        origin = self.origin and self.origin.model_copy(update={"baggage": {}})
        return self.model_copy(update={**dict.fromkeys(hidden), "origin": origin})


class Blocker(BaseModel):
    id: UUID
    type: str
    sequence: int
    state: str


class _Message(Entry):
    sequence: int | None
    behind: Blocker | None = Field(description="Its aggregate's first unfinished message, if this waits for that one")


class OutboxEntry(_Message):
    state: OutboxState
    payload_start: str | None = Field(description="How a payload that is too large begins, when asked for by `id`")
    published_at: datetime | None = Field(description="The first time, whatever was replayed since")
    replayed_at: datetime | None = Field(description="When an operator last asked to send it again")
    replay_to: list[str] | None = Field(description="The queues that it was replayed to; null for all")
    discarded_at: datetime | None


class InboxEntry(_Message):
    state: InboxState
    event_id: str
    source: str
    time: datetime | None = Field(description="When its producer wrote it")
    waits_for: int | None = Field(description="The sequence that must be applied first, while this is waiting")
    next_attempt_at: datetime | None
    finished_at: datetime | None


class JobEntry(Entry):
    state: JobState
    key: str | None
    progress: Any = Field(description="That of its last checkpoint")
    run_at: datetime = Field(description="When it is next due, or last was")
    finished_at: datetime | None


class DeadLetter(BaseModel):
    message_id: str | None = Field(description="One that came without is given an id at the first look")
    dead_at: datetime | None
    body: str | None = Field(
        description="The first 10,000 bytes, escaped where not UTF-8. Null without the scope `ops`"
    )
    body_bytes: int
    body_is_cut: bool
    error: str = Field(description="Why the consumer cannot store it. Without the scope `ops`, only its kind")


class DeadLetters(Page[DeadLetter]):
    total: int


class Count(BaseModel):
    count: int


class Replay(RequestBody):
    since: Moment
    to: Name | None = Field(default=None, description="The one subscriber to send to; by default all")


class ShownLetters(RequestBody):
    message_ids: list[str] | None = Field(default=None, description="By default, every letter that has been shown")


class OneType(RequestBody):
    type: TypeName


class PauseState(BaseModel):
    type: str
    paused: bool


class RetryJobs(RequestBody):
    type: TypeName | None = None
    since: Moment | None = Field(default=None, description="Only those stored since then")
    cause: Text | None = Field(default=None, description="As `failures` gives it")
    digest: Text | None = Field(default=None, description="That of one error, as `failures` gives it")
    up_to: Moment | None = Field(default=None, description="Only those stored by then")
    held: bool | None = Field(default=None, description="Only those that have raised `RetryLater`, or only the others")
    state: Literal["failed", "retrying"] = "failed"

    @property
    def choice(self) -> Choice:
        return Choice(**self.model_dump(exclude={"limit"}))


class DiscardJobs(RetryJobs):
    type: TypeName


class RetryMessages(RetryJobs):
    state: Literal["failed", "retrying", "ignored"] = "failed"  # type: ignore[assignment]

    @model_validator(mode="after")
    def _ignored_needs_a_type(self) -> Self:
        if self.state == "ignored" and self.type is None:
            raise ValueError("the state `ignored` needs a `type`")
        return self


class DiscardMessages(RetryMessages):
    type: TypeName
    limit: int | None = Field(default=None, ge=1, description="Stop after this many, unless they are `ignored`")


class About(BaseModel):
    service: str
    other_services: list[str]
    peers: tuple[str, ...] = Field(description="CONSOLE_PEERS")
    caller: str
    may_repair: bool
    has_docs: bool = Field(description="Whether /docs is served beside /console")


class Found(BaseModel):
    subject: str | None = Field(default=None, description="The subject that was meant, or that of the row with the id")
    id: UUID | None = Field(default=None, description="The row that was meant, if it was an id")


SequenceNumber = Annotated[int, Field(ge=1, lt=2**63)]


class SkipGaps(RequestBody):
    source: Name = Field(examples=["/invoices"])
    subject: Name | None = None
    through: SequenceNumber | None = Field(
        default=None, description="Skip each gap that ends at or before this sequence; by default the first gap only"
    )


class GapEntry(BaseModel):
    subject: str
    first: int = Field(description="The first missing sequence")
    last: int = Field(description="The last. Those before it may be on topics that this service does not receive")
    message_id: UUID = Field(description="The inbox message that waits for it")
    message_type: str
    message_sequence: int
