"""`orderflow remove-example`. The example is the paths below, and its entries in the lists of `entries.py`.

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
from orderflow.shop.removal.entries import CONTRACTS, PACKAGES, without_entries
from shared import PROJECT
from shared.topology import topic_of

PATHS = (
    *PACKAGES.values(),
    *(f"{folder}/{name}" for folder in ("migrations", "deploy/kubernetes", "tests") for name in PACKAGES),
    *(f"shared/contracts/{name}.py" for name in CONTRACTS),
    "orderflow/shop",
    "docs/shop",
    "tests/system",
    "tests/tools",
    ".github/workflows/drills.yml",
)


def run() -> None:
    root = project_root()
    _refuse_if_subscribed_to()
    gone = [root / name for name in PATHS if (root / name).exists()]
    changed = without_entries(root)
    for path in _files(root, gone):
        text = changed.get(path) or _text_of(path)
        if path.suffix == ".py" and (module := _import_of_the_example(text)):
            fail(f"nothing was changed: {path.relative_to(root)} imports {module}, which is the example's")
        if path.suffix == ".md" and (unlinked := _without_dead_links(path, text, gone)) != text:
            changed[path] = unlinked
    # A README that has no link into the example is already the user's own.
    if (readme := root / "README.md") in changed:
        changed[readme] = f"# {PROJECT}\n\n" + Path(__file__).with_name("readme.txt").read_text(encoding="utf-8")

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
    tidy(root, [root / lists.SERVICES])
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


def _files(folder: Path, gone: list[Path]) -> Iterator[Path]:
    """The code and the pages that stay, apart from hidden folders and installed packages."""
    for path in sorted(folder.glob("[!.]*")):
        if path in gone or path.is_symlink():
            continue
        if path.is_file() and path.suffix in (".md", ".py"):
            yield path
        elif path.is_dir() and path.name != "node_modules" and not (path / "pyvenv.cfg").exists():
            yield from _files(path, gone)


def _text_of(path: Path) -> str:
    """A file that cannot be read is left as it is."""
    with suppress(UnicodeDecodeError, PermissionError):
        return path.read_text(encoding="utf-8")
    return ""


def _without_dead_links(page: Path, text: str, gone: list[Path]) -> str:
    """A link to something that goes leaves only its words."""

    def unlinked(link: re.Match[str]) -> str:
        target = Path(os.path.normpath(page.parent / link[2]))
        return link[1] if any(map(target.is_relative_to, gone)) else link[0]

    return re.sub(r"!?\[([^\[\]]*)\]\(([^)#:]+)(?:#[^)]*)?\)", unlinked, text)


def _import_of_the_example(source: str) -> str | None:
    modules = tuple(f"{path.removesuffix('.py').replace('/', '.')}." for path in PATHS)
    # A file that cannot be parsed imports nothing.
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source.removeprefix("\ufeff"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (package + alias.name for alias in node.names):
                    if f"{name}.".startswith(modules):
                        return name
    return None
