"""`orderflow stop` and `orderflow start`: one part of the local stack goes away and returns, while the rest runs.

The processes belong to `orderflow up`. So a command leaves it a request in the stack's folder, and awaits the answer.
"""

import json
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from orderflow.console import fail, out
from orderflow.local_data import require_running
from shared.ids import new_id
from shared.testing.processes import LaunchError

LOOK_EVERY_SECONDS = 0.1
_REQUESTS = "requests"

Action = Literal["stop", "start"]


class Part(NamedTuple):
    is_running: Callable[[], bool]
    start: Callable[[], object]
    stop: Callable[[], object]
    log: Path


class Switches:
    """The side of `orderflow up`."""

    def __init__(self, folder: Path, parts: Mapping[str, Part]) -> None:
        self._requests, self._parts = folder / _REQUESTS, parts
        self._running = {name for name, part in parts.items() if part.is_running()}
        # What was asked of an earlier run is not for this one.
        shutil.rmtree(self._requests, ignore_errors=True)
        self._requests.mkdir()

    def look(self) -> None:
        """Does what has been asked, and tells of each part that has stopped since the last look."""
        for request in self._requests.glob("*.request"):
            _write(request.with_suffix(".answer"), self._switch(*json.loads(request.read_text())))
            request.unlink()
        running = {name for name, part in self._parts.items() if part.is_running()}
        for name in self._running - running:
            out.print(f"{name} has stopped, and `orderflow start {name}` starts it. Its log: {self._parts[name].log}")
        self._running = running

    def _switch(self, action: Action, name: str) -> str | None:
        """Returns what went wrong, if anything."""
        if not (part := self._parts.get(name)):
            return f"choose one of: {', '.join(self._parts)}"
        try:
            if action == "stop":
                part.stop()
            elif not part.is_running():
                part.start()
                out.print(f"{name} has started.")
        except (LaunchError, TimeoutError) as error:
            return f"{name} did not {action}: {error}"
        return None


def ask(folder: Path, action: Action, name: str) -> None:
    """The side of the commands."""
    name = name.strip().lower()
    request = folder / _REQUESTS / f"{new_id()}.request"
    answer = request.with_suffix(".answer")
    require_running(folder)
    if request.parent.exists():
        _write(request, [action, name])
    while request.exists():
        time.sleep(LOOK_EVERY_SECONDS)
        require_running(folder)
    if not answer.exists():
        fail("the local stack is still starting. Try again once `orderflow up` has printed its addresses.")
    error = json.loads(answer.read_text())
    answer.unlink()
    if error:
        fail(error)
    out.print(f"{name} is stopped. `orderflow start {name}` starts it." if action == "stop" else f"{name} is running.")


def _write(path: Path, content: object) -> None:
    """Under another name first, so that the other side never reads half of it."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content))
    draft.rename(path)
