"""The inbox's decisions for one aggregate. No input or output happens here."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shared.events import Envelope, Event
from shared.inbox.handlers import CannotHandle
from shared.inbox.messages import Message, Position


@dataclass(slots=True)
class Aggregate:
    position: Position
    # Stored messages that are waiting, retrying or failed, oldest first.
    unfinished: list[Message] = field(default_factory=list)
    # The event id of a stored row, in any state, at each sequence that has just arrived.
    event_id_at: dict[int, str] = field(default_factory=dict)

    def admit(self, message: Message) -> bool:
        """Takes in a message with a new id. Returns False if it is a duplicate all the same."""
        if other := self.event_id_at.get(message.sequence):
            message.become("failed", f"sequence {message.sequence} was already used by event {other:.255}")
        elif message.sequence <= self.position.skipped_through:
            message.become("discarded", "it arrived after an operator had skipped its gap")
            return True
        elif message.sequence <= self.position.applied:
            # It was applied so long ago that retention has removed its row.
            return False
        self.event_id_at.setdefault(message.sequence, message.envelope.id)
        self.unfinished.append(message)
        return True

    def advance(self, decode: Callable[[Envelope], Event | None], limit: int) -> list[tuple[Message, Event]]:
        """Takes up to `limit` messages whose turn has come, and returns those that a handler must run."""
        self.unfinished.sort(key=lambda message: message.sequence)
        runnable = []
        blocked = False
        for turn, message in enumerate(self.unfinished):
            if blocked or not self.position.admits(message.sequence):
                blocked = True
                if message.is_due:
                    message.become("waiting")
            elif message.state == "failed" or (message.state == "retrying" and not message.is_due):
                blocked = True
            elif turn == limit or message.body is None:
                message.due_in, blocked = 0, True
            else:
                try:
                    event = decode(message.envelope)
                except CannotHandle as error:
                    message.become("failed", str(error))
                    message.attempts += 1
                    blocked = True
                    continue
                message.become("processed" if event else "ignored")
                self.position.applied = max(self.position.applied, message.sequence)
                if event:
                    runnable.append((message, event))
        return runnable
