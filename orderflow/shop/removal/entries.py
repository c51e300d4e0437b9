"""Takes the example out of each file that lists services or packages. `scaffold/lists.py` adds to the same lists."""

import ast
import re
import tomllib
from collections.abc import Callable
from pathlib import Path

from orderflow.scaffold.lists import KUBERNETES, SERVICES

# The example's services and their packages, and its modules in `shared.contracts`.
PACKAGES = {"orders": "order_service", "warehouse": "warehouse_service"}
CONTRACTS = ("orders", "reservations")
# What only the example needs, beside the extra `peers`. The tests of `shared` list asyncpg a second time.
DEPENDENCIES = ("standardwebhooks", "asyncpg", "trustme", "jsonschema", "kubernetes-validate", "schemathesis")

_NAME = f"(?:{'|'.join(PACKAGES)})"
_PREFIX = f"{_NAME.upper()}_"


def without_entries(root: Path) -> dict[Path, str]:
    """The new text of each file. One that the project has deleted is left out."""
    paths = {root / name: edit for name, edit in _EDITS.items() if (root / name).exists()}
    texts = {path: edit(path.read_text(encoding="utf-8")) for path, edit in paths.items()}
    if (lock := root / "requirements.lock").exists():
        texts[lock] = _without_unused_pins(lock.read_text(encoding="utf-8"), texts[root / "pyproject.toml"])
    return texts


def _without_item(text: str, item: str) -> str:
    """From each list that has it, with one of the commas beside it."""
    for pattern in (rf"{item}\s*,\s*", rf"\s*,\s*{item}", item):
        text = re.sub(pattern, "", text)
    return text


def _topology(text: str) -> str:
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Call) and re.match(rf"Service\((.*name=)?'{_NAME}'", ast.unparse(node)):
            return _topology(_without_item(text, re.escape(ast.get_source_segment(text, node) or "")))
        if isinstance(node, ast.ImportFrom) and node.module == "shared.contracts":
            kept = [alias for alias in node.names if alias.name not in CONTRACTS]
            if kept != node.names and not re.search(rf"\b({'|'.join(CONTRACTS)})\.[A-Z]", text):
                old, node.names = ast.get_source_segment(text, node) or "", kept
                return _topology(text.replace(old, ast.unparse(node) if kept else ""))
    return text


def _pyproject(text: str) -> str:
    for name in DEPENDENCIES:
        text = re.sub(rf'(?m)^ +"{name}(?![\w-]).*\n', "", text, count=1)
    text = re.sub(r"(?ms)^peers = \[.*?\]\n", "", text)
    package = rf"\b(?:{'|'.join(PACKAGES.values())})\b"
    return _without_item(re.sub(rf"{package} \| | \| {package}", "", text), f'"{package}"')


def _compose(text: str) -> str:
    text = re.sub(rf"(?m)^(?:  #.*\n)*  {_NAME}(?:-[\w-]+)?:\n(?:    .*\n|\n)*", "", text)
    text = re.sub(rf"(?m)^ +{_PREFIX}DATABASE_PASSWORD:.*\n", "", text)
    return re.sub(r"_CONSOLE_PEERS:.*", lambda line: _without_item(line[0], f"http://{_NAME}:8000"), text)


def _kubernetes(text: str) -> str:
    text = re.sub(rf"(?m)^ +- {_PREFIX}.*\n", "", text)
    text = re.sub(r"_CONSOLE_PEERS=.*", lambda line: _without_item(line[0], f"http://{_NAME}-api"), text)
    return re.sub(r"(?m)^resources: \[[^\]]*", lambda found: _without_item(found[0], rf"\b{_NAME}\b"), text)


def _without_unused_pins(lock: str, pyproject: str) -> str:
    """Each line of the lock file ends by naming who needs its package, so no registry has to be asked."""
    project = tomllib.loads(pyproject)["project"]
    extras = project.get("optional-dependencies", {}).values()
    declared = [*project["dependencies"], *(each for extra in extras for each in extra)]
    needed = {re.sub(r"[_.]", "-", re.split(r"[^\w.-]", each)[0]).lower() for each in declared}
    pins = re.findall(r"(?m)^([\w-]+)==.*# via (.*)", lock)
    while more := {name for name, users in pins if needed & set(users.split(", "))} - needed:
        needed |= more

    def kept(pin: re.Match[str]) -> str:
        users = [user for user in pin[3].split(", ") if user in needed or user.endswith(".toml)")]
        return f"{pin[1]}{', '.join(users)}\n" if pin[2] in needed else ""

    return re.sub(r"(?m)^(([\w-]+)==.*# via )(.*)\n", kept, lock)


_EDITS: dict[str, Callable[[str], str]] = {
    SERVICES: _topology,
    "pyproject.toml": _pyproject,
    "docker-compose.yml": _compose,
    "deploy/compose/databases.sql": lambda text: re.sub(rf"\n\\getenv {_NAME}_(?:.+\n)+", "", text),
    KUBERNETES: _kubernetes,
    "deploy/prometheus/prometheus.yml": lambda text: re.sub(rf'(?m)^ +- targets: \["{_NAME}:.*\n.*\n', "", text),
}
