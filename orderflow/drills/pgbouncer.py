"""PgBouncer in transaction mode. conda-forge has no build, so it comes from the PATH or from the system's packages."""

import os
import shutil
from pathlib import Path

from shared.contracts.services import SERVICES
from shared.testing.binaries import cache_folder, search_path
from shared.testing.postgres import Postgres
from shared.testing.processes import (
    LOOPBACK,
    LaunchError,
    Process,
    free_port,
    is_listening,
    run,
    unprivileged,
)


def _unpack_debian_package(folder: Path) -> None:
    """Downloads it, and the libraries that this machine lacks, without root and without installing anything."""
    for name in ("lists/partial", "archives/partial"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    private = [f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}", "-oDebug::NoLocking=1"]
    run(["apt-get", *private, "update"])
    run(["apt-get", *private, "install", "--download-only", "--yes", "--no-install-recommends", "pgbouncer"])
    for package in (folder / "archives").glob("*.deb"):
        run(["dpkg-deb", "--extract", package, folder / "files"])


def _locate() -> tuple[Path, dict[str, str]]:
    if installed := shutil.which("pgbouncer", path=f"{search_path()}{os.pathsep}/usr/sbin"):
        return Path(installed), {}
    if not shutil.which("apt-get"):
        raise LaunchError("this drill needs `pgbouncer` on the PATH")
    folder = cache_folder() / "pgbouncer"
    program = folder / "files/usr/sbin/pgbouncer"
    if not program.exists():
        _unpack_debian_package(folder)
    return program, {"LD_LIBRARY_PATH": os.pathsep.join({str(each.parent) for each in folder.rglob("*.so.*")})}


class PgBouncer(Process):
    def __init__(self, folder: Path, postgres: Postgres) -> None:
        self.port = free_port()
        users, settings = folder / "pgbouncer.users", folder / "pgbouncer.ini"
        users.write_text("".join(f'"{service.name}" "{postgres.password}"\n' for service in SERVICES))
        settings.write_text(
            f"[databases]\n* = host={LOOPBACK} port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {LOOPBACK}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\npool_mode = transaction\ndefault_pool_size = 5\n"
        )
        program, libraries = _locate()
        super().__init__(unprivileged([program, settings]), folder / "pgbouncer.log", {**os.environ, **libraries})

    def start(self) -> None:
        self.spawn()
        self.wait_until("PgBouncer to listen", lambda: is_listening(self.port))
