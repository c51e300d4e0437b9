"""Failures by their cause, and the repairs of many rows at once."""

import json

import pytest

from shared.ids import new_id
from shared.testing.waiting import until
from tests.shared.lab import BatchedNote, Note, note
from tests.support import bearer, insert_event, problem


def effects(pair):
    return [name for (name,) in pair.sql("receiver", "SELECT name FROM effects ORDER BY turn")]


def final_results(replica, kind, **choice):
    answer = replica.http.post(f"/ops/{kind}/retry", json=choice)
    address = answer.url.join(answer.headers["location"])

    def settled():
        results = replica.http.get(address).json()
        return not results.pop("waiting") and results

    return answer.json() | until("each to be tried", settled)


def test_errors_that_differ_in_ids_and_numbers_have_one_cause(pair):
    errors = {
        "S3Error: no order # for # at #": [
            f"S3Error: no order {new_id()} for ann@shop.example at 2026-12-25T10:00:00Z",
            f"S3Error: no order {new_id().hex} for bob.b+x@shop.example at 1.5",
            "S3Error: no order ord_8f3a for SKU-12 at 1,000",
        ],
        'CheckViolation: it violates "closed"': [
            f'CheckViolation: it violates "closed" DETAIL: Failing row contains ({name}).' for name in ("ann", "bob")
        ],
        "Refused: for url '#' with: #": [
            "Refused: for url 'https://hooks.example/path?token=secret' with: 'Ann Smith'",
            """Refused: for url 'http://user:secret@other.example' with: "Bob: 'B'\"""",
        ],
    }
    for cause, examples in errors.items():
        for number, error in enumerate(examples):
            pair.add_job("retrying" if number else "failed", "1 hour", error=error, subject=cause)
    pair.add_job("failed", kind="other.v1", error="Odd: '%(type)s' {x}")
    groups = pair.receiver.get("/ops/jobs/failures")
    assert [(each["cause"], each["count"], each["failed"], each["retrying"]) for each in groups["items"]] == [
        ("S3Error: no order # for # at #", 3, 1, 2),
        ('CheckViolation: it violates "closed"', 2, 1, 1),
        ("Refused: for url '#' with: #", 2, 1, 1),
        ("Odd: '%(type)s' {x}", 1, 1, 0),
    ]
    for group in groups["items"]:
        choice = {"type": group["type"], "cause": group["cause"]}
        members = pair.receiver.get("/ops/jobs", **choice)["items"]
        assert len(members) == group["count"]
        assert group["example"] in [{name: each[name] for name in ("id", "subject", "last_error")} for each in members]
        assert pair.receiver.post("/ops/jobs/discard", choice) == {"count": 1}
        assert pair.receiver.post("/ops/jobs/discard", choice | {"state": "retrying"}) == {"count": group["retrying"]}
    assert pair.count("receiver", "worker_jobs WHERE discarded_by = 'demo'") == 8
    assert pair.receiver.get("/ops/jobs/failures") == {"items": [], "is_cut": False}


def test_retry_of_one_cause_leaves_the_other_and_counts_its_results(pair):
    for act in ("behave", "behave", "give_up"):
        pair.add_job("retrying", "1 hour", "chore.v1", error="Down: 500", act=act)
    other = pair.add_job("retrying", "1 hour", "chore.v1", error="Refused: 401")
    assert pair.receiver.post("/ops/jobs/retry", {"cause": "Down: #"}) == {"count": 0}
    results = final_results(pair.receiver, "jobs", cause="Down: #", state="retrying")
    assert results == {"count": 3, "succeeded": 2, "failed": 1, "paused": 0, "dropped": 0}
    assert pair.count("receiver", "worker_jobs WHERE id = %s AND run_at > now()", other) == 1


def test_retrying_messages_run_now(pair):
    pair.close_receiver()
    pair.publish(note("a"), note("b"))
    pair.await_rows("receiver", "inbox_messages WHERE state = 'failed'", 2)
    pair.sql("receiver", "UPDATE inbox_messages SET state = 'retrying', next_attempt_at = now() + interval '1 hour'")
    pair.open_receiver()
    results = final_results(pair.receiver, "inbox", type=f" {Note.type} ", state="retrying")
    assert results == {"count": 2, "succeeded": 2, "failed": 0, "paused": 0, "dropped": 0}


