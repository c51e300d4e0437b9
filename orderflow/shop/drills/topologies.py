"""The shapes that production has, each with its fault in the middle of 2,000 orders."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import trustme

from orderflow.pgbouncer import PgBouncer
from orderflow.shop.drills import order_watch
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.load import Load
from orderflow.shop.drills.scene import ORDERS, PLENTY, WAREHOUSE, Scene, expect
from shared.migrations import schema
from shared.testing.ports import LOOPBACK, free_port
from shared.testing.postgres import Postgres, query
from shared.testing.rabbitmq import RabbitMQ
from shared.testing.waiting import until
from shared.topology import Service

HALF_THE_ORDERS = 1000
CHANGED_SETTINGS = "SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val"
SET_BY_THE_POOLER = {"application_name", "client_encoding", "DateStyle", "TimeZone"}


def _under_load(scene: Scene, fault: Callable[[], None], database_urls: Mapping[str, str]) -> None:
    order_watch.start(scene)
    orders, warehouse = [scene.spawn(name, database_url=url) for name, url in database_urls.items()]
    with Load(scene, [orders.ready()], [warehouse.ready()]) as load:
        load.await_more(HALF_THE_ORDERS)
        expect(scene.count("warehouse", "reservations"), "orders to flow before the fault")
        fault()
        load.await_more(HALF_THE_ORDERS)
    expect(scene.logged("interrupted"), "the services to feel the fault")
    scene.settle()
    order_watch.expect_order_kept(scene)
    scene.expect_no_attempt_used()


@drill(slow=True)
def broker_cluster(scene: Scene) -> None:
    """A three-node RabbitMQ cluster loses the leader of the warehouse's queue."""
    first = scene.servers.broker
    others = [RabbitMQ(scene.servers.folder / name, first.password, name, peer=first) for name in ("second", "third")]
    for node in others:
        scene.cleanup.callback(node.stop, 0)
        node.spawn()
    for node in others:
        node.wait_until_ready()
        node.control("join_cluster", first.node)
        node.wait_until_ready()
    nodes = {node.node: node for node in (first, *others)}
    scene.defaults["broker_url"] = ",".join(node.url() for node in nodes.values())

    def describe_queue() -> Any:
        listing = scene.servers.broker.control("list_queues", "name", "leader", "members", "--formatter=json")
        return next(queue for queue in json.loads(listing) if queue["name"] == WAREHOUSE.queue)

    def kill_leader() -> None:
        queue = describe_queue()
        expect(len(queue["members"]) == 3, f"the queue to have three members: {queue}")
        nodes.pop(queue["leader"]).process.kill()
        scene.servers.broker = next(iter(nodes.values()))
        leader = until("a new leader", lambda: nodes.get(describe_queue()["leader"]))
        scene.notes.append(f"The lead passed from {queue['leader']} to {leader.node}.")

    _under_load(scene, kill_leader, {each.name: scene.servers.database_url(each) for each in (ORDERS, WAREHOUSE)})


def _fail_over(scene: Scene) -> None:
    primary = scene.servers.postgres
    standby = Postgres(scene.servers.folder / "standby", primary.password)
    standby.follow(primary)
    scene.cleanup.callback(standby.stop)
    standby.start()
    query(primary.url(), "ALTER SYSTEM SET synchronous_standby_names = 'walreceiver'")
    query(primary.url(), "SELECT pg_reload_conf()")
    until(
        "a synchronous standby",
        lambda: query(primary.url(), "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"),
    )

    def promote() -> None:
        primary.process.kill()
        expect(query(standby.url(), "SELECT pg_promote()") == [(True,)], "the standby to be promoted")
        scene.servers.postgres = standby

    urls = {
        service.name: scene.servers.database_url(service).replace(
            f":{primary.port}/", f":{primary.port},{LOOPBACK}:{standby.port}/"
        )
        + "?target_session_attrs=read-write"
        for service in (ORDERS, WAREHOUSE)
    }
    _under_load(scene, promote, urls)


