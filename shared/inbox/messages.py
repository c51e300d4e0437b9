"""A delivery, as it is until it has been stored."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..events.envelope import Envelope, row_id_of, solitary_lane
from .models import InboxState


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
    def arrived(cls, envelope: Envelope, body: str) -> Self:
        """Raises ValueError for what cannot be stored."""
        row_id = row_id_of(envelope.source, envelope.id)
        if (sequence := envelope.aggregateseq) is None:
            return cls(row_id, Lane(solitary_lane(row_id), envelope.source), 1, 0, envelope, body)
        if envelope.subject is None:
            raise ValueError("an event with an aggregateseq needs a subject")
        return cls(row_id, Lane(envelope.subject, envelope.source), sequence, sequence - 1, envelope, body)

    def become(self, state: InboxState, error: str) -> None:
        self.state, self.last_error = state, error
