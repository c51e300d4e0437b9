"""The CloudEvents envelope that carries an event's payload."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Any, Self

from pydantic import (
    AwareDatetime,
    Base64Str,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import from_json

from ..origin import MAX_BAGGAGE_LENGTH, Origin, decode_baggage
from ..values import Name, Text
from .payloads import with_exact_numbers

CONTENT_TYPE = "application/cloudevents+json"
MAX_EVENT_BYTES = 1024 * 1024
# Batches are bounded in bytes as well as in events. Parsing, quoting and sending one takes about twenty times
# its size in memory.
MAX_BATCH_BYTES = 2 * MAX_EVENT_BYTES


def row_id_of(source: str, event_id: str) -> str:
    return blake2b(f"{source}\n{event_id}".encode(), digest_size=16).hexdigest()


def solitary_lane(row_id: str) -> str:
    """For an event with no sequence, whose position then remembers it for good. No subject has a line break."""
    return f"\n{row_id}"


def log_fields(
    event_id: str, event_type: str, subject: str | None, traceparent: str | None, origin: Mapping[str, object]
) -> dict[str, object]:
    """How every log line names an event, so that one search finds all its steps."""
    return {"event_id": event_id, "type": event_type, "subject": subject, "traceparent": traceparent, **origin}


def _or_none(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


def _from_text(value: object) -> object:
    """CloudEvents lets any attribute travel as its canonical text."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,18}", value) else value


_Sequence = Annotated[int, Field(strict=True, ge=1, lt=2**63), BeforeValidator(_from_text)]


class Envelope(BaseModel):
    """What a consumer needs of a CloudEvents 1.0 message in structured mode."""

    id: Text
    source: Name
    type: Name
    subject: Name | None = None
    aggregateseq: _Sequence | None = None
    # An event can do without these three, so a malformed one is dropped and its event is not.
    # The first has the topic, sequence and time of the aggregate's latest earlier events.
    aggregateafter: Annotated[Json[list[tuple[str, _Sequence, AwareDatetime]]] | None, WrapValidator(_or_none)] = None
    time: Annotated[datetime | None, WrapValidator(_or_none)] = None
    traceparent: Annotated[str | None, WrapValidator(_or_none)] = None
    # Its origin, which is checked when it is read.
    authid: Any = None
    correlationid: Any = None
    causationid: Any = None
    baggage: Any = None
    data: Any = None
    data_base64: Annotated[Base64Str | None, WrapValidator(_or_none)] = None

    @cached_property
    def origin(self) -> Origin:
        """As the event has carried it: the `causation_id` is that of the event or job that added this one."""
        ids = {"actor": self.authid, "correlation_id": self.correlationid, "causation_id": self.causationid}
        origin = Origin.from_stored(ids)
        if isinstance(self.baggage, str) and len(self.baggage) <= MAX_BAGGAGE_LENGTH:
            origin.baggage = decode_baggage(self.baggage)
        return origin

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate_json(text).with_exact_data(text)

    def with_exact_data(self, text: str) -> Self:
        """Decodes `data_base64`, and restores any number that was rounded when `text` was parsed."""
        if self.data_base64 and self.data is None:
            try:
                self.data = with_exact_numbers(from_json(self.data_base64), self.data_base64, None)
            except ValueError:
                self.data = self.data_base64
        elif (exact := with_exact_numbers(self.data, text, "data")) is not self.data:
            self.data = exact
        return self
