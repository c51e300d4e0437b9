"""Who runs when. Contenders take turns, so that a change in the machine's pace hits them alike."""

import time
from collections.abc import Callable, Mapping

from orderflow.shop.bench.results import LEAD, Row

MOST_ROUNDS = 15
# No further round starts after this long, which bounds the length of a run.
FURTHER_SECONDS = 30

Turns = Mapping[Row, Callable[[], float]]


def take_turns(turns: Turns, rounds: int | None) -> None:
    """Without `rounds`, a row that is too close to call runs on with its rivals."""
    for number in range(rounds or LEAD):
        _round(turns, number)
    if rounds is None:
        deadline = time.monotonic() + FURTHER_SECONDS
        for number in range(LEAD, MOST_ROUNDS):
            wanted = {each for row in turns if row.too_close_to_call for each in (row, *row.rivals)}
            if not wanted or time.monotonic() > deadline:
                return
            _round({row: measure for row, measure in turns.items() if row in wanted}, number)


def _round(turns: Turns, number: int) -> None:
    # Every other round runs backwards, so that nobody always follows the same contender.
    for row in reversed(list(turns)) if number % 2 else turns:
        row.record(turns[row]())
