"""Ends whatever a launcher leaves behind, even if the launcher is killed.

Run as a script, it reads `+pid` and `-pid` lines. When its input closes, it kills those still listed.
"""

import sys
import time
from contextlib import suppress

import psutil


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_family(parent: psutil.Process) -> None:
    """SIGKILL for a process and its descendants. psutil refuses a process id that has been reused."""
    family = [parent]
    with suppress(psutil.NoSuchProcess):
        # Stopped first, so that it starts no child between the listing and the kill.
        parent.suspend()
        family += parent.children(recursive=True)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    while any(map(is_running, family)):
        time.sleep(0.01)


if __name__ == "__main__":
    watched: dict[int, psutil.Process] = {}
    for line in sys.stdin:
        pid = int(line[1:])
        if line.startswith("+"):
            with suppress(psutil.NoSuchProcess):
                watched[pid] = psutil.Process(pid)
        else:
            watched.pop(pid, None)
    for leftover in watched.values():
        kill_family(leftover)
