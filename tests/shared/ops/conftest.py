import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from psycopg.types.json import Jsonb

from orderflow.proxy import Proxy
from shared.ids import new_id
from shared.testing.deployment import Deployment
from shared.testing.ports import LOOPBACK, free_port
from shared.testing.waiting import until
from shared.topology import SERVICES_VARIABLE
from tests.shared.lab import RECEIVER, SERVICES, Note
from tests.support import ROOT, insert_event

_EMPTY = """
DELETE FROM outbox_messages; DELETE FROM inbox_messages; DELETE FROM inbox_positions;
DELETE FROM worker_jobs WHERE key IS DISTINCT FROM type;
DELETE FROM effects; DELETE FROM notebooks; ALTER TABLE effects DROP CONSTRAINT IF EXISTS closed;
UPDATE work_types SET paused_at = NULL, paused_by = NULL, held_until = NULL; DELETE FROM worker_limits
"""


def aside(function, *arguments):
    """In another thread, since Playwright has taken this one's event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


class Pair(Deployment):
    """`sender` and `receiver`, each the other's peer. The receiver reaches both servers through proxies."""

    def open(self, broker_link, database_link):
        self.broker_link, self.database_link = broker_link, database_link
        self.defaults = {"handler_attempts": 1, "relay_lease_seconds": 2}
        ports = {name: free_port() for name in ("sender", "receiver")}
        self.sender = self.spawn("sender", port=ports["sender"], console_peers=f"http://{LOOPBACK}:{ports['receiver']}")
        self.environment["RECEIVER_CRON"] = "0 3 1 1 *"
        self.receiver = self.spawn(
            "receiver",
            port=ports["receiver"],
            console_peers=f"http://{LOOPBACK}:{ports['sender']}",
            broker_url=self.servers.broker.url(broker_link.port),
            database_url=self.servers.database_url(RECEIVER, database_link.port),
        )

    def _secret(self, name):
        return super()._secret("sender")

    def mend(self):
        self.broker_link.refusing = self.database_link.refusing = False
        for replica in (self.sender, self.receiver):
            replica.resume() if replica.running else replica.spawn()
        for replica in (self.sender, self.receiver):
            replica.ready()
            until("it to be idle", lambda replica=replica: self._is_idle(replica))
        for service in SERVICES:
            # One at a time, so that none can deadlock with a call that the last test has left running.
            for statement in _EMPTY.split(";"):
                self.sql(service.name, statement)
        self.purge()

    def _is_idle(self, replica):
        broker = replica.http.get("/ops/status").json().get("broker", {})
        return (broker.get("consumers"), broker.get("queued"), broker.get("blocked")) == (1, 0, False)

    def cut(self, link):
        link.refusing = True
        link.cut()

    def call(self, action):
        return aside(self.servers.broker.call, action)

    def publish(self, *bodies):
        aside(self.servers.broker.publish, Note.type, bodies)

    def purge(self):
        aside(self.servers.broker.purge, RECEIVER.dead_letter_queue)

    def dead(self):
        return aside(self.servers.broker.depth, RECEIVER.dead_letter_queue)

    def kill_letters(self, *bodies):
        expected = self.dead() + len(bodies)
        self.publish(*bodies)
        until("the dead letters", lambda: self.dead() == expected)

    @contextmanager
    def memory_alarm(self):
        self.servers.broker.control("set_vm_memory_high_watermark", "0")
        try:
            yield
        finally:
            self.servers.broker.control("set_vm_memory_high_watermark", "0.6")

    def write(self, subject, name=None, act="behave"):
        """The receipt of a note that is named after its subject has that subject too."""
        self.sender.post(f"/notebooks/{subject}", {"name": name or subject, "act": act})

    def insert(self, subject, sequence, payload=None):
        return insert_event(self, subject, sequence, payload, "note.other.v1", "sender")

    def close_receiver(self):
        self.sql("receiver", "ALTER TABLE effects ADD CONSTRAINT closed CHECK (false) NOT VALID")

    def open_receiver(self):
        self.sql("receiver", "ALTER TABLE effects DROP CONSTRAINT closed")

    @contextmanager
    def effects_locked(self):
        """Whatever handler or job runs in the receiver hangs meanwhile."""
        with psycopg.connect(self.servers.database_url(RECEIVER)) as connection:
            connection.execute("LOCK effects")
            yield

    def schedule(self):
        def listed():
            return next((each for each in self.receiver.get("/ops/activity")["types"] if each["next_tick"]), None)

        return until("the next tick", listed)

    def add_job(self, state, due_in="0 s", kind="unknown.v1", key=None, *, subject=None, error=None, act="behave"):
        """It has the payload of a chore, which the receiver runs if `kind` is that of one."""
        payload = Jsonb({"name": subject or str(new_id()), "act": act})
        error = error or ("declined" if state in ("failed", "retrying") else None)
        self.sql(
            "receiver",
            "INSERT INTO worker_jobs (id, type, key, payload, state, run_at, last_error, subject)"
            " VALUES (%s, %s, %s, %s, %s, now() + %s::interval, %s, %s)",
            *(job_id := new_id(), kind, key, payload, state, due_in, error, subject),
        )
        return str(job_id)

    def await_rows(self, name, rows, count=1):
        until(f"{count} of {rows} in {name}", lambda: self.count(name, rows) == count)


def started_pair(servers, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SERVICES_VARIABLE, "tests.shared.lab:SERVICES")
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        servers.reset()
        with (
            Proxy(servers.broker.port) as broker_link,
            Proxy(servers.postgres.port) as database_link,
            Pair(servers, tmp_path_factory.mktemp("pair")) as started,
        ):
            started.open(broker_link, database_link)
            yield started


_started_pair = pytest.fixture(started_pair, scope="module", name="_started_pair")


@pytest.fixture
def pair(_started_pair):
    """One running pair serves a whole module. Each test finds it healthy and empty."""
    _started_pair.mend()
    return _started_pair
