"""What the console shows."""

import re
from itertools import cycle

import pytest
from playwright.sync_api import expect

from shared.ids import new_id
from shared.ops.broker_status import BrokerStatus
from tests.shared.lab import BatchedNote, note
from tests.shared.ops.console.using import WELL, button, cards, listed, search, sign_in, verdict

pytestmark = pytest.mark.console

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"
SINCE = r", since \d\d:\d\d:\d\d"


def test_root_leads_to_a_console_that_shows_signs_of_life_and_needs_no_other_host(page, pair):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{pair.sender.url}/#token={pair.token('sender', 'operator', 'ops')}")
    expect(page).to_have_title("✔ All is well in sender and receiver")
    for number in range(10):
        pair.write(f"order {number}")
    for way in ("sends", "receives"):
        figures = page.locator("#activity tr", has_text=f"{way} note.written.v1").locator("td")
        expect(figures).to_have_text([re.compile(way), "10", "0", re.compile(r"\d+ s ago"), re.compile("^(Pause)?$")])
    page.locator("#latest").get_by_role("link", name="order 9").first.click()
    expect(page.locator(".verdict")).to_contain_text("Nothing of it is held up")
    assert all(url.startswith(pair.sender.url) for url in requested)


def test_journey_has_events_and_jobs_in_order_whatever_the_clocks_and_can_be_shared(page, pair):
    pair.write("trip")
    pair.await_rows("sender", "effects")
    pair.write("trip", "second")
    pair.await_rows("sender", "effects", 2)
    pair.add_job("scheduled", "1 hour", subject="trip")
    journey = [
        re.compile("outbox of sender: note.written.v1 #1.*begun by demo"),
        "inbox of receiver: note.written.v1 #1",
        re.compile("outbox of receiver: receipt.sent.v1 #1.*caused by note.written.v1 #1"),
        "inbox of sender: receipt.sent.v1 #1",
        "outbox of sender: note.written.v1 #2",
        "inbox of receiver: note.written.v1 #2",
        "scheduled in the jobs of receiver",
    ]
    page.open(pair.receiver)
    search(page, " trip ")
    expect(page.locator("#view article")).to_contain_text(journey)
    expect(page.locator(".verdict")).to_contain_text(re.compile("Nothing of it is held up.*Begun by demo"))
    assert page.url == f"{pair.receiver.url}/console?subject=trip"

    pair.sql("receiver", "UPDATE outbox_messages SET created_at = created_at - interval '1 hour'")
    page.goto(f"{pair.sender.url}/console?subject=trip")
    sign_in(page, pair.token("sender", "colleague", "ops"))
    expect(page.locator("#view article")).to_contain_text(journey)


def test_pasted_id_is_found_and_back_leads_to_the_search_before(page, pair):
    subject = str(new_id())
    pair.write(subject)
    event_id = pair.insert("other", 1)
    page.open(pair.receiver)
    for text in (f'"{subject}".', subject.replace("-", "")):
        search(page, text)
        expect(page.locator("#view article")).to_have_count(4)
    search(page, event_id)
    expect(page.locator("#view .marked")).to_contain_text("note.other.v1")
    page.go_back()
    expect(page.locator("#view article")).to_have_count(4)
    expect(page.get_by_label("Subject")).to_have_value(subject.replace("-", ""))
    search(page, "x" * 300)
    expect(page.locator("#view")).to_have_text(re.compile("^That is not a subject or an id.*255 characters.$"))
    search(page, subject[:8])
    expect(page.locator("#view")).to_contain_text("Only a whole subject, id or job key matches")
    expect(verdict(page)).to_contain_text(WELL)
    page.get_by_label("Subject").fill("")
    expect(page.locator("#view")).to_be_empty()


def test_journey_names_a_discarded_event_and_a_failing_job(page, pair):
    pair.write("lost", act="give_up")
    pair.await_rows("receiver", "inbox_messages WHERE state = 'failed'")
    pair.receiver.post("/ops/inbox/discard", {"type": "note.written.v1"})
    pair.add_job("retrying", "1 hour", subject="unheard", error="WebhookError: the shop answered 500")
    page.open(pair.sender, "?subject=lost")
    expect(page.locator(".verdict .bad")).to_contain_text("discarded in receiver by demo, so it was never applied")
    search(page, "unheard")
    expect(page.locator(".verdict .bad")).to_have_text(
        re.compile("waiting for a retry in the jobs of receiver.*the shop answered")
    )


def test_job_that_hangs_or_keeps_failing_is_trouble_here_and_on_the_peer(page, pair):
    pair.add_job("scheduled", kind="chore.v1", act="hang")
    page.open(pair.sender)
    expect(page).to_have_title(re.compile(f"1 chore.v1 job fail.* in receiver{SINCE}"))
    pair.sql("receiver", "DELETE FROM worker_jobs WHERE type = 'chore.v1'")
    # Between its failures, a job that hangs is running.
    pair.add_job("running", error="TimeoutError: after 15 s")
    for replica in (pair.sender, pair.receiver):
        page.open(replica)
        expect(verdict(page)).to_have_text(re.compile(f"▲ 1 unknown.v1 job failing in receiver{SINCE}.*after 15 s"))


