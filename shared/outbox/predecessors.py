"""The `aggregateafter` attribute: what came before an event, for a subscriber that does not receive all of it."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from ..database import Database, as_json
from ..topology import topic_of
from .claims import Claimed

# One statement, so a row that retention is moving to outbox_positions is seen in one table or the other.
_RECORDS = """
SELECT event.id, record.*
FROM json_to_recordset(%(events)s::json) AS event (id text, subject text, sequence bigint, topic text),
LATERAL (
    (SELECT DISTINCT ON (1) split_part(type, '.', 1), sequence, created_at FROM outbox_messages
     WHERE subject = event.subject AND sequence < event.sequence AND sequence >= coalesce(
         -- Only a change of topic reads further back than one row.
         (SELECT sequence FROM outbox_messages
          WHERE subject = event.subject AND sequence = event.sequence - 1 AND split_part(type, '.', 1) = event.topic),
         1)
     ORDER BY 1, sequence DESC)
    UNION ALL
    SELECT topic, sequence, created_at FROM outbox_positions WHERE subject = event.subject
) AS record
ORDER BY record.sequence
"""


class _Record(NamedTuple):
    topic: str
    sequence: int
    time: datetime


async def find(database: Database, rows: Sequence[Claimed]) -> dict[str, str]:
    """The attribute by event id, for those that have one. A batch of first events costs no query."""
    followers = [row for row in rows if (row.sequence or 0) > 1]
    if not followers:
        return {}
    events = [
        {"id": row.id, "subject": row.subject, "sequence": row.sequence, "topic": topic_of(row.type)}
        for row in followers
    ]
    records = defaultdict(list)
    for event_id, *record in await database.query(_RECORDS, events=as_json(events)):
        records[event_id].append(_Record(*record))
    named = {row.id: _choose(topic_of(row.type), row.sequence or 0, records[row.id]) for row in followers}
    return {event_id: as_json(chosen) for event_id, chosen in named.items() if chosen is not None}


def _choose(topic: str, sequence: int, records: list[_Record]) -> list[_Record] | None:
    """None where the record is incomplete: a subscriber then waits for the event before, which is always safe."""
    previous = next((record for record in records if record.sequence == sequence - 1), None)
    if previous and previous.topic == topic:
        return [previous]
    # The position of a later event has overwritten whatever came before this one on its topic.
    if records and (not previous or records[-1].sequence >= sequence):
        return None
    return list({record.topic: record for record in records}.values())
