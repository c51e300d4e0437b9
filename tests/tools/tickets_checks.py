"""More of what the last release's guide says of its tickets service. test_forking.py runs this in its copy."""

import json

from shared.testing.waiting import until

NOTE_THE_SETTINGS = """
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.title := current_setting('transaction_isolation') || ', ' || current_setting('lock_timeout'); RETURN NEW;
END $$;
CREATE TRIGGER note BEFORE UPDATE ON ticket FOR EACH ROW EXECUTE FUNCTION note()
"""


def test_route_has_its_own_isolation_and_time_limit(harness):
    tickets = harness("tickets")
    tickets.sql(NOTE_THE_SETTINGS)
    ticket = tickets.client().post("/tickets", json={"title": "Help"}).json()
    assert tickets.client(subject="another").post(f"/tickets/{ticket['id']}/escalate").status_code == 404
    assert tickets.client().post(f"/tickets/{ticket['id']}/escalate").status_code == 204
    assert tickets.sql("SELECT title FROM ticket") == [("serializable, 200ms",)]


def test_event_of_another_repository_arrives_through_the_broker(deployment):
    [tickets] = deployment.start("tickets")
    until("it to have joined", lambda: deployment.count("tickets", "inbox_starts"))
    event = {"specversion": "1.0", "id": "1", "source": "/billing", "type": "invoice.overdue.v1"}
    deployment.servers.broker.publish(event["type"], [json.dumps(event | {"data": {"customer": "demo"}}).encode()])
    [ticket] = until("its ticket", lambda: tickets.get("/tickets")["items"])
    assert ticket["title"] == "An invoice is overdue"
