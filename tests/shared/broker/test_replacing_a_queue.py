"""The runbook's steps for a queue that exists with other arguments."""

import re
from textwrap import dedent

import pytest
from aio_pika import DeliveryMode, Message

from shared.testing.processes import run
from shared.testing.waiting import until
from tests.shared.lab import RECEIVER, note
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_runbooks_steps_lose_no_event(deployment, kind):
    broker, queue = deployment.servers.broker, RECEIVER.queue
    steps = (ROOT / "docs/runbook.md").read_text().partition("# A queue was declared otherwise")[2].partition("\n#")[0]
    set_up, _, move_out = dedent(re.search(r"```sh\n(.*?)\n *```", steps, re.DOTALL)[1]).rpartition("\n")
    delete, move_back = re.findall(r"run `(.*?)`", steps)

    def shell(command):
        run(["sh", "-ec", f"{set_up}\n{command}"], broker._env | {"QUEUE": queue})

    broker.call(lambda opened: opened.channel.declare_queue(queue, durable=True, arguments={"x-queue-type": kind}))
    for number in (1, 2, 3):
        body = note(f"old {number}", subject="book", sequence=number)
        broker.put(queue, Message(body, delivery_mode=DeliveryMode.PERSISTENT))
    [stuck] = deployment.start("receiver")
    until("the symptom", lambda: "inequivalent arg" in stuck.log.read_text())
    stuck.stop()

    sender, _ = quiet = deployment.start("sender", "receiver", relay_mode="off", consumer_enabled=False)
    sender.post("/notebooks/meanwhile", {"name": "meanwhile"})
    shell(move_out)
    until("it to be empty", lambda: broker.depth(queue) == 0)
    shell(delete)
    for replica in quiet:
        replica.stop()
    deployment.start("sender", "receiver")
    until("the event that waited", lambda: deployment.count("receiver", "inbox_messages") == 1)
    shell(move_back)
    until("all four", lambda: deployment.count("receiver", "inbox_messages WHERE state = 'processed'") == 4)
    assert broker.depth(f"{queue}.kept") == 0
    broker.delete_queues(f"{queue}.kept")
