"""The inbox's decisions for one lane. No input or output happens here."""

from collections.abc import Container
from dataclasses import dataclass, field

from shared.inbox.messages import Message, Position
from shared.inbox.models import UNFINISHED
from shared.runner.verdicts import SUSPECT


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

    def runnable(self, claimed: Container[str], limit: int, *, suspects: bool) -> list[Message]:
        """The messages that can run now, in order, provided that each succeeds.

        One with a time of its own runs only when it is `claimed`, because the claim is what counts its runs.
        """
        self.unfinished.sort(key=lambda message: message.sequence)
        ahead, found = Position(self.position.applied, self.position.skipped_through), []
        for message in self.unfinished[:limit]:
            is_free = message.id in claimed or (message.state == "waiting" and message.due_in is None)
            may_run = is_free and message.state != "failed" and (suspects or message.open_runs < SUSPECT)
            if not may_run or message.body is None or not ahead.lets_run(message):
                break
            found.append(message)
            ahead.applied = max(ahead.applied, message.sequence)
        return found

    def next_in_line(self, claimed: Container[str]) -> Message | None:
        """After the runs: the message whose turn has come, if it has no later time of its own."""
        line = [message for message in self.unfinished if message.state in UNFINISHED]
        head = line[0] if line and self.position.lets_run(line[0]) else None
        for message in line:
            if message is not head and message.id in claimed and message.state != "failed":
                message.become("waiting")
        if head and head.state != "failed" and (head.due_in is None or head.id in claimed):
            return head
        return None
