"""Events and jobs to JSON and back. Whatever can be written is read back equal."""

import json
from decimal import Decimal
from typing import Any, Self, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_jsonable_python

from ..database import as_json
from ..database.staging import CannotStore
from ..telemetry.errors import describe
from ..values import Name

M = TypeVar("M", bound=BaseModel)

_name = TypeAdapter[str](Name)
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789.", b"0" * 10)
# As the published schema has it; then without computed fields; then for aliases that only serve one direction.
_WAYS_TO_WRITE = ((True, False), (True, True), (False, True))


def dump(payload: BaseModel) -> Any:
    faults = []
    for by_alias, round_trip in _WAYS_TO_WRITE:
        try:
            data = payload.model_dump(mode="json", by_alias=by_alias, round_trip=round_trip)
            # JSON is read only to a certain depth, and an envelope adds a level.
            from_json(as_json([data]))
            if not (changed := _changed_fields(payload, read(type(payload), data))):
                return data
            faults.append(f"{', '.join(changed)} would change")
        except (ValueError, PydanticSerializationError) as error:
            faults.append(describe(error))
    raise CannotStore(f"this {type(payload).__name__} cannot be read back from JSON: {faults[0]}")


def read(contract: type[M], data: Any) -> M:
    if isinstance(data, _WithLongNumbers):
        return contract.model_validate(data, by_alias=True, by_name=True)
    # From JSON, in which even a strict contract takes a UUID or a time as text.
    return contract.model_validate_json(as_json(data), by_alias=True, by_name=True)


def subject_text(subject: object) -> str:
    try:
        return _name.validate_python(str(subject))
    except ValidationError:
        raise CannotStore("an aggregate's subject must be 1 to 255 characters, with no control characters") from None


def _changed_fields(written: BaseModel, got: BaseModel) -> list[str]:
    fields = type(got).model_fields.items()
    return [name for name, each in fields if not each.exclude and not _same(getattr(written, name), getattr(got, name))]


def _same(written: Any, got: Any) -> bool:
    if written == got:
        return True
    if isinstance(got, BaseModel):
        return isinstance(written, type(got)) and not _changed_fields(written, got)
    if isinstance(got, dict) and isinstance(written, dict):
        return _same(list(written.items()), list(got.items()))
    if isinstance(got, list | tuple) and isinstance(written, list | tuple):
        return len(written) == len(got) and all(map(_same, written, got))
    # A field with no type of its own holds plain JSON, such as a UUID's text.
    return got is not None and to_jsonable_python(written) == got


class _LongNumber(float):
    """A float to any field but a Decimal, which pydantic makes from its text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


class _WithLongNumbers(dict[str, Any]):
    pass


def _has_long_number(text: str) -> bool:
    """A float keeps any number of up to 15 digits. This runs on every message, where a regex is slow."""
    return b"0" * 16 in text.encode().translate(_DIGITS_TO_ZEROS)


def with_exact_numbers(data: Any, document: str, key: str | None) -> Any:
    """`data` as it was parsed from `document[key]`, or parsed again if that has rounded a number."""
    if not isinstance(data, dict) or not _has_long_number(document):
        return data
    rounded = []

    def parse(text: str) -> float:
        if not _has_long_number(text) or abs(float(text)) in (0, float("inf")):
            return float(text)
        rounded.append(Decimal(text) != Decimal(repr(float(text))))
        return _LongNumber(text)

    exact = json.loads(document, parse_float=parse, parse_int=lambda text: int(Decimal(text)))
    return _WithLongNumbers(exact[key] if key else exact) if any(rounded) else data
