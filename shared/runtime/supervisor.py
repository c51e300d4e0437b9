"""Background loops that outlive any outage."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from ..runner.waiting import wait_for
from ..telemetry.errors import describe
from ..telemetry.logs import log

# Between restarts of a task whose server is away.
MAX_RESTART_PAUSE_SECONDS = 5.0
# A lasting fault is logged again this often.
REPEAT_WARNING_SECONDS = 300


async def supervise(name: str, work: Callable[[], Awaitable[None]], stop: asyncio.Event) -> None:
    """Runs `work` until `stop`, starting it afresh after any error. A lasting error is logged once."""
    backoff, last_cause, last_logged = 0.1, "", 0.0
    while not stop.is_set():
        started = time.monotonic()
        try:
            await work()
        except Exception as error:
            cause, failed = describe(error), time.monotonic()
            if failed - started > MAX_RESTART_PAUSE_SECONDS:
                backoff, last_cause = 0.1, ""
            if cause != last_cause or failed - last_logged > REPEAT_WARNING_SECONDS:
                log.warning("interrupted, will keep trying", task=name, error=cause)
                last_cause, last_logged = cause, failed
            await wait_for(stop, backoff * random.uniform(0.5, 1))
            backoff = min(backoff * 2, MAX_RESTART_PAUSE_SECONDS)
