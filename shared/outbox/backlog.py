"""Which lanes the relay should look at next."""

import asyncio
import time
from collections.abc import Container, Iterable
from itertools import islice

from ..database import Database

# The longest that an event waits when no commit or stream has named its lane.
RELAY_POLL_SECONDS = 1.0
# The same while a CDC stream names every insert.
RELAY_STREAMING_SWEEP_SECONDS = 30.0
# A streamed row may not be visible yet.
RELAY_AFTER_MISS_SECONDS = 0.1
MAX_HINTS = 5000
SWEEP_WINDOW = 2000

# Each step reads one window of the index and resumes after its last lane, so it jumps over the rest of a
# long blocked lane. The step's cost never depends on the size of the table.
_SWEEP_STEP = """
WITH window_rows AS (
    SELECT lane, sequence, state FROM outbox_messages
    WHERE state IN ('pending', 'failed') AND lane {after} %(cursor)s ORDER BY lane, sequence
    -- The subquery hides the number. A planner with no statistics takes a new backlog for less than one window,
    -- and would then read and sort all of it at every step.
    LIMIT (SELECT %(window)s)
), heads AS (
    SELECT DISTINCT ON (lane) lane, state FROM window_rows ORDER BY lane, sequence
)
SELECT json_agg(lane) FILTER (WHERE state = 'pending'), max(lane),
    (SELECT lane FROM outbox_messages WHERE state IN ('pending', 'failed') ORDER BY lane DESC LIMIT 1)
FROM heads
"""


class Backlog:
    """Names every lane that has an event to send, sooner or later, in bounded memory.

    Commits and the CDC stream give hints. The sweep reads the table, which is the truth, and finds what they missed.
    """

    def __init__(self, database: Database) -> None:
        self.changed = asyncio.Event()
        # While a CDC stream reports every insert, an idle table is swept only rarely.
        self.streamed = False
        self._database = database
        self._lanes: dict[str, None] = {}
        self._cursor: str | None = None
        self._sweep_ends_at_lane: str | None = None
        self._sweep_found_work = False
        self._next_sweep = 0.0
        self._pause = RELAY_STREAMING_SWEEP_SECONDS

    def __len__(self) -> int:
        return len(self._lanes)

    def hint(self, lanes: Iterable[str]) -> None:
        if len(self._lanes) < MAX_HINTS:
            self._lanes.update(dict.fromkeys(islice(lanes, MAX_HINTS)))
        if len(self._lanes) >= MAX_HINTS:
            self.sweep_within(0)
        self.changed.set()

    def take(self, limit: int, in_flight: Container[str]) -> list[str]:
        lanes = list(islice((lane for lane in self._lanes if lane not in in_flight), limit))
        for lane in lanes:
            del self._lanes[lane]
        return lanes

    def missed(self) -> None:
        """A lane had nothing to claim. A streamed row may not be visible yet, or another relay has it."""
        self._pause = RELAY_AFTER_MISS_SECONDS if self.streamed else RELAY_POLL_SECONDS
        self.sweep_within(self._pause)

    def sweep_within(self, seconds: float) -> None:
        self._next_sweep = min(self._next_sweep, time.monotonic() + seconds)
        self.changed.set()

    def seconds_until_sweep(self) -> float:
        if len(self._lanes) >= MAX_HINTS:
            return RELAY_POLL_SECONDS
        return 0 if self._cursor is not None else max(0, self._next_sweep - time.monotonic())

    async def sweep_step(self) -> None:
        starting = self._cursor is None
        if starting:
            self._next_sweep = time.monotonic() + RELAY_STREAMING_SWEEP_SECONDS
        [(lanes, reached, last)] = await self._database.query(
            _SWEEP_STEP.format(after=">=" if starting else ">"),
            cursor=self._cursor or "",
            window=SWEEP_WINDOW,
        )
        if starting:
            # A fixed end, or a steady flow of new lanes would keep the sweep from returning to old ones.
            self._sweep_ends_at_lane, self._sweep_found_work = last, False
        self._lanes.update(dict.fromkeys(lanes or ()))
        self._sweep_found_work |= bool(lanes)
        finished = reached is None or reached >= (self._sweep_ends_at_lane or "")
        self._cursor = None if finished else reached
        if finished:
            quiet = self.streamed and not self._sweep_found_work
            self._pause = min(self._pause * 2, RELAY_STREAMING_SWEEP_SECONDS if quiet else RELAY_POLL_SECONDS)
            self.sweep_within(self._pause)
