from shared import outbox
from shared.app import create_app
from shared.database import execute
from shared.origin import origin
from shared.web.routing import SessionDep, secured_router
from tests.shared.lab import SENDER, Counter, Note
from tests.shared.lab.sender.handlers import inbox

router = secured_router("sender", tag="notes")

_LOCK = """
INSERT INTO notebooks AS book VALUES (%(subject)s, 1)
ON CONFLICT (subject) DO UPDATE SET event_count = book.event_count + 1 RETURNING event_count - 1
"""


@router.post("/notebooks/{subject}", status_code=201)
async def write_note(subject: str, body: Note, session: SessionDep, tenant: str | None = None) -> Note:
    if tenant:
        origin(session).baggage["tenant"] = tenant
    async with session.begin():
        [(count,)] = await execute(session, _LOCK, subject=subject)
        outbox.add(session, Counter(subject, count), body)
    return body


app = create_app(SENDER, [router], inbox)