def test_viewer_sees_the_trouble_with_no_payload_and_no_repair(page, pair):
    pair.write("ann", act="give_up")
    pair.add_job("failed", error="Declined: card 4111", subject="ann")
    pair.kill_letters(b"card 4111")
    page.open(pair.sender, "?subject=ann", scope="ops:read")
    expect(cards(page)).to_contain_text(["note.written.v1", "Declined: card #", "1 letter"])
    expect(page.locator("#view article")).to_have_count(3)
    expect(page.get_by_role("button")).to_have_text(["Forget token", "Search"])
    assert not re.search("4111|Payload", page.content())
    page.get_by_role("link", name="1 letter").click()
    expect(listed(page)).to_contain_text("dead letter")
    expect(page.get_by_role("button")).to_have_text(["Forget token", "Search"])
    assert not re.search("4111|Body", page.content())


def test_markup_stays_text_and_the_page_ends_with_its_content_on_a_phone(page, pair):
    pair.publish(note(MARKUP, "give_up"))
    pair.kill_letters(MARKUP.encode())
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.open(pair.receiver)
    search(page, MARKUP)
    page.locator("#view summary").click()
    expect(page.locator("#view pre")).to_contain_text("<b>bold</b>")
    assert page.locator("img, b").count() == 0
    page.get_by_role("link", name="1 letter").click()
    listed(page).locator("summary").click()
    expect(listed(page).locator("pre")).to_have_text(MARKUP)
    assert (page.locator("img, b").count(), page.title()[0]) == (0, "✖")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.evaluate("scrollTo(0, document.documentElement.scrollHeight)")
    expect(button(page, "Replay")).to_be_in_viewport()


def test_long_journey_is_cut_off_with_a_way_on_and_large_payloads_come_when_opened(page, pair):
    pair.insert("long", 1, {"text": "y" * 500_000 + "end"})
    pair.sql(
        "sender",
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload)"
        " SELECT gen_random_uuid(), 'other.v1', 'long', n, '{}' FROM generate_series(2, 60) AS n",
    )
    page.open(pair.sender, "?subject=long")
    sent = page.locator("#view article").filter(has_text="outbox of sender")
    expect(sent).to_have_count(50)
    expect(page.locator(".verdict")).not_to_contain_text("Nothing of it")
    assert len(page.content()) < 300_000
    sent.first.locator("summary").click()
    expect(sent.first.locator("pre")).to_contain_text('yend"')
    page.get_by_role("link", name="See the rest").click()
    expect(sent).to_have_count(10)


def test_without_the_broker_it_says_so_once_and_under_an_alarm_it_is_blocked(page, pair):
    pair.cut(pair.broker_link)
    page.open(pair.receiver)
    expect(verdict(page)).to_have_text(re.compile(f"^✖ The broker is not answering receiver{SINCE} or earlier$"))
    pair.broker_link.refusing = False
    expect(verdict(page)).to_contain_text(WELL)
    with pair.memory_alarm():
        expect(verdict(page)).to_have_text(re.compile(f"blocked by a memory or disk alarm{SINCE}$"))


def test_replica_too_busy_to_ask_says_neither_that_all_is_well_nor_that_the_broker_is_down(page, pair):
    busy = pair.receiver.get("/ops/status") | {"broker": BrokerStatus(unknown=True, too_busy=True).model_dump()}
    page.route("**/ops/status*", lambda route: route.fulfill(json=busy))
    page.open(pair.receiver)
    expect(verdict(page)).to_have_text(re.compile("Cannot tell the state of the broker.*receiver is too busy to ask"))


def test_peer_that_hangs_or_is_stopped_is_named_with_what_its_queue_holds(page, pair):
    pair.receiver.pause()
    page.open(pair.sender)
    expect(verdict(page)).to_have_text(re.compile(f"^✖ receiver is not answering{SINCE}[^✖▲?]*$"))
    pair.receiver.kill()
    for number in range(22):
        pair.write(f"order {number}")
    pair.write("stranded")
    search(page, "stranded")
    expect(page.locator(".verdict .warn")).to_have_text("Whether receiver has note.written.v1 #1 is not known.")
    expect(verdict(page).locator("p")).to_have_text([re.compile("Its queue holds 23 events")])
    expect(page.locator("#activity")).to_contain_text("23 queued for receiver")

    # The same service, as it answers when it has no CONSOLE_PEERS.
    page.route("**/ops/about*", lambda route: route.fulfill(json=pair.sender.get("/ops/about") | {"peers": []}))
    page.reload()
    expect(verdict(page)).to_contain_text(re.compile("receiver is not consuming.*Cannot tell the state of receiver"))
    expect(page.locator(".verdict .warn")).to_contain_text("is not known")
    pair.receiver.start()
    expect(verdict(page)).to_have_text(re.compile("Nothing is wrong in sender. Cannot tell.*CONSOLE_PEERS"))


