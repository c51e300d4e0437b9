"""PgBouncer in transaction mode."""

import os
from typing import Self

from shared.testing.binaries import system_program
from shared.testing.ports import LOOPBACK, free_port, is_listening
from shared.testing.processes import Process, unprivileged
from shared.testing.servers import Servers
from shared.topology import listed_services


class PgBouncer(Process):
    """It runs inside a `with` block, in front of the local PostgreSQL."""

    def __init__(self, servers: Servers, pool_size: int = 5, connect_query: str = "SELECT") -> None:
        self.port, postgres = free_port(), servers.postgres
        users, settings = postgres.folder / "pgbouncer.users", postgres.folder / "pgbouncer.ini"
        users.write_text("".join(f'"{service.name}" "{postgres.password}"\n' for service in listed_services()))
        settings.write_text(
            f"[databases]\n* = host={LOOPBACK} port={postgres.port} connect_query='{connect_query}'\n"
            f"[pgbouncer]\nlisten_addr = {LOOPBACK}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\npool_mode = transaction\n"
            f"default_pool_size = {pool_size}\n"
        )
        program, libraries = system_program("pgbouncer", "pgbouncer")
        log = postgres.folder / "pgbouncer.log"
        super().__init__(unprivileged([program, settings]), log, {**os.environ, **libraries})

    def start(self) -> Self:
        self.spawn()
        self.wait_until("PgBouncer to listen", lambda: is_listening(self.port))
        return self

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()
