"""An outage fails every request in the same way. The log gets one line for it, and not one for each request."""

import time
from dataclasses import dataclass

from ..database.errors import sqlstate
from ..runtime.supervisor import REPEAT_WARNING_SECONDS
from ..telemetry.errors import describe
from ..telemetry.logs import log

# A fault that returns after this long is a new outage.
OVER_AFTER_SECONDS = 30


@dataclass
class _Outage:
    logged_at: float
    seen_at: float
    repeats: int = 0


# By the kind of error and not its text, which for a full disk names a different file each time.
_outages: dict[str, _Outage] = {}


def warn(message: str, error: Exception) -> None:
    kind, now = sqlstate(error) or type(error).__name__, time.monotonic()
    known = _outages.get(kind)
    if known and now - known.seen_at < OVER_AFTER_SECONDS and now - known.logged_at < REPEAT_WARNING_SECONDS:
        known.seen_at, known.repeats = now, known.repeats + 1
    else:
        log.warning(message, error=describe(error), repeats_since_last_line=known.repeats if known else 0)
        _outages[kind] = _Outage(now, now)
