"""Who began a chain, and what caused each of its steps."""

from contextlib import suppress

import pytest

from shared import jobs, outbox
from shared.events.envelope import Envelope
from shared.ids import new_id
from shared.inbox import Inbox
from shared.jobs import Worker
from shared.origin import MAX_BAGGAGE_LENGTH, Origin, encode_baggage, origin
from shared.testing.waiting import until
from tests.shared.jobs.test_jobs import add
from tests.shared.lab import BatchedNote, Counter, Note, Receipt, note
from tests.shared.lab.receiver.handlers import Chore
from tests.shared.producing import NOTES
from tests.shared.producing import producer as producer


def carried(service):
    return dict(service.sql("SELECT subject, origin FROM outbox_messages"))


def test_origin_travels_from_a_request_across_services_and_into_the_logs(deployment):
    sender, receiver = deployment.start("sender", "receiver")
    headers = {"baggage": "tenant=forged", "correlationid": "forged"}
    body = {"name": "a", "act": "log_a_line"}
    sender.http.post("/notebooks/one?tenant=a%2C%3D%20%C3%A4", json=body, headers=headers).raise_for_status()
    until("the receipt", lambda: sender.logged("event processed"))

    [(note_id, began)] = deployment.sql("sender", "SELECT id::text, origin FROM outbox_messages")
    assert began == {"actor": "demo", "correlation_id": began["correlation_id"], "baggage": {"tenant": "a,= ä"}}
    assert began["correlation_id"] != "forged"
    caused = began | {"causation_id": note_id}
    for line, expected in [
        (sender.logged("event committed"), began),
        (sender.logged("event published"), began),
        (receiver.logged("a line of the handler's own"), caused),
        (receiver.logged("event committed"), caused),
        (sender.logged("event processed"), caused),
    ]:
        assert {name: value for name, value in line[0].items() if name in caused} == expected


def test_actor_goes_on_the_wire_with_the_type_that_its_extension_requires(producer):
    producer.write("a", "note", "note")
    producer.sql("""UPDATE outbox_messages SET origin = '{"actor": "ann"}' WHERE sequence = 1""")
    producer.relay()
    sent = [(event.get("authid"), event.get("authtype")) for event in producer.events(NOTES)]
    assert sent == [("ann", "unknown"), (None, None)]


def test_origin_passes_through_a_job_which_names_its_subject(harness):
    inbox, worker = Inbox(), Worker()

    @inbox.on(Note)
    async def add_job(session, event):
        jobs.add(session, Chore(name=event.name))

    @worker.on(Chore)
    async def add_event(session, chore):
        outbox.add(session, Counter(chore.name), Receipt(name=chore.name))

    service = harness("receiver", inbox, worker)
    service.deliver(
        note("a", subject="book", authid="ann", correlationid="c", baggage="tenant=1;x=y, b=%20"), note("old")
    )
    service.advance()
    added = {
        row[0]: row[1:] for row in service.sql("SELECT subject, origin ->> 'causation_id', id::text FROM worker_jobs")
    }
    assert (added["book"][0], added["old"][0]) == ("a", "old")
    assert carried(service) == {
        "a": {
            "actor": "ann",
            "correlation_id": "c",
            "causation_id": added["book"][1],
            "baggage": {"tenant": "1", "b": " "},
        },
        "old": {"correlation_id": "old", "causation_id": added["old"][1]},
    }


def test_in_a_list_each_new_event_has_its_members_origin_or_only_what_is_true_of_all(harness):
    inbox, subjects = Inbox(), {"a": "a", "b": str(new_id()), "c": "c"}

    @inbox.on_batch(BatchedNote)
    async def reply(session, batch):
        outbox.add(session, Counter("a"), Receipt(name="by its aggregate"))
        outbox.add(session, Counter("by a field"), Receipt(name=subjects["b"]))
        outbox.add(session, Counter("given"), Receipt(name=subjects["b"]), origin=batch[0].origin)
        outbox.add(session, Counter("c"), Receipt(name=subjects["b"]))
        outbox.add(session, Counter("by chance"), Receipt(name="a"))

    service = harness("receiver", inbox)
    service.deliver(
        *(
            note(name, kind=BatchedNote, subject=subject, authid=name, correlationid="c", baggage="t=1")
            for name, subject in subjects.items()
        )
    )
    common = {"correlation_id": "c", "baggage": {"t": "1"}}
    a, b = (common | {"actor": name, "causation_id": name} for name in "ab")
    assert carried(service) == {"a": a, "by a field": b, "given": a, "c": common, "by chance": common}


def test_list_never_mixes_baggage(harness):
    inbox, worker, lists = Inbox(), Worker(), []

    @inbox.on_batch(BatchedNote)
    async def of_events(session, batch):
        lists.append((origin(session).baggage["t"], "".join(each.event.name for each in batch)))

    @worker.on_batch(Chore)
    async def of_jobs(session, batch):
        lists.append((origin(session).baggage["t"], "".join(sorted(chore.name for chore in batch))))

    service = harness("receiver", inbox, worker)
    service.deliver(
        note("a", kind=BatchedNote, baggage="t=1"),
        note("b", kind=BatchedNote, baggage="t=2"),
        note("c", kind=BatchedNote, baggage="t=1"),
        note("d", kind=BatchedNote, baggage="t=2", subject="c", sequence=2),
    )
    for name, tenant in zip("xyz", "121", strict=True):
        add(service, name, origin=Origin(baggage={"t": tenant}))
    service.advance()
    assert sorted(lists) == [("1", "ac"), ("1", "xz"), ("2", "b"), ("2", "d"), ("2", "y")]


@pytest.mark.parametrize(
    "given",
    [
        {"baggage": {"t": "x" * MAX_BAGGAGE_LENGTH}},
        {"baggage": {"t": 1}},
        {"baggage": {"t": "\0"}},
        {"actor": "x" * 256},
    ],
)
def test_origin_that_cannot_travel_is_refused_when_added_and_left_out_when_it_arrives(given):
    with pytest.raises(outbox.CannotStore):
        Origin(**given).to_store()
    baggage = given.get("baggage")
    with suppress(TypeError, AttributeError):
        baggage = encode_baggage(baggage)
    assert Envelope(id="1", source="/", type="t", authid=given.get("actor"), baggage=baggage).origin == Origin()
