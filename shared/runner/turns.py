"""Which call gets the next connection."""

import asyncio
from collections import Counter

from .work import WorkType


class Turns:
    """A call needs a turn to use a connection. The next one goes to the type that has the fewest.

    The last quarter go only to a type that has none, so a few types that hang cannot take them all.
    """

    def __init__(self, count: int) -> None:
        self._free, self._reserved = count, count // 4
        self._waiting: dict[asyncio.Event, WorkType] = {}
        self._held = Counter[WorkType]()

    def ask(self, work: WorkType) -> asyncio.Event:
        """The event is set when the turn has come."""
        self._waiting[turn := asyncio.Event()] = work
        self._share_out()
        return turn

    def end(self, work: WorkType, turn: asyncio.Event) -> None:
        if not self._waiting.pop(turn, None):
            self._held[work] -= 1
            self._free += 1
            self._share_out()

    def _share_out(self) -> None:
        while self._waiting and self._free:
            turn, work = min(self._waiting.items(), key=lambda waiting: self._held[waiting[1]])
            if self._held[work] and self._free <= self._reserved:
                return
            del self._waiting[turn]
            self._held[work] += 1
            self._free -= 1
            turn.set()
