import threading
from datetime import datetime

import psutil

from shared.ids import new_id
from shared.testing.waiting import until
from tests.shared.lab import note
from tests.support import problem


def rows(replica, box, count, **query):
    def listed():
        items = replica.get(f"/ops/{box}", **query)["items"]
        return len(items) == count and items

    return until(f"{count} rows of {query} in the {box}", listed)


def test_discarded_outbox_message_needs_its_gap_skipped(pair):
    sender, receiver, subject = pair.sender, pair.receiver, str(new_id())
    stuck, follower = pair.insert(subject, 1, {"note": "x" * 2**20}), pair.insert(subject, 2)
    [failed] = rows(sender, "outbox", 1, state="failed", subject=f" {subject.upper()} ")
    assert (failed["id"], failed["payload"], failed["behind"]) == (stuck, None, None)
    assert rows(sender, "outbox", 1, id=follower)[0]["behind"]["id"] == stuck
    assert sender.get("/ops/status")["outbox"].items() >= {"pending": 1, "failed": 1}.items()

    assert problem(sender.http.post(f"/ops/outbox/{follower}/discard"), 409)["type"] == "/problems/not-first"
    assert sender.post(f"/ops/outbox/{stuck}/discard").items() >= {"state": "discarded", "discarded_by": "demo"}.items()
    problem(sender.http.post(f"/ops/outbox/{stuck}/retry"), 409)
    [waiting] = rows(receiver, "inbox", 1, state="waiting")
    assert (waiting["waits_for"], waiting["behind"]) == (1, None)
    problem(receiver.http.post(f"/ops/inbox/{waiting['id']}/discard"), 409)

    assert receiver.post("/ops/inbox/skip-gaps", {"source": "/sender", "subject": "other"}) == {"count": 0}
    assert receiver.post("/ops/inbox/skip-gaps", {"source": "/sender", "subject": subject.upper()}) == {"count": 1}
    rows(receiver, "inbox", 1, state="ignored")
    pair.publish(note(subject))
    rows(receiver, "inbox", 1, state="discarded")
    assert not pair.count("receiver", "effects")


def test_published_message_is_sent_again_and_a_processed_one_is_left_alone(pair):
    sender, receiver = pair.sender, pair.receiver
    pair.write("once")
    [sent], [applied] = rows(sender, "outbox", 1, state="published"), rows(receiver, "inbox", 1, state="processed")
    assert (applied["event_id"], applied["source"], applied["payload"]) == (sent["id"], "/sender", sent["payload"])
    duplicates = receiver.metric("inbox_duplicates_total")
    assert sender.http.post(f"/ops/outbox/{sent['id']}/retry").status_code == 202
    until("the duplicate", lambda: receiver.metric("inbox_duplicates_total") > duplicates)
    for action in ("retry", "discard"):
        problem(receiver.http.post(f"/ops/inbox/{applied['id']}/{action}"), 409)
        for box in ("inbox", "outbox", "jobs"):
            problem(receiver.http.post(f"/ops/{box}/{new_id()}/{action}"), 404)
    assert pair.count("receiver", "effects") == 1


def test_discarding_a_failed_inbox_message_lets_its_followers_go(pair):
    receiver = pair.receiver
    pair.publish(note("broken", subject="s", data=0), note("good", subject="s", sequence=2))
    [failed], [waiting] = (rows(receiver, "inbox", 1, state=state) for state in ("failed", "waiting"))
    assert waiting["behind"] == {"id": failed["id"], "type": failed["type"], "sequence": 1, "state": "failed"}
    assert receiver.post("/ops/inbox/retry", {"type": "note.other.v1"}) == {"count": 0}
    assert receiver.post("/ops/inbox/retry", {"since": "2999-01-01T00:00:00Z"}) == {"count": 0}
    problem(receiver.http.post(f"/ops/inbox/{waiting['id']}/discard"), 409)
    assert receiver.post(f"/ops/inbox/{failed['id']}/discard")["discarded_by"] == "demo"
    assert rows(receiver, "inbox", 1, state="processed")[0]["id"] == waiting["id"]


