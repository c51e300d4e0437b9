"""Renews leases from a thread, so that code which blocks the event loop is not taken for dead and run a second time."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ..database import Database
from .claims import LEASE_SECONDS, Claim, Table, renew

RENEW_SECONDS = LEASE_SECONDS / 5


@contextmanager
def renewing(url: str, in_flight: Callable[[], Mapping[Table, Sequence[Claim[Any]]]]) -> Iterator[None]:
    """`in_flight` is called from the other thread, which has an event loop and a connection of its own."""
    is_over = threading.Event()

    async def keep_renewing() -> None:
        database = Database(url, pool_size=1)
        while not is_over.is_set():
            await asyncio.sleep(RENEW_SECONDS)
            for table, claims in in_flight().items():
                # Most work is over sooner, and needs no renewal.
                if old := [claim for claim in claims if time.monotonic() - claim.claimed_at > RENEW_SECONDS]:
                    # The scheduler reports an outage. If a lease runs out meanwhile, its token keeps the work safe.
                    with suppress(Exception):
                        await renew(database, table, old)
        await database.close()

    threading.Thread(target=lambda: asyncio.run(keep_renewing()), name="leases", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
