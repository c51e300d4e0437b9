"""What becomes of a message that arrives in its lane. No input or output happens here."""

from dataclasses import dataclass, field

from .messages import Message

FINGERPRINT_LENGTH = 8
# A subject that is used again starts again at 1, so its first events are the ones to remember.
FINGERPRINTED_EVENTS = 32


@dataclass(slots=True)
class Position:
    """How far a lane has got, as the transaction that has locked it knows."""

    applied: int
    skipped_through: int
    fingerprints: str
    # The lowest sequence that is waiting, retrying or failed.
    first_unfinished: int | None = None
    # The event id of a stored row, in any state, at each sequence that has just arrived.
    event_id_at: dict[int, str] = field(default_factory=dict)

    def admit(self, message: Message) -> bool:
        """Takes in a message with a new id. Returns False if it is a duplicate all the same."""
        is_behind = self.first_unfinished is not None and self.first_unfinished <= message.sequence
        if message.state == "ignored":
            # From before this service's time. It must not pass a predecessor on a topic that was subscribed earlier.
            if self._lets_run(message):
                self._move_to(message)
        elif other := self.event_id_at.get(message.sequence):
            message.become("failed", f"sequence {message.sequence} was already used by event {other:.255}")
        elif message.sequence <= self.skipped_through:
            message.become("discarded", "it arrived after an operator had skipped its gap")
        elif message.sequence <= self.applied:
            # Its sequence was passed so long ago that retention has removed the row.
            was_applied = self._was_applied(message)
            if was_applied:
                return False
            if was_applied is False or is_behind:
                message.become("failed", f"sequence {message.sequence} was already used by another event")
            else:
                message.become("discarded", "its sequence was passed long ago, so it is taken for a duplicate")
        else:
            message.is_due = not is_behind and self._lets_run(message)
        if message.state in ("waiting", "failed"):
            self.event_id_at.setdefault(message.sequence, message.envelope.id)
            self.first_unfinished = self.first_unfinished if is_behind else message.sequence
        return True

    def _lets_run(self, message: Message) -> bool:
        return message.waits_for <= self.applied or message.sequence <= self.skipped_through

    def _move_to(self, message: Message) -> None:
        if self.applied < message.sequence <= FINGERPRINTED_EVENTS:
            start = (message.sequence - 1) * FINGERPRINT_LENGTH
            self.fingerprints = self.fingerprints.ljust(start) + message.id[:FINGERPRINT_LENGTH]
        self.applied = max(self.applied, message.sequence)

    def _was_applied(self, message: Message) -> bool | None:
        """Whether this very event is the one that took its sequence. None if that is not known."""
        if message.envelope.aggregateseq is None:
            return True
        end = message.sequence * FINGERPRINT_LENGTH
        fingerprint = self.fingerprints[end - FINGERPRINT_LENGTH : end].strip()
        return message.id.startswith(fingerprint) if fingerprint else None
