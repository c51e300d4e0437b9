"""A copy of the repository, in which a test does what the manual says."""

import ast
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from orderflow.scaffold import tidy
from shared.contracts.services import SERVICES
from tests.support import ROOT, copy_repository, orderflow, run

BIN = Path(sys.executable).parent
NAMES = {service.name for service in SERVICES.ours}
only_in_the_original = pytest.mark.skipif({"orders", "warehouse"} != NAMES, reason="this fork has its own services")


class Fork:
    def __init__(self, folder, origin=None):
        """A copy of this repository, or of another fork's root, inside `folder`."""
        self.root = shutil.copytree(origin, folder / "fork") if origin else copy_repository(folder / "fork")
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        self.env = {"PYTHONPATH": str(self.root), "PATH": path}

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
        done = self.run_line("orderflow remove-example")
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

    def follow(self, text):
        """Applies each block that has a title, which for code is the path of its file."""
        blocks = re.findall(r'```(\w+) title="(.+)" ?(append|merge)?\n((?s:.*?))```', text)
        assert blocks
        for language, title, mode, code in blocks:
            path = self.root / title
            if language == "sh":
                for line in code.splitlines():
                    self.run_line(line)
            elif language == "diff":
                for hunk in code.split("@@\n"):
                    sides = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
                    self.replace(title, *sides)
            elif mode == "merge":
                path.write_text(_merged(path.read_text(), code))
                tidy(self.root, [path])
            else:
                path.write_text(f"{path.read_text()}\n\n{code}" if mode else code)


def page(name):
    return (ROOT / f"docs/{name}.md").read_text()


def _merged(before, code):
    """As a reader would: the imports go to the top, and the rest to the end, in place of what has the same name."""
    imports, _, rest = code.partition("\n\n\n")
    names, lines = {node.name for node in ast.parse(rest).body}, before.splitlines(True)
    for node in reversed(ast.parse(before).body):
        if getattr(node, "name", None) in names:
            del lines[(node.decorator_list or [node])[0].lineno - 1 : node.end_lineno]
    return f"{imports}\n{''.join(lines)}\n\n{rest}"
