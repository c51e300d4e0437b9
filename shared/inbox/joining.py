"""Which events are this service's business: those on its topics, since it joined."""

from datetime import datetime

from ..database import Database, as_json
from ..topology import Service, topic_of
from .messages import Message

# A service that has consumed before without a start on record began at the beginning, and keeps what is queued.
_RECORD_START = """
INSERT INTO inbox_starts
SELECT json_array_elements_text(%(topics)s::json),
    CASE WHEN EXISTS (SELECT FROM inbox_positions) AND NOT EXISTS (SELECT FROM inbox_starts) THEN 'epoch' ELSE now() END
ON CONFLICT DO NOTHING
"""


class Subscription:
    """Every comparison is between a fixed start and a time that the producer gave, so all replicas agree for good."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._starts: dict[str, datetime] = {}

    async def begin(self, database: Database) -> None:
        """Called once the queue is bound, so that every later event is sure to reach it."""
        if self._service.starts == "now":
            await database.query(_RECORD_START, topics=as_json(self._service.subscribes_to))
            self._starts = {row.topic: row.started_at for row in await database.query("TABLE inbox_starts")}

    def place(self, message: Message) -> None:
        """Ignores a message from before the start, and has any other wait only for what will reach this service."""
        about, own_topic = message.envelope, topic_of(message.envelope.type)
        if self._is_before(own_topic, about.time):
            message.become("ignored", "it is from before this service subscribed")
        # An empty list means predecessors older than any record, and so than any start.
        elif about.aggregateafter or (about.aggregateafter == [] and self._starts):
            awaited = (
                sequence
                for topic, sequence, time in about.aggregateafter
                if topic in (own_topic, *self._service.subscribes_to) and not self._is_before(topic, time)
            )
            message.waits_for = min(max(awaited, default=0), message.sequence - 1)

    def _is_before(self, topic: str, time: datetime | None) -> bool:
        return bool(time and time.tzinfo and topic in self._starts and time < self._starts[topic])
