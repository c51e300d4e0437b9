"""What an operator means by the text that they have pasted."""

import re
from uuid import UUID

from ..database import Database
from ..events.envelope import row_id_of
from ..topology import Service
from .schemas import Found

_UUID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(?![0-9a-f])", re.IGNORECASE)
_AROUND = " \"'`“”‘’«»()[]{}<>.,;:!?"  # noqa: RUF001

_FIND = """
(SELECT subject, NULL::uuid AS id FROM outbox_messages WHERE subject = %(text)s ORDER BY subject, sequence LIMIT 1)
UNION ALL (SELECT subject, NULL FROM inbox_messages WHERE subject = %(text)s ORDER BY subject, sequence LIMIT 1)
UNION ALL (SELECT subject, NULL FROM worker_jobs WHERE subject = %(text)s LIMIT 1)
UNION ALL SELECT subject, id FROM outbox_messages WHERE id = ANY (%(ids)s::uuid[])
UNION ALL SELECT subject, id FROM inbox_messages WHERE id = ANY (%(ids)s::uuid[])
UNION ALL SELECT subject, id FROM worker_jobs WHERE id = ANY (%(ids)s::uuid[])
UNION ALL SELECT subject, id FROM worker_jobs WHERE key = %(text)s AND finished_at IS NULL
LIMIT 1
"""


async def find(database: Database, service: Service, pasted: str) -> Found:
    """Tries the text as it is, then without the punctuation around it, then the first UUID in it."""
    uuids = [str(UUID(each)) for each in _UUID.findall(pasted)[:1]]
    for text in dict.fromkeys([pasted, pasted.strip(), pasted.strip(_AROUND), *uuids]):
        # An inbox row's id is made from its event's source and id.
        ids = [row_id_of(each.source, text) for each in service.topology] + [each for each in uuids if each == text]
        for row in await database.query(_FIND, text=text, ids=ids):
            return Found(subject=row.subject, id=row.id)
    return Found()
