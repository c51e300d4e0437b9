"""The `Idempotency-Key` header."""

import re
from typing import Annotated

from fastapi import Header
from pydantic import AfterValidator

from ..refusals import Invalid

REPLAYED = {"Idempotent-Replayed": "true"}
MAX_KEY_LENGTH = 255


def _unquote(header: str | None) -> str | None:
    if header is None:
        return None
    key = header.strip()
    if quoted := re.fullmatch(r'"(.*)"', key):
        key = re.sub(r'\\(["\\])', r"\1", quoted[1])
    if not 1 <= len(key) <= MAX_KEY_LENGTH or re.search(r"[\x00-\x1f\x7f]", key):
        raise ValueError(f"must be 1 to {MAX_KEY_LENGTH} printable characters")
    return key


IdempotencyKey = Annotated[
    str | None,
    AfterValidator(_unquote),
    Header(alias="Idempotency-Key", description="Makes a retry safe. Bare or quoted, up to 255 characters."),
]


def key_reused() -> Invalid:
    return Invalid(
        "idempotency-key-reused",
        "This Idempotency-Key was already used with other content.",
        pointer="/header/Idempotency-Key",
    )
