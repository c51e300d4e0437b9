"""`orderflow remove-example`. The example is the paths below, its entries in the lists, and what is marked as its own.

Everything is worked out first and written last, so that a refusal changes nothing.
"""

import ast
import os
import re
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orderflow.console import SERVICES, fail, out
from orderflow.scaffold import lists, project_root, tidy, write_all
from orderflow.shop.removal.entries import CONTRACTS, EDITS, PACKAGES, without_unused_pins
from orderflow.shop.removal.markers import without_marked
from shared.topology import topic_of

PATHS = (
    *PACKAGES.values(),
    *(f"{folder}/{name}" for folder in ("migrations", "deploy/kubernetes") for name in PACKAGES),
    *(f"shared/contracts/{name}.py" for name in CONTRACTS),
    "orderflow/shop",
    *(f"tests/{name}" for name in ("orders", "system", "tools", "warehouse")),
    "docs/shop",
    ".github/workflows/drills.yml",
)
_TEXT_SUFFIXES = ("", ".lock", ".md", ".py", ".sh", ".sql", ".toml", ".yaml", ".yml")


def run() -> None:
    root = project_root()
    _refuse_if_subscribed_to()
    gone = [root / name for name in PATHS if (root / name).exists()]
    before = dict(_texts(root, gone))
    after = {path: _edited(root, path, text, gone) for path, text in before.items()}
    if (lock := root / "requirements.lock") in after:
        after[lock] = without_unused_pins(after[lock], after[root / "pyproject.toml"])
    for path, text in after.items():
        if path.suffix == ".py" and (module := _import_of_the_example(text)):
            fail(f"nothing was changed: {path.relative_to(root)} imports {module}, which is the example's")
    changed = {path: text for path, text in after.items() if text != before[path]}

    # These folders may also hold files of the user's own, which no commit has.
    saved = root / "removed-example.tar"
    try:
        with tarfile.open(saved, "x") as archive:
            for path in (*gone, *changed):
                archive.add(path, path.relative_to(root))
        write_all(changed)
    except OSError as error:
        fail(f"nothing was changed: {error}")
    try:
        for path in gone:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    except OSError as error:
        fail(f"the example is only partly removed: {error}. What was there before is in {saved}")
    tidy(root, [path for path in changed if path.suffix == ".py"])
    for path in (*gone, *changed):
        out.print(f"{'changed' if path in changed else 'deleted'} {path.relative_to(root)}")
    out.print(f"\nWhat was there before is in {saved}\nNext: `orderflow new-service NAME`.")


def _refuse_if_subscribed_to() -> None:
    example = [service for service in SERVICES if PACKAGES.get(service.name) == service.package]
    if len(example) != len(PACKAGES):
        # The paths may by now be those of the user's own services.
        fail(f"nothing was changed: {lists.SERVICES} does not list the example's {' and '.join(PACKAGES)}")
    others = [service for service in SERVICES if service not in example]
    topics = {topic_of(event.type) for service in example for event in service.publishes}
    topics -= {topic_of(event.type) for service in others for event in service.publishes}
    for service in others:
        if needed := sorted(topics.intersection(service.subscribes_to)):
            fail(f"nothing was changed: {service.name} subscribes to the example's {' and '.join(needed)}")


def _texts(root: Path, gone: list[Path]) -> Iterator[tuple[Path, str]]:
    """The files that stay, apart from caches, local data and virtual environments."""
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(
            name
            for name in folders
            if (name in (".ci", ".github") or not name.startswith((".", "__", "node_modules")))
            and Path(folder, name) not in gone
            and not Path(folder, name, "pyvenv.cfg").exists()
        )
        for path in (Path(folder, name) for name in sorted(names)):
            if path.suffix in _TEXT_SUFFIXES and path not in gone and path.is_file():
                with suppress(UnicodeDecodeError, PermissionError):
                    if "\0" not in (text := path.read_text(encoding="utf-8")):
                        yield path, text


def _edited(root: Path, path: Path, text: str, gone: list[Path]) -> str:
    def unlinked(link: re.Match[str]) -> str:
        target = Path(os.path.normpath(path.parent / link[2]))
        return link[1] if any(map(target.is_relative_to, gone)) else link[0]

    text = without_marked(text, is_markdown=path.suffix == ".md")
    if path.suffix == ".md":
        return re.sub(r"!?\[([^\[\]]*)\]\(([^)#:]+)(?:#[^)]*)?\)", unlinked, text)
    edit = EDITS.get(path.relative_to(root).as_posix())
    return edit(text) if edit else text


def _import_of_the_example(source: str) -> str | None:
    modules = tuple(f"{path.removesuffix('.py').replace('/', '.')}." for path in PATHS)
    # A file that cannot be parsed imports nothing.
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source.removeprefix("\ufeff"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (package + alias.name for alias in node.names):
                    if f"{name}.".startswith(modules):
                        return name
    return None
