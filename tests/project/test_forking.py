"""Follows docs/forking.md, block by block, in a copy of the repository."""

import re
import sys

from tests.support import ROOT, copy_repository, orderflow, run

ADDING, REMOVING = (ROOT / "docs/forking.md").read_text().split("## Remove the example")

THREE_SERVICES = """
import sys

from orderflow.drills.scene import order_body
from shared.testing.waiting import until
from tests.support import run, web_server


def test_each_event_arrives_once_and_in_order(deployment, tmp_path):
    orders, _, first, second = deployment.start("orders", "warehouse", "notifications", "notifications")
    deployment.sql("warehouse", "INSERT INTO stock VALUES ('MUG', 10, 0)")
    order_id = orders.post("/orders", order_body())["id"]
    orders.post(f"/orders/{order_id}/cancel")
    until("both to be sent", lambda: deployment.count("orders", "outbox_messages WHERE state = 'published'") == 2)
    orders.post("/ops/outbox/replay", {"since": "2000-01-01T00:00:00Z"})
    until("the duplicates", lambda: len(first.logged("event duplicate") + second.logged("event duplicate")) == 2)

    calls = []

    def flaky_mail(headers, body):
        calls.append((headers["Idempotency-Key"], body.decode()))
        return (500 if len(calls) == 1 else 200), b""

    with web_server(flaky_mail) as url:
        env = deployment.variables("notifications", mail_url=url)
        for _ in range(3):
            run(sys.executable, "-m", "notification_service.sender", cwd=tmp_path, env=env, check=False)
    assert calls[0] == calls[1]
    assert [text for _, text in calls[1:]] == [f"Thank you for order {order_id}", f"We are cancelling order {order_id}"]
"""


def follow(guide, fork):
    """Returns how many lines the reader would have written."""
    written = 0
    for language, title, code in re.findall(r'```(\w+) title="(.+)"\n((?s:.*?))```', guide):
        path = fork / title
        if language == "sh":
            run("sh", "-ec", code, cwd=fork)
        elif language == "diff":
            for hunk in code.split("@@\n"):
                old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
                assert path.read_text().count(old) == 1, old
                path.write_text(path.read_text().replace(old, new))
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(code)
        written += code.count("\n")
    return written


def test_guide_adds_a_third_service_and_removes_the_example(tmp_path):
    fork = copy_repository(tmp_path / "fork")
    env = {"PYTHONPATH": str(fork)}
    assert follow(ADDING, fork) < 100
    (fork / "tests/test_three_services.py").write_text(THREE_SERVICES)
    run(sys.executable, "-m", "ruff", "check", "notification_service", "migrations", cwd=fork)
    tests = ["tests/test_notifications.py", "tests/test_three_services.py", "tests/project/test_migrations.py"]
    run(sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'inner'}", *tests, cwd=fork, env=env)

    follow(REMOVING, fork)
    (fork / "notification_service/handlers.py").write_text("from shared.inbox import Inbox\ninbox = Inbox()")
    (fork / "shared/contracts/services.py").write_text(
        "from shared.topology import Service, Topology\n"
        "SERVICES = Topology(Service('notifications', 'notification_service', 8002))"
    )
    # The original is installed too, and would otherwise stand in for a package that was removed.
    for package in ("order_service", "warehouse_service"):
        (fork / f"{package}.py").write_text("raise ImportError")
    done = orderflow("up", "--once", "--port=0", cwd=fork, env=env)
    assert done.returncode == 0, done.stderr
    assert (fork / ".orderflow/logs/notifications-1.log").exists()
