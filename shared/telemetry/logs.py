"""One JSON object a line on standard output, for the project's logs and its libraries' alike.

`log.info("...", for_each=[fields, ...])` gives a line for each member of a batch, in one write.
"""

import logging
import sys
import time
from collections.abc import Hashable
from traceback import walk_tb

import structlog
from opentelemetry import trace
from pydantic_core import to_json
from structlog.typing import EventDict, WrappedLogger

from . import tracing
from .errors import describe, traceback_of

_HANDLER_NAME = "json-lines"
# An error that keeps coming from one place has a line each time, and its traceback this often.
TRACEBACK_SECONDS = 60

_errors = logging.getLogger("shared.errors")
_traceback_due_at: dict[Hashable, float] = {}


def report(event: str, error: BaseException, **fields: object) -> None:
    """Logs a fault of the service's code through standard logging, which is where error trackers listen."""
    _errors.error(event, exc_info=error, extra={"fields": fields})


def _expand_report(_: WrappedLogger, __: str, entry: EventDict) -> EventDict:
    """Python's own traceback would quote the input of a payload that is not valid."""
    if (record := entry["_record"]).name == _errors.name:
        _, error, traceback = entry.pop("exc_info")
        entry.update(record.fields, error=describe(error))
        place = type(error), *((frame.f_code, line) for frame, line in walk_tb(traceback))
        if time.monotonic() >= _traceback_due_at.get(place, 0):
            _traceback_due_at[place], entry["traceback"] = time.monotonic() + TRACEBACK_SECONDS, traceback_of(error)
    return entry


def _line(fields: EventDict) -> bytes:
    if traceparent := fields.pop("traceparent", None):
        fields["trace_id"] = traceparent[3:35]
    return to_json(fields, fallback=repr)


def configure(service_name: str, level: str) -> None:
    def render(_: WrappedLogger, method: str, entry: EventDict) -> bytes:
        entry["level"], entry["service"], entry["time"] = method, service_name, round(time.time(), 3)
        if tracing.is_on() and (span := trace.get_current_span().get_span_context()).is_valid:
            entry["trace_id"] = trace.format_trace_id(span.trace_id)
        if not (members := entry.pop("for_each", [{}])):
            raise structlog.DropEvent
        context = structlog.contextvars.get_contextvars()
        return b"\n".join([_line({**context, **member, **entry}) for member in members])

    structlog.configure(
        processors=[structlog.processors.format_exc_info, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.BytesLoggerFactory(),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[
                _expand_report,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,
                structlog.processors.UnicodeEncoder(),
                lambda logger, method, entry: render(logger, method, entry).decode(),
            ]
        )
    )
    # Only the handler of an earlier call is replaced. The application's own handlers and levels stay.
    root = logging.getLogger()
    for earlier in [each for each in root.handlers if each.name == _HANDLER_NAME]:
        root.removeHandler(earlier)
    handler.name = _HANDLER_NAME
    root.addHandler(handler)
    # It logs a traceback for each lost connection, whose cause the supervisor reports once.
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)
