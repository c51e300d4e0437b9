"""What the people who run the system do in the middle of `chaos`: they upgrade it, and pause and resume its work."""

import random
from contextlib import suppress

import httpx

from orderflow.shop.drills import paced_release
from orderflow.shop.drills.paced_release import MAX_PER_SECOND, MAX_RUNNING
from orderflow.shop.drills.scene import Scene, expect
from shared.jobs.limits import SLACK_SECONDS
from shared.testing.deployment import Replica
from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE

# The shares of the run after which the next replica is upgraded.
UPGRADES_AT = (0.08, 0.12, 0.16, 0.2)
PAUSE_CHANCE = 0.25
_PAUSES = (
    ("orders", "inbox", "reservation.confirmed.v1"),
    ("orders", "jobs", "tell_shop.v1"),
    ("warehouse", "inbox", "order.created.v1"),
    ("warehouse", "inbox", "order.cancel_requested.v1"),
    ("warehouse", "jobs", "expire_reservation.v1"),
)
_STARTS = "OLD.state <> 'running' AND NEW.state = 'running'"
_RECORD = "INSERT INTO drill_starts SELECT statement_timestamp(), count(*) FROM worker_jobs WHERE state = 'running'"
_PEAKS = """
SELECT max(running), max(in_a_second) FROM (
    SELECT running, count(*) OVER (ORDER BY at RANGE '1 s' PRECEDING) AS in_a_second FROM drill_starts) AS starts
"""


class Operator:
    """The replicas begin on today's code, or on that of an earlier release, and end with limits on the webhook."""

    def __init__(self, scene: Scene, replicas: list[Replica], dice: random.Random) -> None:
        """The replicas must not have been started."""
        self._scene, self._replicas, self._dice = scene, replicas, dice
        self._upgrades = list(zip(UPGRADES_AT, replicas[::2] + replicas[1::2], strict=True))
        self._paused: tuple[str, str, str] | None = None
        self._pauses = 0
        # The events on which the earlier release has used an attempt, as its replicas have logged.
        self.charged_before_upgrade: list[str] = []
        scene.sql("orders", "CREATE TABLE drill_starts (at timestamptz, running int)")
        scene.after_each("orders", "UPDATE ON worker_jobs", _STARTS, _RECORD)
        if folder := scene.options.upgrade_from:
            for replica in replicas:
                replica.env["PYTHONPATH"] = str(folder)

    def take_turn(self, share_of_run: float) -> None:
        """Called between faults. A pause lasts through the next ones."""
        if self._paused:
            self._switch("resume", *self._paused)
            self._paused = None
        while self._upgrades and share_of_run >= self._upgrades[0][0]:
            self._upgrade(self._upgrades.pop(0)[1])
        if not self._upgrades and share_of_run < 1 and self._dice.random() < PAUSE_CHANCE:
            self._paused, self._pauses = self._dice.choice(_PAUSES), self._pauses + 1
            self._switch("pause", *self._paused)

    def _upgrade(self, replica: Replica) -> None:
        replica.stop()
        if self._scene.options.upgrade_from:
            retries = replica.logged("event retrying")
            self.charged_before_upgrade += [each["event_id"] for each in retries if each["level"] == "error"]
        replica.env["PYTHONPATH"] = self._scene.environment.get("PYTHONPATH", "")
        replica.env[SERVICES_VARIABLE] = f"{paced_release.__name__}.services:SERVICES"
        replica.start()
        if not self._upgrades:
            # Until now, replicas without the limits were running.
            self._scene.sql("orders", "DELETE FROM drill_starts")

    def _switch(self, action: str, service: str, kind: str, work_type: str) -> None:
        replica = next(each for each in self._replicas if each.service.name == service)

        def is_taken() -> bool:
            with suppress(httpx.TransportError):
                return replica.http.post(f"/ops/{kind}/{action}", json={"type": work_type}).is_success
            return False

        until(f"{service} to {action} {work_type}", is_taken, 120)

    def expect_limits_kept(self) -> None:
        [(running, in_a_second)] = self._scene.sql("orders", _PEAKS)
        expect(running <= MAX_RUNNING, f"at most {MAX_RUNNING} webhooks at once, not {running}")
        allowed = 1 + MAX_PER_SECOND * (1 + SLACK_SECONDS)
        expect(in_a_second <= allowed, f"at most {allowed:.0f} webhooks to start in a second, not {in_a_second}")
        self._scene.notes.append(
            f"Every replica was upgraded, and work was paused {self._pauses} times."
            f" At most {running} webhooks ran at once, and {in_a_second} started in a second."
        )