def test_discard_in_bulk_lets_the_followers_go_and_leaves_other_causes(pair):
    broken = [note(f"broken {n}", subject=f"s{n}", data=0) for n in range(3)]
    followers = [note(f"next {n}", subject=f"s{n}", sequence=2) for n in range(3)]
    pair.publish(*broken, *followers, note("loose", sequence=None, data=0), note("other", "give_up"))
    pair.await_rows("receiver", "inbox_messages WHERE state = 'failed'", 5)
    group, _ = pair.receiver.get("/ops/inbox/failures")["items"]
    assert pair.receiver.post("/ops/inbox/discard", {"type": Note.type, "cause": group["cause"]}) == {"count": 4}
    pair.await_rows("receiver", "effects WHERE name LIKE 'next%%'", 3)
    assert pair.count("receiver", "inbox_messages WHERE discarded_by = 'demo'") == 4
    assert [each["subject"] for each in pair.receiver.get("/ops/inbox", state="failed")["items"]] == ["other"]


def test_choice_that_is_too_wide_or_unknown_is_refused(pair):
    for path, body in (
        ("inbox/discard", {}),
        ("jobs/discard", {"state": "retrying"}),
        ("inbox/retry", {"state": "ignored"}),
        ("inbox/retry", {"state": "processed", "type": Note.type}),
        ("jobs/retry", {"state": "ignored", "type": "chore.v1"}),
        ("jobs/retry", {"cause": "\0"}),
    ):
        problem(pair.receiver.http.post(f"/ops/{path}", json=body), 422)
    problem(pair.receiver.http.post("/ops/jobs/pause", json={"type": "chore"}), 404)


@pytest.mark.parametrize(("kind", "length"), [(Note, 8), (BatchedNote, 8)])
def test_ignored_messages_are_applied_once_each_and_in_order(pair, kind, length):
    # They arrive under a type with no handler, and then get the type that a new release would handle.
    sequences = range(length, 0, -1)
    notes = [note(f"{s} {n:03}", subject=s, sequence=n, type="note.new.v1") for s in "ab" for n in sequences]
    pair.publish(*notes, note("loose", sequence=None, type="note.new.v1"), note("x", type="note.other.v1"))
    pair.await_rows("receiver", "inbox_messages WHERE state = 'ignored'", 2 * length + 2)
    renaming = "type = %s, body = replace(body, 'note.new.v1', %s) WHERE type = 'note.new.v1'"
    pair.sql("receiver", f"UPDATE inbox_messages SET {renaming}", kind.type, kind.type)

    choice = {"type": kind.type, "state": "ignored"}
    assert pair.receiver.post("/ops/inbox/retry", choice) == {"count": 2 * length + 1}
    pair.publish(note(f"a {length + 1:03}", subject="a", sequence=length + 1), *notes[:5])
    assert pair.receiver.post("/ops/inbox/retry", choice) == {"count": 0}
    pair.await_rows("receiver", "inbox_messages WHERE state = 'processed'", 2 * length + 2)
    for subject, count in (("a", length + 1), ("b", length)):
        applied = [name for name in effects(pair) if name.startswith(subject)]
        assert applied == [f"{subject} {n:03}" for n in range(1, count + 1)]
    assert effects(pair).count("loose") == 1
    assert pair.receiver.post("/ops/inbox/discard", {"type": "note.other.v1", "state": "ignored"}) == {"count": 1}


def test_ignored_message_waits_for_a_later_one_that_is_running(pair):
    pair.publish(note("first", subject="s", type="note.new.v1"))
    pair.await_rows("receiver", "inbox_messages WHERE state = 'ignored'")
    renaming = "type = %s, body = replace(body, 'note.new.v1', %s)"
    pair.sql("receiver", f"UPDATE inbox_messages SET {renaming}", Note.type, Note.type)
    with pair.effects_locked():
        pair.publish(note("second", subject="s", sequence=2))
        pair.await_rows("receiver", "pg_locks WHERE NOT granted")
        assert pair.receiver.post("/ops/inbox/retry", {"type": Note.type, "state": "ignored"}) == {"count": 1}
        pair.await_rows("receiver", "inbox_messages WHERE sequence = 1 AND next_attempt_at IS NULL")
    pair.await_rows("receiver", "effects", 2)
    assert effects(pair) == ["second", "first"]


def test_paused_types_are_kept_until_they_are_resumed(pair):
    receiver, types = pair.receiver, {"inbox": Note.type, "jobs": "chore.v1"}
    for kind, name in types.items():
        assert receiver.post(f"/ops/{kind}/pause", {"type": name}) == {"type": name, "paused": True}
    assert {kind: receiver.get("/ops/status")[kind]["paused"] for kind in types} == {k: [n] for k, n in types.items()}
    pair.add_job("scheduled", kind="chore.v1")
    pair.add_job("scheduled", kind="long-chore.v1", subject="free job")
    pair.publish(note("held"), note("free event", kind=BatchedNote))
    pair.await_rows("receiver", "effects WHERE name LIKE 'free%%'", 2)
    paused = [each for each in receiver.get("/ops/activity")["types"] if each["paused_by"] == "demo"]
    assert [(each["type"], each["backlog"]) for each in paused] == [(Note.type, 1), ("chore.v1", 1)]
    for kind, name in types.items():
        receiver.post(f"/ops/{kind}/resume", {"type": name})
    pair.await_rows("receiver", "effects", 4)


