"""Where work comes from. Events and jobs take their session's origin, so it travels along a whole chain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote, unquote

from .database.staging import AnySession, CannotStore
from .ids import new_id
from .values import is_uuid

# Every event and job of a chain carries the origin, so it must stay small.
MAX_ID_LENGTH = 255
MAX_BAGGAGE_LENGTH = 1024

# In a session's info: its origin and, if it works on a list, the origins of the members by their subjects.
_ORIGIN, _MEMBERS = "origin", "origin.members"


@dataclass(slots=True)
class Origin:
    # The subject of the token that began the chain.
    actor: str | None = None
    correlation_id: str | None = None
    # The id of the event or job that is running. What it adds carries this as its cause.
    causation_id: str | None = None
    baggage: dict[str, str] = field(default_factory=dict)
    # The aggregate that the running event or job is about.
    subject: str | None = None

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        """Any program may have written the row, so what is malformed is left out."""
        if not isinstance(stored, dict):
            return cls()
        ids = [stored.get(name) for name in ("actor", "correlation_id", "causation_id")]
        actor, correlation_id, causation_id = [each if _is_id(each) else None for each in ids]
        baggage = stored.get("baggage")
        return cls(actor, correlation_id, causation_id, baggage if baggage and _is_baggage(baggage) else {})

    def fields(self) -> dict[str, object]:
        """As a row and a log line have it."""
        fields = {
            "actor": self.actor,
            "correlation_id": self.correlation_id,
            "causation_id": self.causation_id,
            "baggage": dict(self.baggage),
        }
        return {name: value for name, value in fields.items() if value}

    def attributes(self) -> dict[str, object]:
        """As a CloudEvent has it."""
        return {
            # The extension requires it beside `authid`. A token does not say whether its subject is a person.
            "authtype": self.actor and "unknown",
            "authid": self.actor,
            "correlationid": self.correlation_id,
            "causationid": self.causation_id,
            "baggage": encode_baggage(self.baggage),
        }

    def to_store(self) -> dict[str, object]:
        """For a new event or job. If its cause belongs to no chain, the chain begins with that cause."""
        if not all(each is None or _is_id(each) for each in (self.actor, self.correlation_id, self.causation_id)):
            raise CannotStore(f"an origin's actor and ids must be text of 1 to {MAX_ID_LENGTH} characters")
        if self.baggage and not _is_baggage(self.baggage):
            raise CannotStore(
                f"baggage must map names to text, and fit in {MAX_BAGGAGE_LENGTH} characters as a URL has it"
            )
        return ({"correlation_id": self.causation_id} if self.causation_id else {}) | self.fields()

    def while_running(self, id: str, subject: str | None) -> "Origin":
        """What the handler or job sees, for work that has carried this origin."""
        return Origin(self.actor, self.correlation_id, id[:MAX_ID_LENGTH], dict(self.baggage), subject)


def origin(session: AnySession) -> Origin:
    """A session that runs no event or job begins a chain. One that works on a list has what its members share."""
    found: Origin = session.info.get(_ORIGIN) or session.info.setdefault(_ORIGIN, Origin(None, str(new_id())))
    return found


def begin_call(session: AnySession, members: Sequence[Origin]) -> Origin:
    """The members of a list have equal baggage. They are given one copy of it, so that a change reaches them all."""
    session.info[_ORIGIN] = common = _shared_by(members)
    if len(members) > 1:
        by_subject = session.info[_MEMBERS] = dict[str | None, list[Origin]]()
        for member in members:
            member.baggage = members[0].baggage
            by_subject.setdefault(member.subject, []).append(member)
    return common


def inherited(session: AnySession, payload: object, subject: str | None) -> Origin:
    """The origin of a new event or job. In a list, it is that of the member whose subject the new one names."""
    if by_subject := session.info.get(_MEMBERS):
        # Any text but a UUID could equal some member's subject by chance.
        fields = payload.values() if isinstance(payload, dict) else ()
        names = [subject, *(each for each in fields if isinstance(each, str) and is_uuid(each))]
        if named := [each for name in names if name for each in by_subject.get(name, ())]:
            return _shared_by(named)
    return origin(session)


def _shared_by(members: Sequence[Origin]) -> Origin:
    """Where they differ it says nothing, rather than something that is false for one of them."""
    first = members[0]
    if all(each is first for each in members):
        return first
    names = ("actor", "correlation_id", "causation_id", "subject")
    same = {name: getattr(first, name) for name in names if len({getattr(each, name) for each in members}) == 1}
    return Origin(**same, baggage=first.baggage)


def encode_baggage(baggage: Mapping[str, str]) -> str:
    """As the W3C's `baggage` header has it."""
    return ",".join(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in baggage.items())


def decode_baggage(text: str) -> dict[str, str]:
    """Empty if it is malformed or too large."""
    entries = [entry.partition(";")[0].partition("=") for entry in text.split(",")]
    baggage = {unquote(name.strip()): unquote(value.strip()) for name, equals, value in entries if equals}
    return baggage if _is_baggage(baggage) else {}


def _is_id(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= MAX_ID_LENGTH and "\x00" not in text


def _is_baggage(baggage: object) -> bool:
    if not isinstance(baggage, dict) or not all(isinstance(each, str) for each in (*baggage, *baggage.values())):
        return False
    encoded = encode_baggage(baggage)
    return "" not in baggage and len(encoded) <= MAX_BAGGAGE_LENGTH and "%00" not in encoded
