"""PgBouncer in transaction mode."""

import os
from pathlib import Path

from shared.contracts.services import SERVICES
from shared.testing.binaries import system_program
from shared.testing.ports import LOOPBACK, free_port, is_listening
from shared.testing.postgres import Postgres
from shared.testing.processes import Process, unprivileged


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
        program, libraries = system_program("pgbouncer", "pgbouncer")
        super().__init__(unprivileged([program, settings]), folder / "pgbouncer.log", {**os.environ, **libraries})

    def start(self) -> None:
        self.spawn()
        self.wait_until("PgBouncer to listen", lambda: is_listening(self.port))
