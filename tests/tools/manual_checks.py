"""More of what the manual says of its services. test_forking.py runs this in its copy."""

import hmac
import json
import re
from datetime import date, timedelta
from importlib import import_module

import pytest

from shared import jobs
from shared.testing.waiting import until
from tests.support import ROOT, web_server

# The package exists only in that copy.
mail_jobs = import_module("mail_service.jobs")


@pytest.fixture
def provider():
    def accept(_, body):
        accept.mails.append(json.loads(body))
        return 200, b""

    with web_server(accept) as url:
        accept.mails, accept.settings = [], {"provider_url": url, "provider_key": "key"}
        yield accept


def commit(service, change):
    async def operation(session):
        async with session.begin():
            await change(session)

    service.call(operation)


def test_tickets_come_in_pages_and_a_key_is_for_one_content(harness):
    ada = harness("tickets").client(subject="ada")
    for title in ("old", "new"):
        ada.post("/tickets", json={"title": title}, headers={"Idempotency-Key": title})
    assert ada.post("/tickets", json={"title": "other"}, headers={"Idempotency-Key": "old"}).status_code == 422
    first = ada.get("/tickets", params={"limit": 1}).json()
    second = ada.get("/tickets", params={"cursor": first["next_cursor"]}).json()
    assert ([each["title"] for each in first["items"] + second["items"]], second["next_cursor"]) == (
        ["new", "old"],
        None,
    )


def test_webhook_needs_its_signature_and_names_the_actor(harness, provider):
    mail = harness("mail", **provider.settings)
    for key, status in ((b"another", 403), (b"key", 204)):
        headers = {"X-Signature": hmac.new(key, b"bounce", "sha256").hexdigest()}
        assert mail.client().post("/webhooks/bounced", content=b"bounce", headers=headers).status_code == status
    assert mail.sql("SELECT origin->>'actor' FROM worker_jobs") == [("mail-provider",)]


def test_moved_timer_runs_once_at_its_new_time(harness, provider):
    mail = harness("mail", **provider.settings)
    commit(mail, lambda session: mail_jobs.remind(session, "ada", timedelta(days=1)))
    commit(mail, lambda session: mail_jobs.remind(session, "ada", timedelta(days=3)))
    mail.advance(timedelta(days=2))
    assert provider.mails == []
    mail.advance(timedelta(days=2))
    assert (mail.job_states(), len(provider.mails)) == (["cancelled", "done"], 1)


def test_reports_go_on_from_the_saved_date(harness, provider):
    async def add(session):
        jobs.add(session, mail_jobs.SendReports(first=date(2027, 1, 1), last=date(2027, 1, 3)))

    mail = harness("mail", **provider.settings)
    commit(mail, add)
    mail.sql("""UPDATE worker_jobs SET progress = '"2027-01-02"'""")
    mail.advance(timedelta(seconds=5))
    assert sorted(each["text"] for each in provider.mails) == ["Report for 2027-01-02", "Report for 2027-01-03"]


def test_erased_person_is_in_no_table_and_gets_no_second_mail(deployment, provider):
    def tables_with_the_person(name):
        tables = deployment.sql(name, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return {table for (table,) in tables if deployment.count(name, f"{table} AS t WHERE t::text ~ 'lovelace'")}

    tickets, mail = deployment.start("tickets", "mail", **provider.settings)
    until("it to have joined", lambda: deployment.count("mail", "inbox_starts"))
    token = {"Authorization": f"Bearer {deployment.token('tickets', 'lovelace', 'tickets')}"}
    subject = tickets.http.post("/tickets", json={"title": "Help"}, headers=token).json()["id"]
    until("the mail", lambda: deployment.count("mail", "worker_jobs WHERE state = 'done'"))
    until("the marker", lambda: deployment.count("tickets", "outbox_messages WHERE state = 'published'"))
    assert tables_with_the_person("tickets") == {"ticket", "outbox_messages"}
    assert tables_with_the_person("mail") == {"inbox_messages", "worker_jobs"}

    deployment.sql("tickets", "DELETE FROM ticket")
    [erase] = re.findall(r"(?s)```sql\n(.*?)```", (ROOT / "docs/personal-data.md").read_text())
    for name in ("tickets", "mail"):
        deployment.sql(name, erase.replace("SUBJECT", subject))
        assert tables_with_the_person(name) == set()
    assert [each["subject"] for each in tickets.get("/ops/outbox")["items"]] == [subject]

    tickets.post("/ops/outbox/replay", {"since": "2000-01-01T00:00:00Z"})
    until("the duplicate", lambda: mail.metric("inbox_duplicates_total"))
    assert (deployment.count("mail", "worker_jobs"), len(provider.mails)) == (0, 1)
