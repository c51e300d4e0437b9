"""Errors as the operator sees them, and as a log or an error tracker may have them."""

import re
from collections.abc import Generator
from traceback import walk_tb
from types import FunctionType, TracebackType

from pydantic import ValidationError
from sqlalchemy.exc import StatementError

MAX_DESCRIPTION_LENGTH = 1000
MAX_FRAMES = 50
MAX_CAUSES = 4

# Where PostgreSQL, SQLAlchemy, pydantic and FastAPI begin to quote a row, a statement or an input.
_QUOTATION = re.compile(
    r"(?:DETAIL:|CONTEXT:|QUERY:|LINE \d+:|\[SQL:|\[type=\w+, input_value=|'input':).*?(?=\nHINT:  |\Z)", re.DOTALL
)
# Any part of a URL but its host may be a secret.
_URL = re.compile(r"://(?:[^\s/]*@)?([\w.:\[\]-]*)\S*")
# The messages of these faults are made from the input.
_FAULTS_THAT_QUOTE = ("value_error", "assertion_error", "union_tag_invalid")


def describe_in_full(error: BaseException) -> str:
    """One line for the service's own tables, where the operator reads it. It may quote a row."""
    return _line(error, _text(error))


def describe(error: BaseException) -> str:
    """One line for a log, without the values and URLs that libraries quote."""
    return _line(error, _safe_text(error))


def redacted(error: BaseException, causes: int = MAX_CAUSES) -> Exception:
    """A copy with the same name, lines of code and causes, but with text as in `describe` and no frame's variables."""
    kind: type[Exception] = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})
    copy = kind(_tidy(_safe_text(error)))
    for frame, line in reversed(list(walk_tb(error.__traceback__))[-MAX_FRAMES:]):
        code = _no_variables.__code__.replace(co_filename=frame.f_code.co_filename, co_name=frame.f_code.co_name)
        empty = FunctionType(code, {"__name__": frame.f_globals.get("__name__")})().gi_frame
        copy.__traceback__ = TracebackType(copy.__traceback__, empty, -1, line or 0)
    if causes and (cause := _cause_of(error)) and (error.__cause__ or not error.__suppress_context__):
        copy.__cause__ = redacted(cause, causes - 1)
    return copy


def _no_variables() -> Generator[None]:
    """A generator, because that has a frame before it has run."""
    yield


def _cause_of(error: BaseException) -> BaseException | None:
    return error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__


def _unwrapped(error: BaseException) -> BaseException:
    return error.orig if isinstance(error, StatementError) and error.orig else error


def _text(error: BaseException, unsaid: tuple[str, ...] = ()) -> str:
    try:
        if not isinstance(error := _unwrapped(error), ValidationError):
            return str(error)
        faults = [(each["loc"], each["type" if each["type"] in unsaid else "msg"]) for each in error.errors()]
        return "; ".join(f"/{'/'.join(map(str, place))}: {fault}" for place, fault in faults)
    except BaseException:
        return "(its own __str__ fails)"


def _safe_text(error: BaseException, causes: int = MAX_CAUSES) -> str:
    # PostgreSQL's errors of class 22 are about a value, and have it in their very first sentence.
    if (state := str(getattr(_unwrapped(error), "sqlstate", ""))).startswith("22"):
        return f"a value was refused (SQLSTATE {state})"
    text = _text(error, _FAULTS_THAT_QUOTE)
    if causes and (cause := _cause_of(error)):
        # Code often puts the text of the error that it has caught into its own.
        text = text.replace(_text(cause), _safe_text(cause, causes - 1))
    return _URL.sub(r"://\1", _QUOTATION.sub("", text))


def _line(error: BaseException, text: str) -> str:
    return _tidy(f"{type(_unwrapped(error)).__name__}: {text}")


def _tidy(text: str) -> str:
    line = " ".join(text[:MAX_DESCRIPTION_LENGTH].split())
    return line.replace("\x00", "\\x00").encode(errors="backslashreplace").decode()
