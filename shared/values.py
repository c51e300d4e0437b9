"""Field types for outside input that PostgreSQL is sure to accept."""

import re
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, Field, StringConstraints

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def _without_nul(text: str) -> str:
    if "\x00" in text:
        raise ValueError("must not contain a NUL character")
    return text


def _without_control_characters(text: str) -> str:
    if _CONTROL_CHARACTER.search(text):
        raise ValueError("must not contain control characters")
    return text


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC)
    except OverflowError:
        raise ValueError("must lie in the years 1 to 9999") from None


def is_uuid(text: str) -> bool:
    return bool(_UUID.fullmatch(text))


def spellings(subject: str) -> list[str]:
    """What a person who types this subject may mean: a UUID is the same in either case."""
    trimmed = subject.strip()
    return [subject, trimmed.lower() if is_uuid(trimmed) else trimmed]


def now() -> datetime:
    return datetime.now(UTC)


Text = Annotated[str, StringConstraints(min_length=1), AfterValidator(_without_nul)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=255), AfterValidator(_without_control_characters)]
Moment = Annotated[AwareDatetime, AfterValidator(_in_utc), Field(examples=["2026-12-25T10:00:00Z"])]
