"""Clients that each send their next order as soon as they have an answer, and that obey Retry-After."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count

import uvloop

from orderflow.shop.bench.client import ANSWER_SECONDS, Client, Refused

CLIENTS = 16


@dataclass
class Tally:
    # When each answer came. The first of `accepted` is the start, and is no order.
    accepted: list[float] = field(default_factory=lambda: [time.perf_counter()])
    refused: list[float] = field(default_factory=list)

    def per_second(self, first: int, last: int) -> float:
        return (last - first) / (self.accepted[last] - self.accepted[first])

    def refused_share(self, first: int, last: int) -> float:
        refused = sum(self.accepted[first] < moment <= self.accepted[last] for moment in self.refused)
        return refused / (refused + last - first)


def shop(
    ports: Sequence[int], token: str | None, orders: int, clients: int = CLIENTS, *, best_seller: bool = False
) -> Tally:
    """All keep at it until `orders` are accepted. What is on its way by then is still answered, and tallied."""
    numbers = count()

    async def customer(port: int, tally: Tally, enough: asyncio.Event) -> None:
        with closing(Client(port, token)) as client:
            while not enough.is_set():
                try:
                    await client.place(next(numbers), best_seller=best_seller)
                except Refused as refusal:
                    tally.refused.append(time.perf_counter())
                    if tally.refused[-1] - tally.accepted[-1] > ANSWER_SECONDS:
                        raise
                    with suppress(TimeoutError):
                        await asyncio.wait_for(enough.wait(), refusal.seconds)
                else:
                    tally.accepted.append(time.perf_counter())
                    if len(tally.accepted) > orders:
                        enough.set()

    async def crowd() -> Tally:
        tally, enough = Tally(), asyncio.Event()
        await asyncio.gather(*(customer(ports[index % len(ports)], tally, enough) for index in range(clients)))
        return tally

    return uvloop.run(crowd())
