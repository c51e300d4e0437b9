"""A payload is either refused when it is added, or reaches its code whole."""

from typing import Any

import pytest

from shared import jobs
from shared.events import Event
from shared.inbox import Inbox
from shared.testing.harness import cloud_event
from tests.shared.jobs.test_jobs import add


class Chore(jobs.Job):
    type = "anything.v1"
    anything: Any


class Note(Event):
    type = "note.anything.v1"
    anything: Any


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("make", [lambda: nested(300), lambda: nested(5000), circular, object, lambda: b"\xff"])
def test_what_json_cannot_hold_is_refused_as_that(harness, make):
    with pytest.raises(jobs.CannotStore, match="Chore"):
        add(harness("receiver"), Chore(anything=make()))


def test_deepest_payload_that_is_accepted_is_handled(harness):
    inbox, worker, got = Inbox(), jobs.Worker(), []

    async def keep(session, payload):
        got.append(payload.anything)

    inbox.on(Note)(keep)
    worker.on(Chore)(keep)
    receiver = harness("receiver", inbox, worker)
    for depth in range(210, 0, -1):
        try:
            add(receiver, Chore(anything=nested(depth)))
            break
        except jobs.CannotStore:
            continue
    receiver.advance()
    receiver.deliver(cloud_event(Note(anything=nested(depth)), "a"))
    assert depth > 190
    assert got == [nested(depth)] * 2
