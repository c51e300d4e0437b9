from pydantic import ValidationError
from sqlalchemy.exc import DBAPIError

MAX_DESCRIPTION_LENGTH = 1000


def describe(error: BaseException) -> str:
    """An error as one short line that is safe to log and to store."""
    if isinstance(error, DBAPIError) and error.orig:
        error = error.orig
    if isinstance(error, ValidationError):
        text = "; ".join(f"/{'/'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
    else:
        text = str(error)
    line = " ".join(f"{type(error).__name__}: {text}"[:MAX_DESCRIPTION_LENGTH].split())
    return line.replace("\x00", "\\x00").encode(errors="backslashreplace").decode()
