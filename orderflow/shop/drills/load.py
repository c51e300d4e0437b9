"""Clients that order, cancel and ship, and retry as a careful client would."""

import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import httpx

from orderflow.shop.drills.scene import PLENTY, DrillFailed, Scene, order_body
from shared.ids import new_id
from shared.testing.deployment import Replica
from shared.testing.waiting import until

SKUS = [f"SKU-{number}" for number in range(10)]
SCARCE_UNITS = 150
CLIENTS = 6
GIVE_UP_SECONDS = 120


class Load:
    """Runs while its `with` block does. Every order is retried, with its key, until it gets its 201."""

    def __init__(
        self,
        scene: Scene,
        orders: Sequence[Replica],
        warehouses: Sequence[Replica],
        per_second: float = 150,
        scarce_units: int = SCARCE_UNITS,
    ) -> None:
        self.retries = 0
        # The retries that followed a 503, and not a lost connection.
        self.refusals = 0
        self._scene, self._orders, self._warehouses = scene, orders, warehouses
        self._interval = CLIENTS / per_second
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(CLIENTS)
        # The last SKU runs out, so that some orders are rejected.
        scene.stock(**dict.fromkeys(SKUS, PLENTY) | {SKUS[-1]: scarce_units})

    def __enter__(self) -> Self:
        seeds = (f"{self._scene.options.seed}-{number}" for number in range(CLIENTS))
        self._clients = [self._pool.submit(self._shop, random.Random(seed)) for seed in seeds]
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def await_more(self, count: int) -> None:
        target = len(self._scene.accepted) + count
        until(
            f"{count} more orders to be accepted",
            lambda: len(self._scene.accepted) >= target or any(client.done() for client in self._clients),
            GIVE_UP_SECONDS + count / 10,
        )

    def _shop(self, dice: random.Random) -> None:
        mine: list[str] = []
        due = time.monotonic()
        while not self._stop.wait(due - time.monotonic()):
            # After a stall it catches up, but only so far.
            due = max(due + self._interval, time.monotonic() - 10)
            body = order_body(*dice.sample(SKUS, 2))
            mine.append(self._post(dice, self._orders, "/orders", body, {201}).json()["id"])
            self._scene.accepted.append(mine[-1])
            recent = dice.choice(mine[-5:])
            if dice.random() < 0.15:
                self._post(dice, self._orders, f"/orders/{recent}/cancel", None, {202, 409})
            if dice.random() < 0.15:
                self._post(dice, self._warehouses, f"/reservations/{recent}/ship", None, {200, 404, 409})

    def _post(
        self, dice: random.Random, replicas: Sequence[Replica], path: str, body: object, fine: set[int]
    ) -> httpx.Response:
        headers, started = {"Idempotency-Key": str(new_id())}, time.monotonic()
        while time.monotonic() - started < GIVE_UP_SECONDS:
            try:
                response = dice.choice(replicas).http.post(path, json=body, headers=headers, timeout=2)
                if response.status_code in fine:
                    return response
                if response.status_code != 503:
                    raise DrillFailed(f"POST {path} answered {response.status_code}: {response.text}")
                self.refusals += 1
            except httpx.TransportError:
                pass
            self.retries += 1
            time.sleep(0.05)
        raise DrillFailed(f"POST {path} got no answer for {GIVE_UP_SECONDS} s")
