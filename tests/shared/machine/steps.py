"""Runs tasks until each has ended or is frozen, so that a test decides the order of their steps."""

import asyncio
from dataclasses import dataclass, field


@dataclass(eq=False)
class Frozen:
    replica: object
    # Those of a handler or job, which may lose their lease meanwhile.
    claims: list
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Steps:
    def __init__(self):
        # What goes wrong in the present step, if anything.
        self.fault = None
        self.frozen = []
        self._has_frozen = asyncio.Event()

    async def pass_by(self, point, replica, claims=()):
        if self.fault not in (f"freeze {point}", "freeze everywhere"):
            return
        self.frozen.append(frozen := Frozen(replica, list(claims)))
        self._has_frozen.set()
        try:
            await frozen.woken.wait()
        except asyncio.CancelledError:
            self.frozen.remove(frozen)
            raise

    def wake(self, frozen):
        self.frozen.remove(frozen)
        frozen.woken.set()

    async def come_to_rest(self, replicas):
        """A task freezes in one place at a time, so all is at rest when there are as many frozen as tasks."""
        while len(tasks := [task for each in replicas for task in each.tasks()]) > len(self.frozen):
            self._has_frozen.clear()
            freezing = asyncio.create_task(self._has_frozen.wait())
            ended, _ = await asyncio.wait([freezing, *tasks], timeout=60, return_when=asyncio.FIRST_COMPLETED)
            freezing.cancel()
            assert ended, "a task hangs"
            for task in ended:
                task.result()
