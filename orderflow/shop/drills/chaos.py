"""Everything at once, by the dice."""

import random
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from orderflow.proxy import Proxy
from orderflow.shop.drills import order_watch
from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.load import Load
from orderflow.shop.drills.operations import Operator
from orderflow.shop.drills.outages import let_queues_age
from orderflow.shop.drills.scene import Scene, expect
from orderflow.shop.drills.shop import Shop
from shared.testing.deployment import Replica
from shared.testing.waiting import until

ORDERS_PER_SECOND = 30
RESERVATION_SECONDS = 5
# Few enough to run out, though expiry keeps bringing them back.
SCARCE_UNITS = 25
# Longer than any lease or back-off that a fault can leave behind.
STANDSTILL_SECONDS = 120


class Fault(NamedTuple):
    kind: str
    cause: Callable[[], object]
    # What a supervisor or the network would do by itself.
    end: Callable[[], object] = lambda: None


def _faults(scene: Scene, replicas: list[Replica], networks: list[Proxy]) -> list[Fault]:
    postgres, broker = scene.servers.postgres, scene.servers.broker
    faults = [
        Fault("PostgreSQL killed", lambda: postgres.process.kill(), postgres.start),
        Fault("PostgreSQL frozen", lambda: postgres.process.pause(), lambda: postgres.process.resume()),
        Fault("RabbitMQ killed", broker.process.kill, broker.start),
        Fault("RabbitMQ frozen", broker.process.pause, broker.process.resume),
    ]
    for replica in replicas:
        faults += [
            Fault("replica killed", replica.kill, replica.start),
            Fault("replica frozen", replica.pause, replica.resume),
        ]
    for network in networks:
        faults += [
            Fault("connections cut", network.cut),
            Fault("connections silenced", network.silence, network.cut),
        ]
    return faults


def _await_none(scene: Scene, rows: str) -> None:
    """A slow machine is left with a backlog that grows with the run's length. So only a standstill is a failure."""
    while left := scene.count("orders", rows):
        time.sleep(1)  # Counting without a pause would take a core from the work.
        until(f"fewer than {left} {rows}", lambda: scene.count("orders", rows) < left, STANDSTILL_SECONDS)


def _expect_shop_told(scene: Scene, shop: Shop) -> None:
    changes, messages = order_watch.status_changes(scene), shop.messages()
    expect(messages == changes, f"one webhook for each of the {len(changes)} changes of status, not {len(messages)}")
    expired = scene.count("orders", "orders WHERE reason = 'expired'")
    expect(expired == scene.count("warehouse", "reservations WHERE reason = 'expired'") > 0, "expiries, known to both")
    repeats = len(shop.calls) - len(messages)
    scene.notes.append(f"{expired} expired. The shop was told of all {len(changes)} changes, with {repeats} repeats.")


@drill(slow=True)
def chaos(scene: Scene) -> None:
    """Seeded kills, freezes and cuts of everything, under load, amid a rolling upgrade, pauses and limits."""
    dice = random.Random(scene.options.seed)
    order_watch.start(scene)
    shop = scene.cleanup.enter_context(Shop())
    scene.defaults |= {"reservation_seconds": RESERVATION_SECONDS, **shop.settings}
    replicas, networks = [], []
    for name in ("orders", "warehouse"):
        (to_broker, broker_url), (to_database, database_url) = (
            scene.broker_proxy(),
            scene.database_proxy(name),
        )
        networks += [to_broker, to_database]
        replicas += [scene.prepare(name, broker_url=broker_url, database_url=database_url) for _ in range(2)]
    operator = Operator(scene, replicas, dice)
    for replica in replicas:
        replica.spawn()
    for replica in replicas:
        scene.await_consumers(replica.ready().service.name, 2)
    let_queues_age()

    caused: Counter[str] = Counter()
    deck: list[Fault] = []
    ends_at = time.monotonic() + scene.options.duration
    with Load(scene, replicas[:2], replicas[2:], ORDERS_PER_SECOND, SCARCE_UNITS) as load:
        load.await_more(10)
        while time.monotonic() < ends_at:
            # Dealt from a shuffled deck, so that every fault gets its turn. One or two overlap.
            if not deck:
                deck = _faults(scene, replicas, networks)
                dice.shuffle(deck)
            hand = [deck.pop() for _ in range(min(len(deck), dice.randint(1, 2)))]
            for fault in hand:
                fault.cause()
                caused[fault.kind] += 1
            time.sleep(dice.uniform(0.2, 4))
            for fault in hand:
                fault.end()
            time.sleep(dice.uniform(0.5, 3))
            operator.take_turn(1 - (ends_at - time.monotonic()) / scene.options.duration)
        operator.take_turn(1)
    expect(caused, "at least one fault")
    stopped_at = time.monotonic()
    _await_none(scene, "orders WHERE status IN ('created', 'reserved', 'cancelling')")
    _await_none(scene, "worker_jobs WHERE finished_at IS NULL")
    scene.await_jobs()
    scene.notes.append(f"The backlog was worked off in {time.monotonic() - stopped_at:.0f} s.")
    scene.settle()
    order_watch.expect_order_kept(scene)
    _expect_shop_told(scene, shop)
    operator.expect_limits_kept()
    kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(caused.items()))
    scene.notes.append(f"Seed {scene.options.seed}: {caused.total()} faults ({kinds}); {load.retries} client retries.")
    if charged := operator.charged_before_upgrade:
        scene.notes.append(f"The earlier release used {len(charged)} attempts.")
    scene.expect_no_attempt_used(*charged)
