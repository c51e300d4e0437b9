"""`orderflow up --reload`."""

import sys
from contextlib import suppress
from importlib.util import cache_from_source, find_spec
from pathlib import Path

import watchfiles

from orderflow import local_settings
from orderflow.log_view import LogView
from shared.migrations import schema
from shared.testing.deployment import Deployment, Replica
from shared.testing.processes import LaunchError, Process
from shared.topology import Service

LOOK_EVERY_MILLISECONDS = 200


class Reloader:
    """Runs each service on its latest code and settings. One that fails stays down until they change again."""

    def __init__(self, deployment: Deployment) -> None:
        self._servers = deployment.servers
        self._watched = [_Watched(replica) for replica in deployment.replicas]
        folders = {folder for each in self._watched for folder in each.folders}
        self._changes = watchfiles.watch(*folders, rust_timeout=LOOK_EVERY_MILLISECONDS, yield_on_timeout=True)

    def start(self) -> bool:
        """Returns whether every service has started."""
        next(self._changes)  # Watching begins here, so that no change during the start is missed.
        for each in self._watched:
            name = each.replica.service.name
            self._servers.postgres.ensure_database(name, owner=name)
            each.restart()
        try:
            return all(each.replica.ready() for each in self._watched)
        except LaunchError:
            return False

    def start_again(self, replica: Replica) -> None:
        next(each for each in self._watched if each.replica is replica).restart()
        replica.ready()

    def look(self) -> None:
        """Waits a moment for changes, and acts on them."""
        paths = {Path(path) for _, path in next(self._changes)}
        for path in paths:
            # Python would take the old bytecode of a file that was saved twice in a second at the same size.
            Path(cache_from_source(path)).unlink(missing_ok=True)
        for each in self._watched:
            if each.is_outdated(paths):
                each.view.note("changed, so it is migrated and restarted")
                each.restart()
            each.report()


class _Watched:
    def __init__(self, replica: Replica) -> None:
        self.replica, self.folders = replica, _folders(replica.service)
        self.view = LogView(replica.service.name, replica.log)
        self._stack_env = dict(replica.env)
        self._settings = local_settings.of(replica.service)
        self._reported: str | None = None

    def is_outdated(self, changed: set[Path]) -> bool:
        before = self._settings
        with suppress(LaunchError):  # A .env that cannot be read leaves the settings as they were.
            self._settings = local_settings.of(self.replica.service)
        return before != self._settings or any(path.is_relative_to(each) for path in changed for each in self.folders)

    def restart(self) -> None:
        replica, self._reported = self.replica, None
        replica.stop()
        replica.env.clear()
        replica.env.update(self._settings | self._stack_env)
        # In a process of its own, which reads the migrations as they are now.
        command = [sys.executable, "-m", "orderflow", "migrate", replica.service.name]
        migration = Process(command, replica.log, replica.env)
        migration.spawn()
        if migration.wait() == 0:
            replica.spawn()

    def report(self) -> None:
        state = self._reported
        if not self.replica.running:
            state = "is down, and starts again when its code or settings change"
        elif not state and self.replica.answers():
            state = f"is up at {self.replica.url}"
        self.view.print_new_lines()
        if state and state != self._reported:
            self.view.note(state)
        self._reported = state


def _folders(service: Service) -> list[Path]:
    specs = (find_spec(package) for package in (service.package, "shared"))
    code = [folder for spec in specs if spec for folder in spec.submodule_search_locations or ()]
    return [Path(folder).resolve() for folder in (*code, schema.history_of(service).folder)]