@drill(slow=True)
def database_failover(scene: Scene) -> None:
    """The PostgreSQL primary is killed and its synchronous standby promoted, with polling relays."""
    scene.defaults["relay_mode"] = "poll"
    _fail_over(scene)


@drill(slow=True)
def database_failover_cdc(scene: Scene) -> None:
    """The same failover with CDC relays, whose slots are lost with the primary."""
    scene.defaults["relay_mode"] = "cdc"
    _fail_over(scene)
    expect(
        scene.count("orders", "pg_replication_slots WHERE active") == 2,
        "both relays to stream from the new primary",
    )


@drill(slow=True)
def pgbouncer(scene: Scene) -> None:
    """Migrations and services go through PgBouncer in transaction mode, which is killed."""
    # A replication connection cannot pass a pooler.
    scene.defaults["relay_mode"] = "poll"
    postgres = scene.servers.postgres
    pooler = scene.cleanup.enter_context(PgBouncer(scene.servers))
    urls = {service.name: scene.servers.database_url(service, pooler.port) for service in (ORDERS, WAREHOUSE)}
    for service in (ORDERS, WAREHOUSE):
        postgres.drop_database(service.name)
        postgres.ensure_database(service.name, owner=service.name)
        schema.migrate(service, urls[service.name])
    scene.stock(MUG=PLENTY)

    def restart() -> None:
        pooler.kill()
        pooler.start()

    _under_load(scene, restart, urls)
    # A SET would stay on the server connection, for whichever client gets it next.
    for url in urls.values():
        settings = {name for (name,) in query(url, CHANGED_SETTINGS)}
        settings -= SET_BY_THE_POOLER
        expect(not settings, f"no setting to be left on a pooled connection, not {settings}")


@drill(slow=True)
def tls(scene: Scene) -> None:
    """TLS to both servers with a private CA; a wrong certificate is refused; both servers are killed."""
    postgres, broker = scene.servers.postgres, scene.servers.broker
    right, wrong, certificate, key = (scene.servers.folder / name for name in ("right-ca", "wrong-ca", "cert", "key"))
    authority, tls_port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(right)
    trustme.CA().cert_pem.write_to_path(wrong)
    issued = authority.issue_cert(LOOPBACK)
    issued.cert_chain_pems[0].write_to_path(certificate)
    key.touch(mode=0o600)
    issued.private_key_pem.write_to_path(key)
    postgres.settings |= {"ssl": "on", "ssl_cert_file": str(certificate), "ssl_key_file": str(key)}
    broker.settings |= {
        "listeners.ssl.1": f"{LOOPBACK}:{tls_port}",
        "ssl_options.certfile": str(certificate),
        "ssl_options.keyfile": str(key),
        "ssl_options.verify": "verify_none",
    }
    broker.stop()
    postgres.stop()
    scene.servers.start()

    def database_url(service: Service, trusted: Path) -> str:
        return f"{scene.servers.database_url(service)}?sslmode=verify-full&sslrootcert={trusted}"

    def broker_url(trusted: Path) -> str:
        return f"{broker.url(tls_port).replace('amqp:', 'amqps:')}?cafile={trusted}"

    [doubter] = scene.start("orders", database_url=database_url(ORDERS, wrong), broker_url=broker_url(wrong))
    until(
        "both certificates to be refused",
        lambda: (
            {"relay", "retention"}
            <= {each["task"] for each in doubter.logged("interrupted") if "certificate verify failed" in each["error"]}
        ),
    )
    expect(not doubter.answers("/readyz"), "it not to be ready")
    doubter.stop()
    doubter.log.write_text("")

    def kill_both() -> None:
        broker.process.kill()
        postgres.process.kill()
        scene.servers.start()

    scene.defaults["broker_url"] = broker_url(right)
    _under_load(scene, kill_both, {service.name: database_url(service, right) for service in (ORDERS, WAREHOUSE)})
