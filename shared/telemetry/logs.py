"""The machinery's log lines. They go to standard logging, under the package's name, and the application does the rest.

A record's message is the event and its fields, and its attribute `fields` has the fields alone.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context, ContextVar
from typing import Any

from . import tracing
from .errors import describe, redacted

# Fields for every line of the current task, such as the origin of the event that it handles.
bound = ContextVar[Mapping[str, object]]("log fields")


class Log:
    """`log.info("event", key=value)`.

    `for_each=(fields, ...)` gives a line for each member of a batch. It is not read if nobody wants the lines.
    """

    logger = logging.getLogger(__name__.rsplit(".", 2)[0])
    # Both are for json_logs.py: it writes a batch's lines at once, and adds the fields that a service has bound.
    has_one_record_for_batch = False
    more_fields: Callable[[], Mapping[str, object]] = dict

    def debug(self, event: str, **fields: Any) -> None:
        self._write(logging.DEBUG, event, fields)

    def info(self, event: str, **fields: Any) -> None:
        self._write(logging.INFO, event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._write(logging.WARNING, event, fields)

    def error(self, event: str, error: BaseException, **fields: Any) -> None:
        """An error tracker listens here, and would add the request's body and the URLs that were called.

        It keeps those in context variables, so the record is made in an empty context.
        """
        fields = {**self.context(), **fields, "error": describe(error)}
        Context().run(self._write, logging.ERROR, event, fields, redacted(error))

    def context(self) -> dict[str, object]:
        return {**self.more_fields(), **bound.get({}), **tracing.log_fields()}

    def _write(self, level: int, event: str, fields: dict[str, Any], error: Exception | None = None) -> None:
        if self.logger.isEnabledFor(level):
            members: Iterable[Mapping[str, object]] = fields.pop("for_each", [{}])
            context = self.context()
            lines = [{**context, **member, **fields} for member in members]
            for each in [lines] if lines and self.has_one_record_for_batch else lines:
                self.logger.log(level, "%s %s", event, each, exc_info=error, extra={"fields": each}, stacklevel=3)


log = Log()
