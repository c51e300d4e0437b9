"""How a commit, on any session and in any thread, wakes the background loops of its process.

It only saves time. Whatever no commit has announced is found by the next poll.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


class Wakeup:
    def __init__(self) -> None:
        self._loops: dict[Callable[..., None], asyncio.AbstractEventLoop] = {}

    @contextmanager
    def calling(self, listener: Callable[..., None]) -> Iterator[None]:
        """Has the listener called on the running event loop."""
        self._loops[listener] = asyncio.get_running_loop()
        try:
            yield
        finally:
            del self._loops[listener]

    def send(self, *arguments: object) -> None:
        for listener, loop in self._loops.copy().items():
            # The loop may have closed a moment ago, and that must not look like a failed commit.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(listener, *arguments)


# Sent with the lanes of new outbox rows.
NEW_EVENTS = Wakeup()
# Sent for a job or an inbox message that is due.
NEW_WORK = Wakeup()
