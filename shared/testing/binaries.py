"""PostgreSQL and RabbitMQ, fetched from conda-forge once, or found where ORDERFLOW_SERVERS points.

ORDERFLOW_SERVER_VERSIONS=oldest fetches the oldest that the project is tested on, in place of the newest.
"""

import asyncio
import fcntl
import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import rattler
from rich.console import Console

from .processes import LaunchError, run

# PostgreSQL's and RabbitMQ's. conda-forge has no RabbitMQ 4.0.
VERSIONS = {"newest": ("18", "4.2"), "oldest": ("14", "4.1")}


def cache_folder() -> Path:
    default = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "orderflow"
    folder = Path(os.getenv("ORDERFLOW_CACHE") or default).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _cached(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder in the cache, filled once however many runs ask for it together."""
    folder = cache_folder() / name
    complete = folder / ".complete"
    with (cache_folder() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            complete.touch()
    return folder


def fetch(name: str, *packages: str) -> Path:
    """Installs conda-forge packages into the cache, unless they are there, and returns their prefix."""
    return _cached(name, partial(_download, packages))


def _download(packages: tuple[str, ...], prefix: Path) -> None:
    console = Console(stderr=True, highlight=False, markup=False)
    console.print(f"Downloading {', '.join(packages)} into {prefix}. This happens once.", soft_wrap=True)
    try:
        asyncio.run(_install(packages, prefix, console))
    except Exception as error:
        raise LaunchError(
            f"the download failed: {error}. Check the network, or install the servers yourself"
            " and set ORDERFLOW_SERVERS to the folders that hold their programs."
        ) from error


async def _install(packages: tuple[str, ...], prefix: Path, console: Console) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=cache_folder() / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    console.print(f"  {len(records)} packages, {sum(record.size or 0 for record in records) >> 20} MiB")
    await rattler.install(records, prefix, cache_dir=cache_folder() / "packages", show_progress=True)
    console.print("  done")


def fetch_servers(postgresql: str, rabbitmq: str) -> str:
    """Returns the folders of these versions' programs, as for a PATH."""
    name = f"postgresql-{postgresql}-rabbitmq-{rabbitmq}"
    prefix = fetch(name, f"postgresql {postgresql}.*", f"rabbitmq-server {rabbitmq}.*")
    return f"{prefix / 'lib/rabbitmq/sbin'}{os.pathsep}{prefix / 'bin'}"


@cache
def search_path(folders: str | None = None) -> str:
    """A PATH with the servers' programs first: those in `folders`, or else the usual ones."""
    if not (folders := folders or os.getenv("ORDERFLOW_SERVERS")):
        choice = os.getenv("ORDERFLOW_SERVER_VERSIONS", "").strip().lower() or "newest"
        if choice not in VERSIONS:
            raise LaunchError(f"ORDERFLOW_SERVER_VERSIONS must be {' or '.join(VERSIONS)}")
        folders = fetch_servers(*VERSIONS[choice])
    return f"{folders}{os.pathsep}{os.getenv('PATH', os.defpath)}"


def program(name: str, folders: str | None = None) -> str:
    if found := shutil.which(name, path=search_path(folders)):
        return str(Path(found).absolute())
    raise LaunchError(f"`{name}` is not in ORDERFLOW_SERVERS or on the PATH")


def system_program(name: str, package: str) -> tuple[Path, dict[str, str]]:
    """For what conda-forge lacks: from the PATH, or else a Debian package. Also gives the environment it needs."""
    if installed := shutil.which(name, path=f"{search_path()}{os.pathsep}/usr/sbin"):
        return Path(installed), {}
    if not shutil.which("apt-get"):
        raise LaunchError(f"install {package}, so that `{name}` is on the PATH")
    folder = _cached(package, partial(_unpack_debian_package, package))
    libraries = os.pathsep.join({str(each.parent) for each in folder.rglob("*.so.*")})
    return next(folder.glob(f"files/usr/*bin/{name}")), {"LD_LIBRARY_PATH": libraries}


def _unpack_debian_package(package: str, folder: Path) -> None:
    """With the libraries that this machine lacks. It needs no root and installs nothing."""
    for name in ("lists/partial", "archives/partial"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    private = [f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}", "-oDebug::NoLocking=1"]
    run(["apt-get", *private, "update"])
    run(["apt-get", *private, "install", "--download-only", "--yes", "--no-install-recommends", package])
    for archive in (folder / "archives").glob("*.deb"):
        run(["dpkg-deb", "--extract", archive, folder / "files"])
