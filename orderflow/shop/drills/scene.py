"""What a drill works with: a deployment, the means to break it, and the check that it has settled."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psycopg

from orderflow.proxy import Proxy
from orderflow.shop.audit.checks import Difference
from orderflow.shop.audit.reconcile import Audit
from shared.broker.connection import BrokerError
from shared.contracts.services import SERVICES
from shared.ids import new_id
from shared.testing.deployment import Deployment, Replica
from shared.testing.servers import Servers
from shared.testing.waiting import until

ORDERS, WAREHOUSE = SERVICES["orders"], SERVICES["warehouse"]
SHORT_LEASE = 2
PLENTY = 1_000_000
_GATE_LOCK = 7
_SET_STOCK = "INSERT INTO stock VALUES (%s, %s, 0) ON CONFLICT (sku) DO UPDATE SET on_hand = excluded.on_hand"


class DrillFailed(Exception):
    pass


def expect(condition: object, what: str) -> None:
    if not condition:
        raise DrillFailed(f"expected {what}")


@dataclass(frozen=True)
class Options:
    relay_mode: str = "poll"
    seed: int = 1
    duration: float = 45
    # The code of an earlier release.
    upgrade_from: Path | None = None


@dataclass(frozen=True)
class Observed:
    accepted: int
    published: int
    duplicates: int
    effects: int


def order_body(*skus: str) -> dict[str, object]:
    return {
        "currency": "USD",
        "lines": [{"sku": sku, "quantity": 1, "unit_price_minor": 500} for sku in skus or ["MUG"]],
    }


class Scene(Deployment):
    def __init__(self, servers: Servers, logs: Path, options: Options) -> None:
        super().__init__(servers, logs)
        self.options = options
        self.defaults = {"relay_mode": options.relay_mode, "relay_lease_seconds": SHORT_LEASE}
        # The ids of the orders that were answered with 201.
        self.accepted: list[str] = []
        self.notes: list[str] = []
        self.cleanup = ExitStack()
        self._stocked: dict[str, int] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.cleanup.close()

    # The business.

    def stock(self, **units: int) -> None:
        """Straight into the table, as some drills need stock before the warehouse has ever run."""
        self._stocked |= units
        for sku, count in units.items():
            self.sql("warehouse", _SET_STOCK, sku, count)

    def place(self, orders: Replica, *skus: str, times: int = 1) -> list[str]:
        placed = [orders.post("/orders", order_body(*skus))["id"] for _ in range(times)]
        self.accepted += placed
        return placed

    def await_status(self, status: str, ids: list[str]) -> None:
        rows = "orders WHERE id = ANY (%s::uuid[]) AND status = %s"
        until(f"{len(ids)} orders to be {status}", lambda: self.count("orders", rows, ids, status) == len(ids))

    def await_rows(self, name: str, rows: str, at_least: int = 1) -> None:
        until(f"{at_least} of {rows} in {name}", lambda: self.count(name, rows) >= at_least)

    def await_consumers(self, name: str, count: int = 1) -> None:
        def consumers() -> bool:
            queue = SERVICES[name].queue
            with suppress(BrokerError):
                return self.servers.broker.consumers(queue) >= count
            return False

        until(f"{count} consumers of {name}", consumers)

    def await_jobs(self) -> None:
        """The warehouse's first, as an expiry leads to a webhook."""
        for name in ("warehouse", "orders"):
            left = partial(self.count, name, "worker_jobs WHERE finished_at IS NULL")
            until(f"the jobs of {name} to finish", lambda: not left(), 60)  # noqa: B023

    def logged(self, event: str) -> int:
        return sum(len(replica.logged(event)) for replica in self.replicas)

    def await_duplicates(self, at_least: int = 1) -> None:
        until(f"{at_least} duplicates to be seen", lambda: self.logged("event duplicate") >= at_least)

    # The means to break things.

    def broker_proxy(self) -> tuple[Proxy, str]:
        proxy = self.cleanup.enter_context(Proxy(self.servers.broker.port))
        return proxy, self.servers.broker.url(proxy.port)

    def database_proxy(self, name: str) -> tuple[Proxy, str]:
        proxy = self.cleanup.enter_context(Proxy(self.servers.postgres.port))
        return proxy, self.servers.database_url(SERVICES[name], proxy.port)

    def connect(self, name: str) -> psycopg.Connection[tuple[object, ...]]:
        return psycopg.connect(self.servers.database_url(SERVICES[name]))

    @contextmanager
    def trigger(self, name: str, event: str, body: str) -> Iterator[None]:
        """`event` is such as `INSERT ON stock`. Leaving empties the function, which needs no table lock."""
        function = f"drill_{new_id().hex}"
        define = (
            f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0"
            " AS $$ BEGIN BODY RETURN NEW; END $$"
        )
        self.sql(name, define.replace("BODY", body))
        self.sql(name, f"CREATE TRIGGER {function} BEFORE {event} FOR EACH ROW EXECUTE FUNCTION {function}()")
        yield
        self.sql(name, define.replace("BODY", ""))

    @contextmanager
    def gate(self, name: str, event: str, when: str = "true") -> Iterator[Callable[[], int]]:
        """Holds up any write of this kind. Yields a function that waits for one and returns its server process."""
        waiting = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        with (
            self.trigger(name, event, f"PERFORM pg_advisory_xact_lock_shared({_GATE_LOCK}) WHERE {when};"),
            self.connect(name) as holder,
        ):
            holder.execute(f"SELECT pg_advisory_xact_lock({_GATE_LOCK})")
            yield lambda: int(until(f"{event} to be held up", lambda: self.sql(name, waiting))[0][0])

    def after_each(self, name: str, event: str, when: str, statement: str) -> None:
        """From now on, runs the statement after each write of this kind, in the write's own transaction."""
        function = f"drill_{new_id().hex}"
        body = f"$$ BEGIN {statement}; RETURN NULL; END $$"
        self.sql(name, f"CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS {body}")
        self.sql(
            name, f"CREATE TRIGGER {function} AFTER {event} FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION {function}()"
        )

    def await_backend_exit(self, name: str, pid: int) -> None:
        until(
            "the server to drop the dead client",
            lambda: not self.count(name, "pg_stat_activity WHERE pid = %s", pid),
        )

    # The verdict.

    def audit(self, grace: float = 0) -> list[Difference]:
        urls = (self.servers.database_url(service) for service in (ORDERS, WAREHOUSE))
        return list(Audit(*urls).differences(grace))

    def expect_no_attempt_used(self, *excepted_ids: str) -> None:
        charged = "inbox_messages WHERE attempts > 0 AND event_id <> ALL (%s::text[]) OR state = 'failed'"
        for service in (ORDERS, WAREHOUSE):
            used = self.count(service.name, charged, list(excepted_ids))
            used += self.count(service.name, "outbox_messages WHERE state = 'failed'")
            expect(not used, f"no message in {service.name} to use an attempt, but {used} did")

    def settle(self, seconds: float = 60) -> None:
        """Every accepted order reaches its state in both services, with stock moved once and nothing left over."""
        broker = self.servers.broker
        try:
            until("an audit with no differences", lambda: not self.audit(), seconds)
        except TimeoutError:
            raise DrillFailed(f"it did not settle: {[each.detail for each in self.audit()[:3]]}") from None
        for service in (ORDERS, WAREHOUSE):
            until(f"{service.queue} to empty", lambda: broker.depth(service.queue) == 0)  # noqa: B023
            expect(broker.depth(service.dead_letter_queue) == 0, f"no dead letters for {service.name}")

        stored = sorted(order_id for (order_id,) in self.sql("orders", "SELECT id::text FROM orders"))
        expect(
            stored == sorted(self.accepted),
            f"the {len(self.accepted)} accepted orders once each, not {len(stored)}",
        )
        for service in (ORDERS, WAREHOUSE):
            doubled = "outbox_messages WHERE sequence > 0 GROUP BY subject, type HAVING count(*) > 1"
            expect(
                not self.sql(service.name, f"SELECT 1 FROM {doubled}"),
                f"no event of {service.name} written twice",
            )
        shipped = (
            "SELECT line ->> 'sku', sum((line ->> 'quantity')::int) FROM orders, jsonb_array_elements(lines) AS line"
        )
        gone = dict(self.sql("orders", f"{shipped} WHERE status = 'shipped' GROUP BY 1"))
        on_hand = dict(self.sql("warehouse", "SELECT sku, on_hand FROM stock"))
        left = {sku: units - gone.get(sku, 0) for sku, units in self._stocked.items()}
        expect(on_hand == left, f"stock on hand to be {left}, not {on_hand}")

    def observed(self) -> Observed:
        return Observed(
            accepted=len(self.accepted),
            published=sum(
                self.count(each.name, "outbox_messages WHERE state = 'published'") for each in (ORDERS, WAREHOUSE)
            ),
            duplicates=self.logged("event duplicate"),
            effects=self.count("warehouse", "reservations"),
        )