def test_scheduled_job_runs_now_and_a_schedule_keeps_its_time(pair):
    pair.receiver.post(f"/ops/jobs/{pair.add_job('scheduled', '1 day', 'chore.v1')}/retry")
    pair.await_rows("receiver", "effects")
    before = pair.schedule()
    pair.receiver.post(f"/ops/jobs/{before['next_tick']['id']}/retry")
    pair.await_rows("receiver", "effects", 2)
    after = pair.schedule()
    assert (before["last_at"], bool(after["last_at"])) == (None, True)
    assert after["next_tick"] == before["next_tick"] | {"id": after["next_tick"]["id"]} != before["next_tick"]


def test_viewer_gets_every_list_with_no_payload_or_error_and_can_repair_nothing(pair):
    receiver, viewer = pair.receiver, bearer(pair.token("receiver", "support", "ops:read"))
    secret = "secret1"
    pair.close_receiver()
    pair.publish(note(secret, subject="s", id="e", authid="ann", baggage=f"card={secret}"))
    pair.await_rows("receiver", "inbox_messages WHERE state = 'failed'")
    pair.add_job("failed", error=f"Declined: card {secret}", act=secret)
    pair.sql("receiver", "UPDATE worker_jobs SET progress = to_jsonb(%s::text) WHERE state = 'failed'", secret)
    pair.sql("receiver", "UPDATE work_types SET paused_at = now(), paused_by = %s", f"PauseType: {secret}")
    large = insert_event(pair, "s", 1, {secret: "x" * 2**20}, "receipt.sent.v1", "receiver")
    pair.kill_letters(json.dumps({"id": secret}).encode())

    needs = {"source": "/sender", "since": "2020-01-01T00:00Z", "at": "2020-01-01T00:00Z", "text": "s"}
    paths = {path: each for path, each in receiver.get("/openapi.json")["paths"].items() if path.startswith("/ops/")}
    told = set()
    for path, methods in paths.items():
        if "post" in methods:
            problem(receiver.http.post(path.replace("{id}", large), headers=viewer), 403)
        if "get" in methods:
            query = needs | ({"id": large} if path == "/ops/outbox" else {})
            assert secret not in receiver.http.get(path, params=query, headers=viewer).raise_for_status().text
            if secret in receiver.http.get(path, params=query).text:
                told.add(path.removeprefix("/ops/"))
    assert told == {"outbox", "inbox", "jobs", "inbox/failures", "jobs/failures", "dead-letters", "status", "activity"}

    through_sender = {"params": {"peer": receiver.url, "state": "failed"}, "headers": viewer}
    [job] = pair.sender.http.get("/ops/peer/jobs", **through_sender).json()["items"]
    [event] = pair.sender.http.get("/ops/peer/inbox", **through_sender).json()["items"]
    assert (job["cause"], event["origin"]["actor"]) == ("Declined: card #", "ann")
    problem(pair.sender.http.post("/ops/peer/jobs/retry", **through_sender), 403)


def test_entries_have_their_origin(pair):
    pair.write("traced")
    pair.await_rows("sender", "effects")
    [sent], [received], [reply] = (
        replica.get(f"/ops/{box}")["items"]
        for replica, box in ((pair.sender, "outbox"), (pair.receiver, "inbox"), (pair.receiver, "outbox"))
    )
    assert (sent["origin"]["actor"], sent["origin"]["causation_id"]) == ("demo", None)
    assert received["origin"] == sent["origin"]
    assert reply["origin"] == sent["origin"] | {"causation_id": sent["id"]}


def test_what_was_pasted_is_found(pair):
    subject = str(new_id())
    pair.write(subject)
    pair.await_rows("receiver", "effects")
    [received] = pair.receiver.get("/ops/inbox")["items"]
    job = pair.add_job("failed", key="charge-1", subject="invoice 7.")
    for text in (f'"{subject}"', f"{subject}.", subject.replace("-", "").upper(), f" see /orders/{subject}, "):
        assert pair.receiver.get("/ops/find", text=text) == {"subject": subject, "id": None}
    for text in (received["id"], f"'{received['event_id']}'"):
        assert pair.receiver.get("/ops/find", text=text) == {"subject": subject, "id": received["id"]}
    assert pair.sender.get("/ops/find", text=received["event_id"])["subject"] == subject
    for text in (job, "`charge-1`"):
        assert pair.receiver.get("/ops/find", text=text) == {"subject": "invoice 7.", "id": job}
    assert pair.receiver.get("/ops/find", text="invoice 7.") == {"subject": "invoice 7.", "id": None}
    assert pair.receiver.get("/ops/find", text="...") == {"subject": None, "id": None}
