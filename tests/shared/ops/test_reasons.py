"""Each unfinished row has one reason, and the lists, the counts and the ages agree on it. Nothing runs here."""

import pytest

from shared.ids import new_id
from shared.ops.reasons import MAX_COUNTED
from tests.support import problem

LEASE = {"lease_token": "gen_random_uuid()"}
PAST, SOON = "now() - interval '1 hour'", "now() + interval '1 hour'"
ERROR = {"state": "'retrying'", "last_error": "'Down: 500'", "attempts": "1"}
ASKED = {"state": "'retrying'", "last_error": "'TooMany: it asked to run again in 3600 s'"}
UNREADABLE = {"state": "'retrying'", "last_error": "'BreaksContract: no field x'"}
FAILED = {"state": "'failed'", "last_error": "'Down: 500'"}

_TYPES = f"""
INSERT INTO work_types (kind, type, version, paused_at, held_until, changed_at)
SELECT kind, type, '', paused_at, held_until, changed_at FROM unnest(ARRAY['inbox', 'jobs']) AS kind, (VALUES
    ('paused', now(), NULL::timestamptz, NULL::timestamptz), ('held', NULL, {SOON}, NULL),
    ('changing', NULL, NULL, now()), ('resumed', {PAST}, NULL, NULL)
) AS types (type, paused_at, held_until, changed_at);
INSERT INTO worker_limits (type, per_value, next_start_at, held_until) VALUES
    ('limited', 'paced', {SOON}, NULL), ('limited', 'full', {PAST}, NULL), ('limited', 'free', {PAST}, NULL),
    ('limited', 'held', {PAST}, {SOON})
"""
_DEFAULTS = {
    "outbox_messages": {"payload": "'{}'"},
    "inbox_messages": {
        "source": "'/s'",
        "event_id": "''",
        "state": "'waiting'",
        "body": """'{"id": "1", "source": "/s", "type": "a"}'""",
    },
    "worker_jobs": {"payload": "'{}'", "run_at": PAST},
}


class Rows:
    def __init__(self, harness):
        self.sql, self.client = harness.sql, harness.client()
        self.sql(_TYPES)

    def get(self, path, **query):
        return self.client.get(f"/ops/{path}", params=query).raise_for_status().json()

    def add(self, table, kind="plain", **columns):
        """The values are SQL."""
        columns = {"id": f"'{new_id()}'", "type": f"'{kind}'", "created_at": PAST, **_DEFAULTS[table], **columns}
        self.sql(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(map(str, columns.values()))})")
        return columns["id"].strip("'")

    def event(self, subject, sequence=1, kind="plain", at="NULL", **columns):
        self.sql("INSERT INTO inbox_positions (lane, source) VALUES (%s, '/s') ON CONFLICT DO NOTHING", subject)
        return self.add(
            "inbox_messages", kind, subject=f"'{subject}'", sequence=sequence, next_attempt_at=at, **columns
        )

    def job(self, kind="plain", **columns):
        return self.add("worker_jobs", kind, **columns)

    def tallies(self, box):
        return [each for kind in self.get("activity")["types"] if kind["box"] == box for each in kind["unfinished"]]

    def check(self, box, expected):
        assert {each["id"]: each["reason"] for each in self.get(box)["items"] if each["id"] in expected} == expected
        counted = []
        for tally in self.tallies(box):
            listed = self.get(box, type=tally["type"], reason=tally["reason"])["items"]
            assert (len(listed), sum(each["is_failing"] for each in listed)) == (tally["count"], tally["failing"])
            counted += [each["id"] for each in listed]
        assert {each for each, reason in expected.items() if reason} <= set(counted)

    def hours(self, box):
        ages = self.get("status")[box].items()
        return {name.split("_")[1]: round(age / 3600) for name, age in ages if name.startswith("oldest_")}


@pytest.fixture
def rows(harness):
    return Rows(harness("receiver"))


def test_each_event_in_the_inbox_has_its_reason(rows):
    event = rows.event
    expected = {
        event("a", at=SOON, **LEASE): "running",
        event("a", 2): "due",
        event("lease ran out", at=PAST, **LEASE): "due",
        event("about to be woken"): "due",
        event("b", at=SOON, **ERROR): "retrying",
        event("b", 2): "behind",
        event("c", at=SOON, **ERROR, **LEASE): "running",
        event("c", 2): "behind",
        event("d", **FAILED): "failed",
        event("d", 2): "behind",
        event("e", 2): "gap",
        event("e", 3): "behind",
        event("other topics between", 5, waits_for=0): "due",
        event("f", 1, "paused", PAST): "paused",
        event("f", 2): "behind",
        event("parked by the last release", 1, "paused", SOON): "paused",
        event("g", 1, "paused", **FAILED): "failed",
        event("h", 1, "held", PAST): "held",
        event("i", at=SOON, **ASKED): "held",
        event("j", 1, "changing", SOON, **UNREADABLE): "left",
        event("k", state="'processed'", finished_at="now()"): None,
    }
    rows.check("inbox", expected)


