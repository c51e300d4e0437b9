"""The inbox's decisions for one lane. No input or output happens here."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from .messages import Message, Position
from .models import UNFINISHED


@dataclass(slots=True)
class LockedLane:
    position: Position
    # Messages that are waiting, retrying or failed, oldest first.
    unfinished: list[Message] = field(default_factory=list)
    # The event id of a stored row, in any state, at each sequence that has just arrived.
    event_id_at: dict[int, str] = field(default_factory=dict)

    def admit(self, message: Message) -> bool:
        """Takes in a message with a new id. Returns False if it is a duplicate all the same."""
        if message.state == "ignored":
            # From before this service's time. It must not pass a predecessor on a topic that was subscribed earlier.
            if self.position.lets_run(message):
                self.position.move_to(message)
        elif other := self.event_id_at.get(message.sequence):
            message.become("failed", f"sequence {message.sequence} was already used by event {other:.255}")
        elif message.sequence <= self.position.skipped_through:
            message.become("discarded", "it arrived after an operator had skipped its gap")
        elif message.sequence <= self.position.applied:
            # Its sequence was passed so long ago that retention has removed the row.
            was_applied = self.position.was_applied(message)
            if was_applied:
                return False
            if was_applied is False or any(each.sequence <= message.sequence for each in self.unfinished):
                message.become("failed", f"sequence {message.sequence} was already used by another event")
            else:
                message.become("discarded", "its sequence was passed long ago, so it is taken for a duplicate")
        if message.state in UNFINISHED:
            self.event_id_at.setdefault(message.sequence, message.envelope.id)
            self.unfinished.append(message)
        return True

    def runnable(self, due: Container[str], has_handler: Callable[[Message], bool]) -> list[Message]:
        """The messages that can run now, in order, provided that each succeeds. Those with no handler are ignored.

        One that has a time of its own, a pause or a lease, runs only if it was found `due` and still is.
        """
        self.unfinished.sort(key=lambda message: message.sequence)
        are_due = {each for each in self.unfinished if each.id in due and each.due_in is not None and each.due_in <= 0}
        ahead, found = Position(self.position.applied, self.position.skipped_through), list[Message]()
        for message in self.unfinished:
            is_free = message in are_due or (message.state == "waiting" and message.due_in is None)
            if not is_free or message.state == "failed" or not ahead.lets_run(message):
                break
            if has_handler(message):
                found.append(message)
            elif found:
                break
            else:
                message.become("ignored")
                self.position.move_to(message)
            ahead.applied = max(ahead.applied, message.sequence)
        # One that is due but not first, as after a repair, goes back to waiting until its lane has reached it.
        for message in are_due.difference(found[:1]):
            if message.state != "ignored":
                message.become("waiting")
        return found
