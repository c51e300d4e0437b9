"""A service's log: one JSON object a line on standard output, from structlog and standard logging alike."""

import codecs
import logging
import sys
import time
from collections.abc import Hashable, Iterable
from traceback import format_exception, walk_tb
from typing import Any

import structlog
from pydantic_core import to_json
from structlog.typing import EventDict, WrappedLogger

from .errors import describe, redacted
from .logs import log

# An error that keeps coming from one place has a line each time, and its traceback this often.
TRACEBACK_SECONDS = 60
# The first two log a traceback for each lost connection, whose cause is reported once. httpx logs each URL in full.
_LEVELS = {"aiormq": logging.CRITICAL, "sqlalchemy.pool": logging.CRITICAL, "httpx": logging.WARNING}

_add_exception = structlog.processors.ExceptionRenderer(lambda raised: _traceback_of(redacted(raised[1])))


def _traceback_of(error: BaseException) -> str:
    return "".join(format_exception(error)).rstrip()


def _as_text(value: object) -> str:
    return describe(value) if isinstance(value, BaseException) else repr(value)


class _Json(logging.Formatter):
    def __init__(self, service_name: str) -> None:
        self._service_name = service_name
        self._traceback_due_at: dict[Hashable, float] = {}

    def format(self, record: Any) -> str:
        level = record.levelname.lower()
        if record.name != log.logger.name:
            entry = {"event": record.getMessage().encode(errors="backslashreplace"), "exc_info": record.exc_info}
            return self.render(None, level, entry).decode()
        common = {"event": record.args[0]}
        if record.exc_info:
            kind, error, traceback = record.exc_info
            place = kind.__name__, *((frame.f_code.co_filename, line) for frame, line in walk_tb(traceback))
            if time.monotonic() >= self._traceback_due_at.get(place, 0):
                self._traceback_due_at[place] = time.monotonic() + TRACEBACK_SECONDS
                common["traceback"] = _traceback_of(error)
        return self._lines(level, record.fields, common).decode()

    def render(self, _: WrappedLogger, level: str, entry: EventDict) -> bytes:
        """A line of the service's own code, or of a library."""
        return self._lines(level, [log.context()], _add_exception(None, level, entry))

    def _lines(self, level: str, members: Iterable[EventDict], common: EventDict) -> bytes:
        common.update(level=level, service=self._service_name, time=round(time.time(), 3))
        lines = [{**member, **common} for member in members]
        for line in lines:
            if traceparent := line.pop("traceparent", None):
                line["trace_id"] = traceparent[3:35]
        return b"\n".join([to_json(line, fallback=_as_text) for line in lines])


def configure(service_name: str, level: str) -> None:
    formatter = _Json(service_name)
    structlog.configure(
        processors=[formatter.render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.BytesLoggerFactory(),
        cache_logger_on_first_use=True,
    )
    log.has_one_record_for_batch, log.more_fields = True, structlog.contextvars.get_contextvars
    handler = logging.StreamHandler(codecs.getwriter("utf-8")(sys.stdout.buffer))
    handler.setFormatter(formatter)
    # Only the handler of an earlier call is replaced. The application's own handlers stay.
    for earlier in [each for each in logging.root.handlers if isinstance(each.formatter, _Json)]:
        logging.root.removeHandler(earlier)
    logging.root.addHandler(handler)
    log.logger.setLevel(level.upper())
    for name, least in _LEVELS.items():
        logging.getLogger(name).setLevel(least)
