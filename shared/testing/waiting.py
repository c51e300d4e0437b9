import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(what: str, probe: Callable[[], T | None], seconds: float = 45) -> T:
    """Polls until `probe` gives a true value, and returns that."""
    started = time.monotonic()
    while not (value := probe()):
        waited = time.monotonic() - started
        if waited > seconds:
            raise TimeoutError(f"waited {seconds:g} s in vain for: {what}")
        time.sleep(min(0.01 + waited / 10, 0.25))
    return value
