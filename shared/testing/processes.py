"""Child processes that log to a file and never outlive their launcher."""

import atexit
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL

import psutil

from . import reaper
from .preloading import Forked, can_fork
from .waiting import until

NOBODY = 65534

Command = Sequence[str | Path]


class LaunchError(Exception):
    pass


def unprivileged(command: Command) -> Command:
    """PostgreSQL refuses to run as root. `nobody` keeps one capability, to reach a folder under root's home."""
    if os.geteuid() != 0:
        return command
    if not shutil.which("setpriv"):
        raise LaunchError("running as root needs `setpriv` from util-linux; or run as an ordinary user")
    keep = ["--securebits=+no_setuid_fixup", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *keep, *command]


def make_unprivileged_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)


def run(command: Command, env: Mapping[str, str] | None = None, stdin: str = "") -> str:
    done = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True, cwd="/", timeout=120)
    if done.returncode:
        raise LaunchError(f"a server's tool failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


@cache
def _reaper() -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", reaper.__file__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    )
    atexit.register(process.communicate)
    return process


def _tell_reaper(line: str) -> None:
    if pipe := _reaper().stdin:
        pipe.write(f"{line}\n".encode())


class Process:
    # The fixtures set it. The local stack, the drills and the benchmark start each process from nothing.
    preloads = False

    def __init__(self, command: Command, log: Path, env: Mapping[str, str] | None = None) -> None:
        self.log = log
        self._command, self._env = command, env
        self._child: subprocess.Popen[bytes] | Forked | None = None

    def spawn(self) -> None:
        env, cwd = os.environ if self._env is None else self._env, self.log.parent
        with self.log.open("ab") as output:
            if self.preloads and list(self._command[:2]) == [sys.executable, "-m"] and can_fork(env, cwd):
                self._child = Forked(self._command[2:], env, cwd, self.log, self.log)
            else:
                # A session of its own: Ctrl-C reaches only the launcher, which then stops things in order.
                self._child = subprocess.Popen(
                    self._command, env=env, cwd=cwd, stdin=DEVNULL, stdout=output, stderr=output, start_new_session=True
                )
        _tell_reaper(f"+{self._child.pid}")

    @property
    def pid(self) -> int:
        assert self._child, "the process was never started"
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def wait_until(self, what: str, probe: Callable[[], object], seconds: float = 120) -> None:
        """Like `until`, but fails at once, with the end of the log, if the process exits."""

        def check() -> object:
            if not self.running:
                tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-10:])
                raise LaunchError(f"it exited while waiting for: {what}. {self.log} ends:\n{tail}")
            return probe()

        until(what, check, seconds)

    def wait(self) -> int:
        """For a process that ends by itself. Returns the exit code."""
        assert self._child, "the process was never started"
        code = self._child.wait()
        self.kill()
        return code

    def _signal_family(self, number: signal.Signals) -> None:
        if self.running:
            parent = psutil.Process(self.pid)
            parent.send_signal(number)
            for child in parent.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)

    def pause(self) -> None:
        self._signal_family(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_family(signal.SIGCONT)

    def kill(self) -> None:
        if self._child:
            if self.running:
                with suppress(psutil.NoSuchProcess):
                    reaper.kill_family(psutil.Process(self.pid))
            self._child.wait()
            _tell_reaper(f"-{self.pid}")

    def stop(self, seconds: float = 20, how: signal.Signals = signal.SIGTERM) -> int | None:
        """Asks it to exit, and kills it if it has not in time. Returns the exit code."""
        if self._child and self.running:
            self._child.send_signal(how)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(seconds)
        self.kill()
        return self._child.poll() if self._child else None
