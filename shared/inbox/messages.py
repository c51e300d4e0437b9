"""An inbox row and a position as the consumer works on them in memory."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple, Self

from shared.events import MAX_EVENT_BYTES, Envelope
from shared.inbox.models import InboxState


def row_id_of(source: str, event_id: str) -> str:
    return blake2b(f"{source}\n{event_id}".encode(), digest_size=16).hexdigest()


def solitary_lane(row_id: str) -> str:
    """For an event with no sequence, whose position then remembers it for good. No subject has a line break."""
    return f"\n{row_id}"


class Lane(NamedTuple):
    """Messages in one lane are applied one after another."""

    name: str
    source: str


@dataclass(slots=True)
class Position:
    applied: int = 0
    skipped_through: int = 0

    def admits(self, sequence: int) -> bool:
        return sequence <= max(self.applied + 1, self.skipped_through)


@dataclass(slots=True)
class Message:
    id: str
    lane: Lane
    sequence: int
    envelope: Envelope
    # None in a stored message that was read without it. Its envelope then has no data, and it cannot run.
    body: str | None
    state: InboxState = "waiting"
    attempts: int = 0
    last_error: str | None = None
    # Seconds until the retry loop should look at it: zero or less when due, None for never.
    due_in: float | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Raises ValueError for what cannot be stored."""
        if len(body) > MAX_EVENT_BYTES:
            raise ValueError(f"the message is too large: {len(body)} bytes, and the limit is {MAX_EVENT_BYTES}")
        text = body.decode().removeprefix("\ufeff")
        envelope = Envelope.model_validate_json(text)
        return cls.of(row_id_of(envelope.source, envelope.id), envelope, text)

    @classmethod
    def of(cls, row_id: str, envelope: Envelope, body: str | None) -> Self:
        if envelope.aggregateseq is None:
            return cls(row_id, Lane(solitary_lane(row_id), envelope.source), 1, envelope, body)
        if envelope.subject is None:
            raise ValueError("an event with an aggregateseq needs a subject")
        return cls(row_id, Lane(envelope.subject, envelope.source), envelope.aggregateseq, envelope, body)

    def become(self, state: InboxState, error: str | None = None, due_in: float | None = None) -> None:
        self.state, self.last_error, self.due_in = state, error, due_in

    @property
    def is_due(self) -> bool:
        return self.due_in is not None and self.due_in <= 0
