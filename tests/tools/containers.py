"""Two stand-ins for a container. `run` waits for a command of `orderflow`, and `process` prepares one that stays."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import psutil

from shared.testing.binaries import system_program
from shared.testing.deployment import clean_environment
from shared.testing.processes import Process
from shared.testing.waiting import until
from tests.support import ROOT, orderflow, run

DOCKERFILE = (ROOT / "Dockerfile").read_text()


class Checkout:
    """The code as it is installed for the tests, which costs no time."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, arguments, env):
        return orderflow(*arguments, cwd=self.folder, env=env)

    def python(self, arguments):
        return run(sys.executable, *arguments, cwd=self.folder, check=False)

    def process(self, arguments, env, log):
        return Process([sys.executable, "-m", "orderflow", *arguments], self.folder / log, clean_environment() | env)

    def terminate(self, process):
        return process.stop()


class Image:
    """What the Dockerfile builds, run by bubblewrap under the limits that compose and the manifests set."""

    def __init__(self, folder):
        self.folder, self._app = folder, folder / "app"
        self._entrypoint = json.loads(_instruction("ENTRYPOINT"))
        # The Python that runs the tests stands in for the base image's.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        install = _instruction("RUN").replace("/app", str(self._app))
        run("sh", "-c", install, cwd=_build_context(folder / "src"), env={"PATH": path})

    def _sandboxed(self, command, env):
        bubblewrap, libraries = system_program("bwrap", "bubblewrap")
        user, group = _instruction("USER").split(":")
        line = ["env", *(f"{name}={value}" for name, value in libraries.items()), bubblewrap, "--die-with-parent"]
        line += ["--unshare-user", "--uid", user, "--gid", group, "--cap-drop", "ALL", "--unshare-pid", "--as-pid-1"]
        for folder in ("/usr", "/lib", "/lib64", "/bin", sys.base_prefix, self._app):
            line += ["--ro-bind-try", folder, folder]
        line += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
        line += ["--clearenv"]
        for name, value in {"PATH": f"{self._app}/bin:/usr/bin", "HOME": "/", **env}.items():
            line += ["--setenv", name, value]
        return [*line, *command]

    def run(self, arguments, env):
        return run(*self._sandboxed([*self._entrypoint, *arguments], env), cwd=self.folder, check=False)

    def python(self, arguments):
        return run(*self._sandboxed(["python", *arguments], {}), cwd=self.folder, check=False)

    def process(self, arguments, env, log):
        return Process(self._sandboxed([*self._entrypoint, *arguments], env), self.folder / log)

    def terminate(self, process):
        """The signal goes to the sandbox's process 1, which would ignore it if it had no handler."""
        [first] = psutil.Process(process.pid).children()
        first.terminate()
        until("it to exit", lambda: not process.running)
        return process.wait()


def _instruction(name):
    [argument] = re.findall(rf"(?m)^{name} (.*)", DOCKERFILE)
    return argument


def _build_context(folder):
    """Only what .dockerignore lets through."""
    folder.mkdir()
    for pattern in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        for path in ROOT.glob(pattern):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
    return folder
