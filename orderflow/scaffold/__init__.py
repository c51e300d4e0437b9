"""`orderflow new-service`. Everything is worked out first and written last, so that an error changes nothing."""

import re
import subprocess
import sys
from contextlib import ExitStack
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

from orderflow.console import SERVICES, fail, out
from orderflow.scaffold import lists
from orderflow.scaffold.templates import fill
from shared.topology import Service, topic_of

FIRST_PORT = 8000
# A name becomes a package, a variable's prefix, a database role, a host and a YAML key. All must accept it.
_NAME = re.compile(r"[a-z][a-z0-9]{1,29}")
_TOPIC = re.compile(r"[a-z0-9][a-z0-9_-]{0,99}")
_RESERVED = re.compile(
    r"postgres|rabbitmq|prometheus|orderflow|shared|service|env|pg|otel|public|none|template[01]"
    r"|yes|no|on|off|true|false|null"
)
_FILES = {
    **{f"{{package}}/{name}.py": name for name in ("main", "settings", "models", "handlers", "jobs", "routes")},
    "{package}/__init__.py": "init",
    "migrations/{name}/0001_start.py": "migration",
    "tests/test_{package}.py": "test",
}


def project_root() -> Path:
    root = next((each for each in (Path.cwd(), *Path.cwd().parents) if (each / lists.SERVICES).is_file()), None)
    if root is None:
        fail(f"run this inside the project: there is no {lists.SERVICES} here or above", code=2)
    return root


def create(name: str, topics: list[str]) -> None:
    root = project_root()
    service = _describe(name, topics)
    names = {"name": service.name, "package": service.package}
    new = {root / path.format(**names): fill(template, service) for path, template in _FILES.items()}
    if (root / lists.KUBERNETES).exists():
        overlay = (root / lists.KUBERNETES).parent / service.name / "kustomization.yaml"
        new[overlay] = fill("kustomization", service)
    for path in (root / service.package, root / "migrations" / service.name, *new):
        if path.exists() or path.is_symlink():
            fail(f"the name {service.name} is taken: {path.relative_to(root)} exists", code=2)
    try:
        changed = lists.extended(root, service)
        write_all(new | changed)
    except (lists.NoPlace, OSError) as error:
        fail(f"nothing was changed: {error}")
    tidy(root, [path for path in new | changed if path.suffix == ".py"])
    for path in new | changed:
        out.print(f"{'wrote  ' if path in new else 'changed'} {path.relative_to(root)}")
    for topic in service.subscribes_to:
        if topic not in _listed_topics():
            out.print(f"\nNo service here publishes {topic}. Declare its events in {service.package}/handlers.py.")
    out.print(f"\nNext: `orderflow up --reload`, and `orderflow revision {service.name} -m TEXT` for its tables.")
    out.print(f"Its own settings go in {service.package}/settings.py. docs/tutorial.md goes on from here.")


def tidy(folder: Path, paths: list[Path]) -> None:
    """Puts the imports in order and formats the code as `make lint` wants them, if ruff is installed."""
    if find_spec("ruff"):
        for task in (["check", "--select=I,F401", "--fix"], ["format"]):
            subprocess.run([sys.executable, "-m", "ruff", *task, "--no-cache", *paths], cwd=folder, capture_output=True)


def _describe(typed_name: str, typed_topics: list[str]) -> Service:
    name = typed_name.strip().lower()
    if not _NAME.fullmatch(name):
        fail("a name is 2 to 30 letters (a to z) and digits, with a letter first, such as payments", code=2)
    if _RESERVED.fullmatch(name):
        fail(f"the name {name} means something else to the servers or to their files", code=2)
    if any(service.name == name for service in SERVICES):
        fail(f"the name {name} is taken: it is in {lists.SERVICES}", code=2)
    topics = tuple(dict.fromkeys(" ".join(typed_topics).lower().replace(",", " ").split()))
    for topic in topics:
        _check_topic(topic)
    port = max((service.port + 1 for service in SERVICES.ours), default=FIRST_PORT)
    return Service(name, f"{name}_service", port, subscribes_to=topics, starts="now")


def _listed_topics() -> list[str]:
    return sorted({topic_of(event.type) for service in SERVICES for event in service.publishes})


def _check_topic(topic: str) -> None:
    """Another repository may publish it, so an unknown one is refused only if it looks like a slip."""
    if not _TOPIC.fullmatch(topic):
        fail("a topic is the first word of an event's type, such as invoice for invoice.paid.v1", code=2)
    listed = _listed_topics()
    is_producer = any(service.name == topic and service.publishes for service in SERVICES)
    if topic not in listed and (is_producer or get_close_matches(topic, listed, cutoff=0.8)):
        fail(
            f"no listed service publishes the topic {topic!r}. The topics are: {', '.join(listed)}."
            f" If another repository does publish it, add it to {lists.SERVICES} afterwards.",
            code=2,
        )


def write_all(texts: dict[Path, str]) -> None:
    with ExitStack() as undo:
        for path, text in texts.items():
            for folder in reversed(path.parents):
                if not folder.exists():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            before = path.read_bytes() if path.exists() else None
            with path.open("w", encoding="utf-8", newline="\r\n" if b"\r\n" in (before or b"") else "\n") as file:
                undo.callback(_restore, path, before)
                file.write(text)
        undo.pop_all()


def _restore(path: Path, before: bytes | None) -> None:
    if before is None:
        path.unlink()
    else:
        path.write_bytes(before)
