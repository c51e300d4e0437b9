import os
import time
from uuid import UUID


def new_id() -> UUID:
    """A time-ordered UUID (version 7): indexes grow at one end, and a backlog drains oldest first."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    fraction = nanoseconds * 4096 // 1_000_000
    random = int.from_bytes(os.urandom(8)) >> 2
    return UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | random)
