"""A private PostgreSQL, which by default is as durable as any other."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from .binaries import program
from .ports import LOOPBACK, free_port
from .processes import Process, make_unprivileged_folder, run, unprivileged
from .querying import query as query

_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "max_connections": "200",
    "shared_buffers": "256MB",
    "max_wal_size": "4GB",
    "wal_level": "logical",
}

# Tests and the benchmark make rows with PostgreSQL 18's function. This stand-in also sorts by time.
_UUIDV7 = """
CREATE FUNCTION pg_catalog.uuidv7() RETURNS uuid LANGUAGE sql RETURN (
    lpad(to_hex((extract(epoch FROM clock_timestamp()) * 1e6)::bigint), 14, '0') || left(md5(random()::text), 18))::uuid
"""


class Postgres:
    def __init__(self, folder: Path, password: str, *, port: int | None = None, programs: str | None = None) -> None:
        self.folder, self.password, self.port = folder, password, port or free_port()
        self._program = partial(program, folders=programs)
        self.data = folder / "data"
        self.settings = {**_SETTINGS, "port": str(self.port)}
        self.process = Process([], folder / "postgres.log")
        # The caller's own PGHOST and the like are meant for some other server.
        self._env = {"PATH": os.getenv("PATH", os.defpath), "LC_ALL": "C", "PGPASSWORD": password}

    def url(self, database: str = "postgres", user: str = "postgres", port: int | None = None) -> str:
        return f"postgresql://{user}:{self.password}@{LOOPBACK}:{port or self.port}/{database}"

    def start(self) -> None:
        make_unprivileged_folder(self.folder)
        if is_new := not self.data.exists():
            self._initialise()
        options = [f"--{name}={value}" for name, value in self.settings.items()]
        command = unprivileged([self._program("postgres"), "-D", self.data, *options])
        self.process = Process(command, self.process.log, self._env)
        self.process.spawn()
        self.process.wait_until("PostgreSQL to answer", self._answers)
        if is_new:
            self._with_password(sql.SQL("ALTER ROLE postgres"))

    def _with_password(self, role: sql.Composable) -> None:
        """The password is long and random, so stretching it would only more than double the cost of connecting."""
        unstretched = "SELECT set_config(name, '1', false) FROM pg_settings WHERE name = 'scram_iterations'"
        query(self.url(), sql.SQL(unstretched + "; {} PASSWORD {}").format(role, self.password))

    def _initialise(self) -> None:
        # Renamed when whole, so that an interrupted first run leaves nothing half made.
        draft, password_file = self.folder / "draft", self.folder / "password"
        shutil.rmtree(draft, ignore_errors=True)
        password_file.write_text(self.password)
        options = ["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        if self.settings.get("fsync") == "off":
            options.append("--no-sync")
        run(unprivileged([self._program("initdb"), *options, f"--pwfile={password_file}", draft]), self._env)
        password_file.unlink()
        draft.rename(self.data)

    def _answers(self) -> bool:
        try:
            return bool(query(self.url(), "SELECT 1"))
        except psycopg.OperationalError:
            return False

    def stop(self) -> int | None:
        return self.process.stop(how=signal.SIGINT)

    def follow(self, primary: "Postgres") -> None:
        """Makes this server, which has never started, a streaming standby."""
        make_unprivileged_folder(self.folder)
        source = ["--host", LOOPBACK, "--port", str(primary.port), "--username=postgres"]
        backup = [self._program("pg_basebackup"), *source, "--checkpoint=fast", "--write-recovery-conf", "-D"]
        run(unprivileged([*backup, self.data]), self._env)

    def ensure_database(self, name: str, owner: str) -> None:
        """The owner is an ordinary role, apart from the right to replicate that CDC needs."""
        role, database = sql.Identifier(owner), sql.Identifier(name)
        if not query(self.url(), "SELECT 1 FROM pg_roles WHERE rolname = %s", owner):
            self._with_password(sql.SQL("CREATE ROLE {} LOGIN REPLICATION").format(role))
        if not query(self.url(), "SELECT 1 FROM pg_database WHERE datname = %s", name):
            query(self.url(), sql.SQL("CREATE DATABASE {} OWNER {} TEMPLATE template0").format(database, role))
            if query(self.url(name), "SELECT 1 WHERE to_regprocedure('uuidv7()') IS NULL"):
                query(self.url(name), _UUIDV7)

    def drop_database(self, name: str) -> None:
        with psycopg.connect(self.url(), autocommit=True) as connection:
            _drop(connection, name)

    def copy_database(self, source: str, target: str, owner: str) -> None:
        """Replaces the target. Nearly every test does this, so it takes one connection and the cheaper strategy."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            _drop(connection, target)
            strategy = " STRATEGY FILE_COPY" if connection.info.server_version >= 150_000 else ""
            create = sql.SQL("CREATE DATABASE {} OWNER {} TEMPLATE {}" + strategy)
            connection.execute(create.format(*map(sql.Identifier, (target, owner, source))))


def _drop(connection: psycopg.Connection[Any], name: str) -> None:
    # FORCE does not end a replication connection, whose slot would stop the drop.
    end_streams = "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE database = %s"
    connection.execute(end_streams, [name])
    connection.execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(sql.Identifier(name)))
