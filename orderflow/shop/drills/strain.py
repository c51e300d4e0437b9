"""A database that answers, but is in trouble: its disk is full, or a report keeps it from removing dead rows."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psycopg
from psycopg import sql

from orderflow.shop.drills.catalogue import drill
from orderflow.shop.drills.load import SKUS, Load
from orderflow.shop.drills.scene import DrillFailed, Scene, expect
from shared.testing.postgres import query
from shared.testing.processes import LaunchError, Process, make_unprivileged_folder, unprivileged
from shared.testing.waiting import until

PER_SECOND = 40
DISK_MEGABYTES = 64
FULL_SECONDS = 20
# Past the two minutes after which DatabaseLongSnapshot fires.
SNAPSHOT_SECONDS = 125

_AGE = "database_oldest_snapshot_age_seconds"


def _small_disk(scene: Scene) -> Path:
    """A tmpfs in a namespace of its own, which needs no root, and goes when the process that holds it ends."""
    needs = "this drill needs Linux, `unshare` from util-linux, and the right to make a user namespace"
    if not shutil.which("unshare"):
        raise DrillFailed(needs)
    folder = Path(scene.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="orderflow-disk-")))
    make_unprivileged_folder(folder)
    # Only the namespace's own user can make a file there, so it makes the one that will fill the disk.
    mount = f'mount -t tmpfs -o size={DISK_MEGABYTES}m,mode=700 tmpfs "$0" && touch "$0/ballast"'
    script = f"{mount} && echo mounted && exec sleep infinity"
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    holder = Process(unprivileged(command), scene.logs / "disk.log")
    holder.spawn()
    scene.cleanup.callback(holder.kill)
    try:
        holder.wait_until("the small disk", lambda: holder.log.read_text().endswith("mounted\n"))
    except LaunchError as error:
        raise DrillFailed(f"{needs}, but {error}") from None
    return Path(f"/proc/{holder.pid}/root{folder.resolve()}")


def _fill(ballast: Path) -> None:
    with ballast.open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(65536))


@drill(slow=True)
def disk_full(scene: Scene) -> None:
    """Under load, the disk that holds the order service's tables is full for 20 s."""
    disk, server = _small_disk(scene), scene.servers.postgres
    query(server.url(), sql.SQL("CREATE TABLESPACE small LOCATION {}").format(str(disk)))
    query(server.url(), "ALTER DATABASE orders SET TABLESPACE small")
    scene.cleanup.callback(server.drop_database, "orders")
    orders, warehouse = scene.start("orders", "warehouse")
    with Load(scene, [orders], [warehouse], PER_SECOND) as load:
        load.await_more(100)
        _fill(disk / "ballast")
        try:
            until("an order to be refused", lambda: load.refusals, 60)
            time.sleep(FULL_SECONDS)
            expect(orders.metric("database_disk_full_errors_total"), "the metric of the alert to count the errors")
            orders.get(f"/orders/{scene.accepted[0]}")
        finally:
            os.truncate(disk / "ballast", 0)
        load.await_more(100)
    scene.settle()
    scene.expect_no_attempt_used()
    lines = [each for each in orders.logged("the database is unavailable") if "No space left" in each["error"]]
    expect(len(lines) == 1, f"one line in the log for {load.refusals} refusals, not {len(lines)}")
    scene.notes.append(f"{load.refusals} requests got 503, and were repeated with their keys.")


@drill(slow=True)
def long_snapshot(scene: Scene) -> None:
    """Under load, a report holds its snapshot for over two minutes."""
    orders, warehouse = scene.start("orders", "warehouse")

    def age() -> float:
        seconds = orders.metric(_AGE)
        expect(seconds is not None, f"the gauge {_AGE}")
        return seconds or 0

    with Load(scene, [orders], [warehouse], PER_SECOND) as load:
        with scene.connect("orders") as report:
            report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            report.execute("SELECT count(*) FROM orders")
            load.await_more(SNAPSHOT_SECONDS * PER_SECOND)
            until("the gauge to pass the alert's limit", lambda: age() > SNAPSHOT_SECONDS, 60)
            scene.await_status("reserved", scene.place(orders, SKUS[0]))
        until("the gauge to fall", lambda: age() < 10)
    expect(not load.refusals, f"no 5xx, but there were {load.refusals}")
    scene.settle()
    scene.expect_no_attempt_used()
