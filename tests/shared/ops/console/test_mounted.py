"""The console under a prefix, behind an application's own login, with no broker and no peers."""

import re
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from shared.database import execute
from shared.jobs import Job, RetryLater, Worker
from tests.shared.lab import SENDER
from tests.shared.ops.console.using import button, cards, confirm, listed, verdict
from tests.shared.ops.host import PREFIX, host_app, serving
from tests.support import web_server

pytestmark = pytest.mark.console


class Hook(Job):
    type = "hook.v1"
    shop: str


@pytest.fixture
def host(page, pair, request):
    """It shares the sender's database, whose own process runs no jobs."""
    worker = Worker()

    @worker.on(Hook, **getattr(request, "param", {}))
    async def call(session, _):
        if not await execute(session, "SELECT 1 FROM notebooks WHERE subject = 'open'"):
            raise RetryLater(timedelta(hours=1), hold_type=True)

    with serving(host_app(pair.servers.database_url(SENDER), worker=worker)) as url:
        page.context.add_cookies([{"name": "session", "value": "s3cret", "url": url}])
        yield url + PREFIX
        page.goto("about:blank")


def add_hooks(pair, count, state="scheduled"):
    pair.sql(
        "sender",
        "INSERT INTO worker_jobs (id, type, payload, state, run_at) SELECT gen_random_uuid(), 'hook.v1',"
        """ '{"shop": "a"}', %s, now() - interval '10 minutes' FROM generate_series(1, %s)""",
        *(state, count),
    )


def test_page_has_no_token_form_and_no_link_to_what_is_not_there_and_shuts_with_the_login(page, host):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(host)
    expect(page).to_have_title("✔ All is well in sender")
    expect(page.locator("nav")).to_have_text("ann", use_inner_text=True)
    expect(page.locator("#activity")).to_contain_text("no broker")
    expect(page.get_by_role("button").filter(has_not_text="Pause")).to_have_text(["Search"])
    assert all(url.startswith(host) for url in requested)
    page.context.clear_cookies()
    expect(page.locator("body")).to_have_text(re.compile(r"^orderflow\s+Sign in to the app.*$"), use_inner_text=True)


def test_page_of_another_site_cannot_repair_with_the_cookie(page, pair, host):
    add_hooks(pair, 1, "failed")
    form = f'<!doctype html><form method="post" action="{host}/ops/jobs/retry"><button>Win</button></form>'
    with web_server(lambda *_: (200, form.encode())) as elsewhere:
        page.goto(elsewhere)
        with page.expect_response(f"{host}/**") as sent:
            button(page, "Win").click()
    assert (sent.value.status, sent.value.request.all_headers()["cookie"]) == (403, "session=s3cret")
    assert pair.count("sender", "worker_jobs WHERE state = 'failed'") == 1


@pytest.mark.parametrize("host", [{}, {"per": "shop"}], indirect=True)
def test_jobs_that_were_asked_to_wait_are_held_and_no_trouble_and_one_button_ends_it(page, pair, host):
    add_hooks(pair, 50)
    page.goto(f"{host}/console")
    expect(verdict(page)).to_have_text(
        re.compile("^✔ All is well in sender· 50 hook.v1 jobs held in sender Held until")
    )
    expect(cards(page)).to_contain_text(re.compile(r"50 held\s*Held until .*asked to wait"))
    expect(cards(page).get_by_role("button")).to_have_text(["End the hold", "Pause"])
    cards(page).get_by_role("link", name="50 held").click()
    expect(listed(page).filter(has_text="Held until")).to_have_count(50)
    pair.sql("sender", "INSERT INTO notebooks VALUES ('open', 0)")
    button(page, "End the hold").click()
    confirm(page, "Let 50 hook.v1 jobs start now")
    pair.await_rows("sender", "worker_jobs WHERE state = 'done'", 50)
