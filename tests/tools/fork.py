"""A copy of the repository, in which a test does what docs/forking.md says."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from shared.contracts.services import SERVICES
from tests.support import ROOT, copy_repository, orderflow, run

BIN = Path(sys.executable).parent
SECTIONS = {part.partition("\n")[0]: part for part in (ROOT / "docs/forking.md").read_text().split("\n## ")}
NAMES = {service.name for service in SERVICES}
only_in_the_original = pytest.mark.skipif({"orders", "warehouse"} != NAMES, reason="this fork has its own services")


class Fork:
    def __init__(self, folder, origin=None):
        """A copy of this repository, or of another fork's root, inside `folder`."""
        self.root = shutil.copytree(origin, folder / "fork") if origin else copy_repository(folder / "fork")
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        self.env = {"PYTHONPATH": str(self.root), "PATH": path}
        # What was typed in: the lines of a titled block that were not in the file before. Tests and blank lines aside.
        self.written_by_hand = []

    def run(self, *command):
        return run(*command, cwd=self.root, env=self.env)

    def orderflow(self, *arguments):
        return orderflow(*arguments, cwd=self.root, env=self.env)

    def run_line(self, line):
        """A line for the shell. `orderflow` is forked with its libraries loaded, which saves seconds."""
        if not line.startswith("orderflow "):
            return self.run("sh", "-ec", line)
        done = self.orderflow(*shlex.split(line)[1:])
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def remove_example(self):
        """Returns the folder with what was there before."""
        done = orderflow("remove-example", cwd=self.root, env=self.env)
        assert done.returncode == 0, done.stderr
        # The original is installed too, and would otherwise stand in for a package that was removed.
        for package in ("order_service", "warehouse_service"):
            (self.root.parent / f"{package}.py").write_text("raise ImportError('it was removed')\n")
        self.env["PYTHONPATH"] += f":{self.root.parent}"
        archive = Path(re.search(r"before is in (.*)", done.stdout)[1]).rename(self.root.parent / "before.tar")
        (before := self.root.parent / "before").mkdir()
        run("tar", "-xf", archive, cwd=before)
        return before

    def pytest(self, *arguments):
        return self.run(BIN / "pytest", "-q", f"--basetemp={self.root.parent / 'inner'}", *arguments).stdout

    def lint(self):
        """As `make lint`, but mypy starts from this repository's cache."""
        if (ROOT / ".mypy_cache").exists() and not (self.root / ".mypy_cache").exists():
            run("cp", "-r", ROOT / ".mypy_cache", self.root, cwd=ROOT)
        for command in ("ruff check .", "ruff format --check .", "mypy", "lint-imports"):
            self.run(*command.split())
        self.run_line("orderflow contracts --strict")

    def files(self):
        paths = (path for path in self.root.rglob("*") if "__pycache__" not in path.parts)
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def replace(self, name, old, new):
        path = self.root / name
        assert path.read_text().count(old) == 1, old
        path.write_text(path.read_text().replace(old, new))

    def follow(self, section):
        for language, title, append, code in re.findall(
            r'```(\w+) title="(.+)"( append)?\n((?s:.*?))```', SECTIONS[section]
        ):
            if language == "sh":
                for line in code.splitlines():
                    self.run_line(line)
                continue
            path = self.root / title
            before = path.read_text() if path.exists() else ""
            if language == "diff":
                for hunk in code.split("@@\n"):
                    sides = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
                    self.replace(title, *sides)
            else:
                path.write_text(f"{before}\n\n{code}" if append else code)
            if not title.startswith("tests/"):
                old = before.splitlines()
                self.written_by_hand += [line for line in path.read_text().splitlines() if line and line not in old]