def test_replay_goes_to_a_subscriber_and_keeps_the_first_time_of_publishing(pair):
    sender, since = pair.sender, "2020-01-01T00:00:00Z"
    pair.write("again")
    [first] = rows(sender, "outbox", 1, state="published")
    assert first["replayed_at"] is None
    for wrong in ("nobody", "sender", " "):
        refusal = problem(sender.http.post("/ops/outbox/replay", json={"since": since, "to": wrong}), 422)
        assert refusal["detail"].endswith("a subscriber of sender: receiver.")
    assert sender.get("/ops/outbox/replay", since=since) == {"count": 1}
    assert rows(sender, "outbox", 1) == [first]

    assert sender.post("/ops/outbox/replay", {"since": since, "to": " Receiver "}) == {"count": 1}
    [again] = rows(sender, "outbox", 1, state="published")
    assert (again["published_at"], again["replay_to"]) == (first["published_at"], ["receiver.events"])
    assert datetime.fromisoformat(again["replayed_at"]) > datetime.fromisoformat(first["published_at"])


def test_jobs_are_listed_retried_and_discarded(pair):
    receiver = pair.receiver
    later, failed = pair.add_job("scheduled", "1 day"), pair.add_job("failed", key="k")
    other = pair.add_job("failed", kind="other.v1")
    assert receiver.get("/ops/status")["jobs"].items() >= {"failed": 2, "oldest_due_seconds": 0}.items()
    [listed] = rows(receiver, "jobs", 1, state="failed", type="unknown.v1")
    assert listed.items() >= {"id": failed, "key": "k", "last_error": "declined", "subject": None}.items()
    problem(receiver.http.get("/ops/jobs?state=waiting"), 422)

    retried = receiver.http.post(f"/ops/jobs/{failed}/retry")
    assert (retried.status_code, retried.json()["state"]) == (202, "retrying")
    assert receiver.post("/ops/jobs/retry", {"type": "unknown.v1"}) == {"count": 0}
    assert receiver.post("/ops/jobs/retry") == {"count": 1}
    assert [job["id"] for job in rows(receiver, "jobs", 2, due="true")] == [failed, other]
    assert receiver.post(f"/ops/jobs/{later}/discard").items() >= {"state": "discarded", "discarded_by": "demo"}.items()
    problem(receiver.http.post(f"/ops/jobs/{later}/discard"), 409)


def test_list_of_large_events_is_bounded_in_bytes_and_its_cursor_reaches_them_all(pair):
    pair.sql(
        "receiver",
        "INSERT INTO inbox_messages (id, source, event_id, type, state, finished_at, body)"
        " SELECT gen_random_uuid(), '/sender', n, 'note.other.v1', 'ignored', now(), json_build_object("
        "  'specversion', '0.3', 'id', n::text, 'source', '/sender', 'type', 'note.other.v1',"
        "  'data', repeat('x', 1040000))"
        " FROM generate_series(1, 150) AS n",
    )
    process, peak, done = psutil.Process(pair.receiver.pid), [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seen, page = set(), {"next_cursor": ""}
    while page["next_cursor"] is not None:
        page = pair.receiver.get("/ops/inbox", limit=500, cursor=page["next_cursor"])
        assert 1 <= len(page["items"]) <= 5
        seen |= {item["event_id"] for item in page["items"] if len(item["payload"]) == 1040000}
    done.set()
    assert len(seen) == 150
    assert 0 < peak[0] < 256 * 2**20
    light = pair.receiver.get("/ops/inbox", limit=500, payload_limit=1000)["items"]
    assert [(item["payload"], item["payload_bytes"] > 10**6) for item in light] == [(None, True)] * 150
