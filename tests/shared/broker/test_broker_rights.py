import pytest

from shared.testing.waiting import until
from tests.shared.lab import RECEIVER


def least_rights(own, subscriber):
    """To configure, write and read, as docs/deploying.md gives them."""
    return (
        rf"^(events|({own}|{subscriber})\.events(\.dead)?)$",
        rf"^(events|amq\.default|({own}|{subscriber})\.events)$",
        rf"^(events|({own}|{subscriber})\.events|{own}\.events\.dead)$",
    )


@pytest.mark.slow
def test_everything_works_with_the_least_rights(deployment, request):
    broker, replicas = deployment.servers.broker, []
    broker.call(lambda connection: connection.channel.exchange_delete("events"))
    for own, subscriber in (("sender", "receiver"), ("receiver", "sender")):
        broker.control("add_user", own, broker.password)
        request.addfinalizer(lambda user=own: broker.control("delete_user", user))
        broker.control("set_permissions", own, *least_rights(own, subscriber))
        replicas.append(deployment.spawn(own, broker_url=broker.url().replace("//orderflow:", f"//{own}:")))
    sender, receiver = (replica.ready() for replica in replicas)

    sender.post("/notebooks/a", {"name": "a"})
    until("the receipt", lambda: deployment.count("sender", "effects"))
    sender.post("/ops/outbox/replay", {"since": "2000-01-01T00:00:00Z", "to": "receiver"})
    until("the replay", lambda: receiver.logged("event duplicate"))

    broker.publish("note.x", [b"broken"])
    until("a dead letter", lambda: receiver.get("/ops/dead-letters")["items"])
    until("it to be back after the look", lambda: broker.depth(RECEIVER.dead_letter_queue))
    assert receiver.post("/ops/dead-letters/requeue")["count"] == 1
    until("it to come back", lambda: len(receiver.logged("dead-lettered")) == 2)
    until("the whole status", lambda: receiver.get("/ops/status")["broker"].get("blocked") is False)
    assert not sender.logged("interrupted") + receiver.logged("interrupted")
