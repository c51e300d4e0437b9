"""docs/python.md is the list of the names that a service may build on."""

import ast
import re
from importlib import import_module

from orderflow.scaffold.templates import fill
from shared.topology import Service
from tests.support import ROOT

ROWS = re.findall(r"(?m)^\| `(shared[\w.]*)` \|([^|]*)", (ROOT / "docs/python.md").read_text())
DOCUMENTED = {(module, name) for module, cell in ROWS for name in re.findall(r"`(\w+)`", cell)}


def test_every_documented_name_exists():
    assert ("shared.outbox", "add") in DOCUMENTED
    assert {(module, name) for module, name in DOCUMENTED if not hasattr(import_module(module), name)} == set()


def undocumented(source):
    """What the code takes from `shared`, by an import or as an attribute of an imported module, that is not listed."""
    nodes, used, modules = list(ast.walk(ast.parse(source))), set(), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            used |= {(alias.name, "*") for alias in node.names}
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (path := f"{node.module}.{alias.name}") in dict(DOCUMENTED):
                modules[alias.asname or alias.name] = path
            else:
                used.add((node.module, alias.name))
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            used.add((modules[node.value.id], node.attr))
    # The contracts belong to the services.
    return {f"{module}.{name}" for module, name in used - DOCUMENTED if re.match(r"shared\b(?!\.contracts)", module)}


def test_each_way_to_reach_an_undocumented_name_is_noticed():
    source = "import shared.runner\nfrom shared.app import _App\nfrom shared import outbox\noutbox.add, outbox.relay"
    assert undocumented(source) == {"shared.runner.*", "shared.app._App", "shared.outbox.relay"}


def test_services_the_scaffold_and_the_guide_use_only_documented_names():
    sources = {path: path.read_text() for path in ROOT.glob("*_service/**/*.py")}
    service = Service("sample", "sample_service", 8000)
    for template in ("main", "settings", "models", "handlers", "jobs", "routes", "migration", "test"):
        sources[template] = fill(template, service)
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    sources |= enumerate(re.findall(r"(?s)```python title=.*?\n(.*?)```", manual))
    assert {where: names for where, source in sources.items() if (names := undocumented(source))} == {}