def test_each_job_has_its_reason(rows):
    job, running = rows.job, {"state": "'running'", "leased_until": SOON}
    expected = {
        job(): "due",
        job(run_at=SOON): "scheduled",
        job(**running): "running",
        job(state="'running'", leased_until=PAST): "due",
        job(run_at=SOON, **ERROR): "retrying",
        job(**ERROR): "due",
        job(**FAILED): "failed",
        job("paused"): "paused",
        job("paused", run_at=SOON, **ERROR): "paused",
        job("paused", run_at=SOON): "scheduled",
        job("held"): "held",
        job(run_at=SOON, **ASKED): "held",
        job("changing", run_at=SOON, **UNREADABLE): "left",
        job("limited", per_value="'paced'"): "limited",
        job("limited", per_value="'full'", **running): "running",
        job("limited", per_value="'full'"): "limited",
        job("limited", per_value="'free'"): "due",
        job("limited", per_value="'held'"): "held",
        job(state="'done'", finished_at="now()"): None,
    }
    rows.check("jobs", expected)
    assert all(each["until"] for each in rows.get("jobs", reason="held")["items"])


def test_each_event_in_the_outbox_has_its_reason(rows):
    def event(subject, sequence, **columns):
        return rows.add("outbox_messages", subject=f"'{subject}'", sequence=sequence, **columns)

    expected = {
        event("a", 1, available_at=SOON, **LEASE): "running",
        event("a", 2): "due",
        event("b", 1, available_at=SOON): "retrying",
        event("b", 2): "behind",
        event("c", 1, failed_at="now()"): "failed",
        event("c", 2): "behind",
        event("d", 1, published_at="now()"): None,
    }
    rows.check("outbox", expected)


def test_what_waits_on_purpose_is_no_trouble_and_has_no_age(rows):
    for kind in ("paused", "held"):
        rows.job(kind), rows.event(kind, 1, kind, PAST), rows.event(kind, 2)
    for columns in (ASKED, UNREADABLE):
        rows.job("changing", run_at=SOON, retrying_since=PAST, **columns)
        rows.event(str(new_id()), 1, "changing", SOON, **columns)
    for value in ("paced", "held"):
        rows.job("limited", per_value=f"'{value}'")
    assert {(each["trouble"], each["failing"]) for box in ("inbox", "jobs") for each in rows.tallies(box)} == {
        (None, 0)
    }
    assert {*rows.hours("inbox").values(), *rows.hours("jobs").values()} == {0}
    assert rows.get("jobs/failures")["items"] == rows.get("inbox/failures")["items"] == []
    assert rows.get("jobs", due=True)["items"] == []


def test_backlog_is_not_a_gap(rows):
    rows.event("busy", at=SOON, **LEASE), rows.event("busy", 2)
    assert rows.hours("inbox") == {"due": 1, "gap": 0, "waiting": 1, "retrying": 0}
    rows.event("broken", 2, created_at="now() - interval '2 hours'")
    assert rows.hours("inbox") == {"due": 1, "gap": 2, "waiting": 2, "retrying": 0}
    assert {each["reason"] for each in rows.tallies("inbox") if each["trouble"] == "late"} == {"due", "gap"}


def test_paused_type_keeps_its_errors_and_is_not_late_once_it_is_resumed(rows):
    rows.job("resumed", retrying_since=PAST, **ERROR), rows.event("a", 1, "resumed", PAST, **ERROR)
    for box in ("inbox", "jobs"):
        assert [each["count"] for each in rows.get(f"{box}/failures")["items"]] == [1]
        rows.client.post(f"/ops/{box}/resume", json={"type": "resumed"}).raise_for_status()
        assert set(rows.hours(box).values()) == {0}
    rows.sql(f"UPDATE work_types SET held_until = {PAST} WHERE type = 'resumed'")
    assert rows.hours("jobs") == {"due": 1, "retrying": 1}


def test_count_that_has_stopped_says_so_and_the_others_stay_true(rows):
    rows.job()
    rows.sql(
        f"INSERT INTO worker_jobs (id, type, payload, run_at) SELECT gen_random_uuid(), 'plain', '{{}}', {SOON}"
        " FROM generate_series(0, %s)",
        MAX_COUNTED,
    )
    counts = [
        (each["reason"], each["count"], each["is_cut"]) for each in rows.tallies("jobs") if each["type"] == "plain"
    ]
    assert counts == [("due", 1, False), ("scheduled", MAX_COUNTED, True)]


def test_repair_takes_one_error_of_a_cause_and_nothing_stored_since_it_was_counted(rows, harness):
    for status in (500, 500, 401):
        rows.job(state="'failed'", last_error=f"'Down: {status}'")
    [group] = rows.get("jobs/failures")["items"]
    assert [(each["last_error"], each["count"]) for each in group["errors"]] == [("Down: 500", 2), ("Down: 401", 1)]
    digest = group["errors"][0]["digest"]
    assert len(rows.get("jobs", digest=digest)["items"]) == 2
    rows.job(created_at="now()", **FAILED)
    choice = {"type": "plain", "digest": digest, "up_to": group["newest_at"]}
    assert rows.client.post("/ops/jobs/discard", json=choice).json() == {"count": 2}
    problem(harness("receiver").client(scope="ops:read").get("/ops/jobs", params={"digest": digest}), 422)
