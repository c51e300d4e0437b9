"""An event's payload, and the CloudEvents envelope that carries it."""

from datetime import datetime
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from shared.values import Name, Text

CONTENT_TYPE = "application/cloudevents+json"
MAX_EVENT_BYTES = 1024 * 1024
# Batches are bounded in bytes as well as in events. Parsing, quoting and sending one takes about twenty times
# its size in memory.
MAX_BATCH_BYTES = 2 * MAX_EVENT_BYTES


class Event(BaseModel):
    """A payload. `type` ends in its version; readers ignore fields that they do not know."""

    type: ClassVar[str]


def _or_none(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


class Envelope(BaseModel):
    """What a consumer needs of a CloudEvents 1.0 message in structured mode."""

    id: Text
    source: Name
    type: Name
    subject: Name | None = None
    aggregateseq: Annotated[int, Field(strict=True, ge=1, lt=2**63)] | None = None
    # Nothing depends on these two, so a malformed one is dropped and its event is not.
    time: Annotated[datetime | None, WrapValidator(_or_none)] = None
    traceparent: Annotated[str | None, WrapValidator(_or_none)] = None
    data: Any = None
