"""Where code was when its time ran out."""

import asyncio
from traceback import walk_tb
from types import TracebackType
from typing import Any


def traceback_of_waiting(task: asyncio.Task[Any]) -> TracebackType | None:
    """The task's own `get_stack` gives only the outermost coroutine."""
    frames = []
    awaited: object = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append(frame)
        awaited = getattr(awaited, "cr_await", None)
    traceback = None
    for frame in reversed(frames):
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno)
    return traceback


def last_line_in(traceback: TracebackType | None, module: str) -> str | None:
    """The innermost line that belongs to this module's top package, and so not to a library."""
    package, found = module.partition(".")[0], None
    for frame, line in walk_tb(traceback):
        if (name := frame.f_globals.get("__name__", "")).partition(".")[0] == package:
            found = f"line {line} of {name}, in {frame.f_code.co_name}"
    return found
