"""Streams what one database knows, subject by subject, in an order that both databases share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import psycopg

from shared.events.envelope import row_id_of, solitary_lane
from shared.topology import Service

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_ROWS = """
SELECT {key}::text COLLATE "C", 'record', status, event_count, NULL, NULL, NULL, lines FROM {table} WHERE {by_id}
UNION ALL
SELECT subject, 'sent', state, sequence, id::text, type,
    to_json(coalesce(first_published_at, published_at)) #>> '{{}}', NULL
FROM outbox_messages WHERE {by_subject}
UNION ALL
SELECT coalesce(subject, ''), 'received', state, sequence, event_id, type, id::text, NULL FROM inbox_messages
WHERE (source = %(peer)s OR finished_at IS NULL) AND ({by_subject} OR (subject IS NULL AND {with_blank}))
UNION ALL
SELECT lane, 'position', NULL, applied, NULL, NULL, NULL, NULL FROM inbox_positions
WHERE source = %(peer)s AND {by_lane}
ORDER BY 1, 4
"""


class Record(NamedTuple):
    status: str
    event_count: int
    lines: list[dict[str, Any]]


class Row(NamedTuple):
    state: str
    sequence: int | None
    event_id: str
    type: str
    # When an outbox row was first published, or an inbox row's own id.
    reference: str


@dataclass(slots=True)
class Entry:
    """One subject in one database."""

    record: Record | None = None
    sent: list[Row] = field(default_factory=list)
    received: list[Row] = field(default_factory=list)
    position: int = 0


@dataclass
class Books:
    service: Service
    peer: Service
    table: str
    key: str
    connection: psycopg.Connection[Any]

    def entries(self, subjects: Sequence[str] | None = None) -> Iterator[tuple[str, Entry]]:
        """Every subject, or only those given. One statement, so one consistent view."""
        filters = {
            "by_id": f"{self.key} = ANY (%(ids)s::uuid[])",
            "by_subject": "subject = ANY (%(subjects)s)",
            "with_blank": "'' = ANY (%(subjects)s)",
            "by_lane": "lane = ANY (%(subjects)s)",
        }
        statement = _ROWS.format(
            table=self.table, key=self.key, **(filters if subjects else dict.fromkeys(filters, "true"))
        )
        parameters = {
            "peer": self.peer.source,
            "subjects": subjects,
            "ids": list(filter(_UUID.fullmatch, subjects or ())),
        }
        with self.connection.transaction(), self.connection.cursor("audit") as cursor:
            cursor.itersize = 2000
            cursor.execute(statement, parameters)
            for subject, rows in groupby(cursor, key=lambda row: row[0]):
                entry = Entry()
                for _, kind, state, number, event_id, event_type, reference, lines in rows:
                    if kind == "record":
                        entry.record = Record(state, number, lines)
                    elif kind == "position":
                        entry.position = number
                    else:
                        getattr(entry, kind).append(Row(state, number, event_id, event_type, reference))
                yield subject, entry

    def remembers(self, event_id: str) -> bool:
        """Whether an event with no sequence was applied, though retention may have removed its row."""
        lane = solitary_lane(row_id_of(self.peer.source, event_id))
        statement = "SELECT 1 FROM inbox_positions WHERE lane = %s AND source = %s"
        return self.connection.execute(statement, [lane, self.peer.source]).fetchone() is not None
