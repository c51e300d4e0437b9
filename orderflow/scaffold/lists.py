"""Every file that lists the services, and how one more is added to it."""

import ast
import re
from collections.abc import Callable
from pathlib import Path

from orderflow.scaffold.templates import fill
from shared.topology import Service

SERVICES = "shared/contracts/services.py"
KUBERNETES = "deploy/kubernetes/kustomization.yaml"


class NoPlace(Exception):
    """A file no longer has the list that a service is added to."""


def extended(root: Path, service: Service) -> dict[Path, str]:
    """The new text of each file. One that the project has deleted is left out."""
    texts = {}
    for name, extend in _LISTS.items():
        if (path := root / name).exists():
            try:
                texts[path] = extend(path.read_text(encoding="utf-8"), service)
            except (NoPlace, UnicodeDecodeError) as error:
                raise NoPlace(f"{name}: {error}") from None
    return texts


def _insert(text: str, after: str, addition: str, what: str) -> str:
    if not (found := re.search(after, text, re.MULTILINE)):
        raise NoPlace(f"{what} was not found")
    return text[: found.end()] + addition + text[found.end() :]


def _append(text: str, opening: str, item: str, what: str) -> str:
    """To a list in square brackets."""
    comma = "" if re.search(rf"{opening}\s*\]", text, re.MULTILINE) else ", "
    return _insert(text, rf"{opening}[^\]]*?(?=,?\s*\])", comma + item, what)


def _topology(text: str, service: Service) -> str:
    calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    if not (call := next((each for each in calls if ast.unparse(each.func) == "Topology"), None)):
        raise NoPlace("the call of Topology was not found")
    entry = (
        f'Service(name="{service.name}", package="{service.package}", port={service.port},'
        f' publishes=(), subscribes_to={service.subscribes_to}, starts="now",)'
    )
    last = call.args[-1] if call.args else call
    assert last.end_lineno
    assert last.end_col_offset
    source = text.encode()
    end = len(b"".join(source.splitlines(keepends=True)[: last.end_lineno - 1])) + last.end_col_offset
    end, addition = (end, f",\n    {entry}") if call.args else (end - 1, f"{entry},")
    text = (source[:end] + addition.encode() + source[end:]).decode()
    return text.replace("from shared.topology import Topology\n", "from shared.topology import Service, Topology\n")


def _import_contracts(text: str, service: Service) -> str:
    text = _append(text, r"^root_packages = \[", f'"{service.package}"', "import-linter's root_packages")
    top = r'^layers = \[\s*"orderflow",\s*"'
    if re.search(f'{top}shared"', text, re.MULTILINE):
        return _insert(text, top, f'{service.package}", "', "")
    return _insert(text, f'{top}[^"]*', f" | {service.package}", "import-linter's layer of services")


def _compose(text: str, service: Service) -> str:
    password = f"{service.env_prefix}DATABASE_PASSWORD"
    text = _insert(text, r"^ +POSTGRES_PASSWORD:.*\n", f"      {password}: ${{{password}:-}}\n", "POSTGRES_PASSWORD")
    peers = ",".join(f"http://{name.lower()}:8000" for name in re.findall(r"(?m)^ +(\w+)_CONSOLE_PEERS:", text))
    text = re.sub(
        r'(_CONSOLE_PEERS: ")([^"]*)',
        lambda found: f"{found[0]}{',' if found[2] else ''}http://{service.name}:8000",
        text,
    )
    entry = f'{fill("compose", service)}      {service.env_prefix}CONSOLE_PEERS: "{peers}"\n\n'
    return _insert(text, r"^(?=  prometheus:|volumes:)", entry, "the end of its services")


def _kubernetes(text: str, service: Service) -> str:
    text = _append(text, r"^resources: \[", service.name, "resources")
    if "- name: peers\n" not in text:
        return text
    peers = ",".join(f"http://{name.lower()}-api" for name in re.findall(r"(?m)^ +- (\w+)_CONSOLE_PEERS=", text))
    text = re.sub(
        r"_CONSOLE_PEERS=(.*)", lambda found: f"{found[0]}{',' if found[1] else ''}http://{service.name}-api", text
    )
    entry = f"      - {service.env_prefix}CONSOLE_PEERS={peers}\n"
    return _insert(text, r"name: peers\n +literals:\n(?: +- .*\n)*", entry, "the list of peers")


def _scrape_targets(text: str, service: Service) -> str:
    target = f'      - targets: ["{service.name}:8000"]\n        labels: {{service: {service.name}}}\n'
    return _insert(text, r"^    static_configs:\n(?:      .*\n)*", target, "static_configs")


_LISTS: dict[str, Callable[[str, Service], str]] = {
    SERVICES: _topology,
    "pyproject.toml": _import_contracts,
    "docker-compose.yml": _compose,
    "deploy/compose/databases.sql": lambda text, service: f"{text}\n{fill('database', service)}",
    KUBERNETES: _kubernetes,
    "deploy/prometheus/prometheus.yml": _scrape_targets,
}
