import ast
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {path.parent.name for path in ROOT.glob("*/__init__.py")}
providers = cache(packages_distributions)


def names(requirements):
    return {re.sub(r"[_.]", "-", re.match(r"[\w.-]+", each)[0]).lower() for each in requirements}


def imported(path):
    """Each library that the file imports, with the names of the distributions that provide it."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    packages = {module.partition(".")[0] for module in modules} - OURS - sys.stdlib_module_names
    return {package: names(providers().get(package, ())) for package in packages}


def undeclared(paths, requirements):
    return {
        f"{path.relative_to(ROOT)}: {package}"
        for path in paths
        for package, distributions in imported(path).items()
        if not distributions & names(requirements)
    }


def test_what_runs_in_production_imports_only_its_dependencies():
    paths = {path for package in OURS - {"tests", "orderflow"} for path in ROOT.glob(f"{package}/**/*.py")}
    paths -= set(ROOT.glob("shared/testing/**/*.py"))
    assert undeclared(paths, PROJECT["dependencies"]) == set()
    assert undeclared([ROOT / "shared/migrations/history.py"], ["psycopg", "sqlalchemy"]) == {
        "shared/migrations/history.py: alembic"
    }


def test_tools_and_tests_import_only_what_is_declared():
    extras = [each for extra in PROJECT["optional-dependencies"].values() for each in extra]
    paths = {path for package in OURS for path in ROOT.glob(f"{package}/**/*.py")}
    # It runs in an environment of its own.
    paths -= set(ROOT.glob("tests/shared/library/application/**/*.py"))
    assert undeclared(paths, PROJECT["dependencies"] + extras) == set()
