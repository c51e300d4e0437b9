"""A delivery and its lane's position, as they are while it is stored."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..events import arriving
from ..events.envelope import Envelope, row_id_of, solitary_lane
from .models import InboxState

FINGERPRINT_LENGTH = 8
# A subject that is used again starts again at 1, so its first events are the ones to remember.
FINGERPRINTED_EVENTS = 32


class Lane(NamedTuple):
    """Messages in one lane are applied one after another."""

    name: str
    source: str


@dataclass(slots=True, eq=False)
class Message:
    id: str
    lane: Lane
    sequence: int
    # The sequence that must be applied first, or 0.
    waits_for: int
    envelope: Envelope
    body: str
    state: InboxState = "waiting"
    last_error: str | None = None
    # Whether it is the next of its lane.
    is_due: bool = False

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        """Raises ValueError for what cannot be stored."""
        return cls.arrived(*arriving.structured(body))

    @classmethod
    def arrived(cls, envelope: Envelope, text: str) -> Self:
        return cls.of(row_id_of(envelope.source, envelope.id), envelope, text)

    @classmethod
    def of(cls, row_id: str, envelope: Envelope, body: str) -> Self:
        if (sequence := envelope.aggregateseq) is None:
            return cls(row_id, Lane(solitary_lane(row_id), envelope.source), 1, 0, envelope, body)
        if envelope.subject is None:
            raise ValueError("an event with an aggregateseq needs a subject")
        return cls(row_id, Lane(envelope.subject, envelope.source), sequence, sequence - 1, envelope, body)

    def become(self, state: InboxState, error: str | None = None) -> None:
        self.state, self.last_error = state, error


@dataclass(slots=True)
class Position:
    applied: int = 0
    skipped_through: int = 0
    fingerprints: str = ""

    def lets_run(self, message: Message) -> bool:
        return message.waits_for <= self.applied or message.sequence <= self.skipped_through

    def move_to(self, message: Message) -> None:
        if self.applied < message.sequence <= FINGERPRINTED_EVENTS:
            start = (message.sequence - 1) * FINGERPRINT_LENGTH
            self.fingerprints = self.fingerprints.ljust(start) + message.id[:FINGERPRINT_LENGTH]
        self.applied = max(self.applied, message.sequence)

    def was_applied(self, message: Message) -> bool | None:
        """Whether this very event is the one that took its sequence. None if that is not known."""
        if message.envelope.aggregateseq is None:
            return True
        end = message.sequence * FINGERPRINT_LENGTH
        fingerprint = self.fingerprints[end - FINGERPRINT_LENGTH : end].strip()
        return message.id.startswith(fingerprint) if fingerprint else None