def test_peer_that_refuses_the_token_is_shown_as_that(page, pair):
    refusal = {"type": "/problems/peer-refused", "detail": "It refused the token (401)."}
    page.route("**/ops/peer/**", lambda route: route.fulfill(status=503, json=refusal))
    page.open(pair.sender)
    expect(verdict(page)).to_have_text(re.compile("receiver refuses this token"))
    expect(page.get_by_label("Token")).to_be_hidden()


def test_database_that_is_down_gets_one_line_that_names_it_here_and_on_the_peer(page, pair):
    line = re.compile(f"^✖ The database of receiver is unavailable{SINCE}[^✖▲?]*$")
    pair.publish(note("alpha"))
    page.open(pair.receiver, "?subject=alpha")
    expect(page.locator("#view")).to_contain_text("inbox of receiver")
    page.locator("#view summary").first.click()
    pair.cut(pair.database_link)
    expect(verdict(page)).to_have_text(line)
    search(page, "gamma")
    expect(page.locator("#view")).to_have_text("What receiver may have of it cannot be read from here.")
    expect(page.locator("main .bad p, main p.bad")).to_have_count(1)
    page.open(pair.sender, "?subject=gamma")
    expect(verdict(page)).to_have_text(line)
    pair.database_link.refusing = False
    expect(verdict(page)).to_contain_text(WELL)
    expect(page.locator("#view")).to_contain_text("Nothing in sender or receiver matches “gamma”")


def test_database_that_hangs_is_blamed_and_not_its_service(page, pair):
    # The page's limit on an answer is shortened, so that it runs out before the service's own limits do.
    page.add_init_script(
        "const timeout = AbortSignal.timeout; AbortSignal.timeout = (ms) => timeout.call(AbortSignal, ms / 4)"
    )
    pair.database_link.holding_requests = True
    try:
        for replica in (pair.sender, pair.receiver):
            page.open(replica)
            expect(verdict(page)).to_have_text(re.compile("^✖ The database of receiver is unavailable[^✖▲?]*$"))
    finally:
        pair.database_link.holding_requests = False


def test_browser_that_is_offline_blames_no_service(page, pair):
    page.open(pair.sender)
    expect(verdict(page)).to_contain_text(WELL)
    page.context.set_offline(True)
    expect(verdict(page)).to_have_text(re.compile(r"^\? This browser is offline"))
    page.context.set_offline(False)
    expect(verdict(page)).to_contain_text(WELL)


def test_outage_keeps_its_start_through_a_reading_that_is_slow(page, pair):
    page.open(pair.receiver)
    expect(verdict(page)).to_contain_text(WELL)
    pair.cut(pair.broker_link)
    expect(verdict(page)).to_have_text(re.compile(f"^✖ The broker is not answering receiver{SINCE}$"))
    first, delayed = verdict(page).text_content(), []
    page.route("**/ops/status*", lambda route: delayed.append(route), times=1)
    expect(verdict(page)).to_contain_text("Cannot tell the state of receiver")
    delayed[0].continue_()
    expect(verdict(page)).to_have_text(first)


def test_backlog_is_not_a_gap_and_each_count_opens_its_list_on_any_replica(page, pair):
    pair.receiver.post("/ops/inbox/pause", {"type": "note.batched.v1"})
    pair.publish(note("lost", sequence=2), *(note(f"n{n}", kind=BatchedNote) for n in range(60)))
    pair.await_rows("receiver", "inbox_messages", 61)
    pair.add_job("scheduled", "-1 hour"), pair.add_job("scheduled", "-1 hour")
    pair.sql("receiver", "UPDATE inbox_messages SET created_at = created_at - interval '1 hour'")
    second = pair.spawn("receiver").ready()
    try:
        page.open(pair.sender)
        expect(verdict(page).locator("p")).to_contain_text(
            ["1 note.written.v1 event after a gap", "2 unknown.v1 jobs due", "note.batched.v1 is paused"]
        )
        for name, rows in (("1 after a gap", 1), ("2 due", 2), ("60 paused", 50)):
            page.locator("#activity").get_by_role("link", name=name).click()
            expect(listed(page)).to_have_count(rows)
        page.get_by_role("link", name="Next page").click()
        expect(listed(page)).to_have_count(10)
        page.open(second, "?" + page.url.partition("?")[2])
        expect(listed(page).filter(has_text="The type was paused by demo")).to_have_count(10)

        # As behind a load balancer, the two replicas now take turns.
        urls = cycle([pair.receiver.url, second.url])
        page.route(
            "**/ops/**",
            lambda route: route.fulfill(response=route.fetch(url=route.request.url.replace(second.url, next(urls)))),
        )
        button(cards(page, "note.batched.v1"), "Resume").click()
        expect(page.locator("#view")).to_contain_text("There are none now.")
        pair.await_rows("receiver", "effects", 60)
        page.unroute_all(behavior="ignoreErrors")
    finally:
        second.kill()
