"""What the console does."""
# ruff: noqa: RUF001

import re

import pytest
from playwright.sync_api import expect

from tests.shared.lab import note
from tests.shared.ops.console.using import (
    FAILED_MESSAGES,
    WELL,
    button,
    cards,
    confirm,
    error_line,
    listed,
    outcome,
    search,
    verdict,
)

pytestmark = pytest.mark.console


def replay(page, since):
    page.get_by_label("your local time").fill(since)
    button(page, "Replay").click()


def test_300_failures_of_two_causes_are_two_groups_each_with_its_repair_and_final_count(page, pair):
    pair.sql("receiver", FAILED_MESSAGES)
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    page.open(pair.receiver)
    expect(cards(page).locator("article")).to_contain_text(
        ["180 × TimeoutError: no answer for #", "120 × KeyError: there is no bin #"]
    )
    button(error_line(page, "no bin"), "Discard").click()
    confirm(page, re.compile("Give up on 120 note.written.v1 events.*None will ever be applied.*And 100 other errors"))
    expect(outcome(page)).to_contain_text("120 discarded.")
    posts.clear()
    button(cards(page), "Retry all").dblclick()
    expect(outcome(page)).to_contain_text("178 of 180 succeeded, 2 failed again.", timeout=90_000)
    assert (len(posts), pair.count("receiver", "effects")) == (1, 178)


def test_50_retrying_jobs_name_their_subjects_and_run_with_one_click_on_the_peer(page, pair):
    pair.sql(
        "receiver",
        "INSERT INTO worker_jobs (id, type, subject, payload, state, attempts, last_error, run_at)"
        " SELECT gen_random_uuid(), 'chore.v1', 'order-' || n, json_build_object('name', 'order-' || n), 'retrying', 1,"
        " 'WebhookError: the shop answered 500', now() + interval '1 hour' FROM generate_series(1, 50) AS n",
    )
    page.open(pair.sender)
    expect(page).to_have_title(re.compile("50 chore.v1 jobs failing in receiver, since"))
    verdict(page).get_by_role("link").click()
    expect(listed(page).filter(has_text=re.compile(r"subject order-\d"))).to_have_count(50)
    listed(page).first.locator("summary").click()
    button(cards(page), "Run all now").click()
    expect(outcome(page)).to_contain_text("50 of 50 succeeded.")
    expect(verdict(page)).to_contain_text(WELL)
    # The row whose payload is open stays, and no longer says that it waits.
    expect(page.locator("#view article .state")).to_have_text(["no longer listed"])


def add_failures(pair, count, error, state="failed"):
    """`error` is SQL, which may use the row's number `n`."""
    pair.sql(
        "receiver",
        "INSERT INTO worker_jobs (id, type, payload, state, attempts, last_error, run_at)"
        f" SELECT gen_random_uuid(), 'chore.v1', json_build_object('name', n::text), %s, 1, {error},"
        " now() + interval '1 hour' FROM generate_series(1, %s) AS n",
        *(state, count),
    )


def test_errors_of_one_cause_are_each_shown_and_a_discard_takes_only_what_it_has_shown(page, pair):
    errors = {"Hook: it answered 500": 13, "Hook: it answered 401": 7, "Down: http://a/": 6, "Down: http://b/": 4}
    for error, count in errors.items():
        add_failures(pair, count, f"'{error}'")
    page.open(pair.receiver)
    expect(cards(page).locator("article")).to_contain_text([f"{count} × {error}" for error, count in errors.items()])
    page.get_by_role("link", name="7 ×").click()
    expect(listed(page)).to_contain_text(["answered 401"] * 7)
    button(error_line(page, "401"), "Discard").click()
    add_failures(pair, 1, "'Hook: it answered 401'")
    expect(cards(page)).to_contain_text("31 failed")
    expect(page.get_by_role("status")).to_be_empty()
    confirm(page, re.compile(r"Give up on 7 chore.v1 jobs.*7 × Hook: it answered 401\s+Cancel"))
    expect(outcome(page)).to_contain_text("7 discarded.")
    assert pair.count("receiver", "worker_jobs WHERE state = 'failed'") == 24


def test_153_failures_with_as_many_causes_are_one_card_with_their_true_count_and_one_retry(page, pair):
    add_failures(pair, 153, "'LookupError: no customer ' || translate(n::text, '0123456789', 'abcdefghij')")
    page.open(pair.receiver)
    expect(page).to_have_title(re.compile("153 chore.v1 jobs failed"))
    expect(cards(page)).to_have_text([re.compile("153 failed.*148 more have other errors. See all 153")])
    button(page, "Retry all").click()
    expect(outcome(page)).to_contain_text("153 of 153 succeeded.")


def test_very_many_events_are_discarded_in_several_requests_with_one_click(page, pair):
    pair.sql("receiver", FAILED_MESSAGES.replace("300", "5380"))
    counts = []
    page.on("response", lambda answer: "inbox/discard" in answer.url and counts.append(answer.json()["count"]))
    page.open(pair.receiver)
    button(error_line(page, "there is no bin"), "Discard").click()
    confirm(page, "Give up on 5,200")
    expect(outcome(page)).to_contain_text("5,200 discarded.")
    assert [each for each in counts if each] == [5000, 200]
    assert pair.count("receiver", "inbox_messages WHERE state = 'failed'") == 180


def test_paused_type_keeps_its_error_and_its_retry_says_why_it_waits(page, pair):
    add_failures(pair, 80, "'Hook: it answered 500'", "retrying")
    page.open(pair.receiver)
    button(cards(page), "Pause").click()
    confirm(page, "Pause chore.v1")
    expect(cards(page)).to_contain_text(re.compile("80 paused.*paused by operator.*80 × Hook: it answered 500"))
    button(page, "Run all now").click()
    expect(outcome(page)).to_contain_text("0 of 80 succeeded, 80 wait because the type is paused.")
    button(cards(page), "Resume").click()
    expect(page.get_by_role("status")).to_contain_text("80 of 80 succeeded.")


def test_retry_by_keyboard_reports_the_new_failure_and_leaves_the_payload_open(page, pair):
    pair.close_receiver()
    pair.write("stubborn")
    page.open(pair.receiver, "?subject=stubborn")
    stuck = page.locator("#view article", has_text="inbox of receiver")
    expect(stuck).to_contain_text("closed")
    stuck.locator("summary").press("Enter")
    pair.sql("receiver", "ALTER TABLE effects RENAME CONSTRAINT closed TO still_shut")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    try:
        expect(outcome(page)).to_contain_text(re.compile("failed again.*still_shut"))
        expect(stuck).to_contain_text("still_shut")
        expect(stuck.locator("pre")).to_be_visible()
        expect(button(stuck, "Retry")).to_be_focused()
    finally:
        pair.sql("receiver", "ALTER TABLE effects DROP CONSTRAINT still_shut")
    page.keyboard.press("Enter")
    expect(outcome(page)).to_contain_text("processed.")
    expect(stuck.locator("pre")).to_contain_text("stubborn")


def test_refresh_never_moves_the_button_under_the_pointer_nor_puts_another_there(page, pair):
    for name in ("above", "aimed", "below"):
        pair.add_job("failed", kind=name, error=name)
    page.open(pair.receiver)
    aimed = button(cards(page, "aimed"), "Retry all")
    aimed.hover()
    place = pytest.approx(aimed.bounding_box(), abs=1.5)

    pair.sql("receiver", "DELETE FROM worker_jobs WHERE last_error = 'above'")
    expect(cards(page)).to_have_count(2)
    assert aimed.bounding_box() == place
    pair.add_job("failed", kind="a", error="a long " * 100)
    expect(cards(page)).to_have_count(3)
    assert aimed.bounding_box() == place
    pair.sql("receiver", "DELETE FROM worker_jobs WHERE last_error = 'aimed'")
    expect(aimed).to_be_disabled()
    assert aimed.bounding_box() == place
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_role("status")).to_be_empty()
    page.mouse.move(0, 0)
    expect(cards(page)).to_have_count(2)

    cards(page).last.hover()
    page.evaluate("scrollTo(0, 0)")
    search(page, "nothing")
    expect(page.locator("#view")).to_contain_text("Nothing in")
    assert page.evaluate("scrollY") == 0


def test_pause_is_in_the_verdict_and_the_journey_until_it_is_resumed(page, pair):
    pair.close_receiver()
    pair.write("queue")
    pair.write("queue", "second")
    page.open(pair.sender, "?subject=queue")
    expect(page.locator(".verdict .bad")).to_contain_text("#1 has failed in the inbox of receiver")
    waiting = page.locator("#view article").filter(has_text="behind another event in the inbox")
    expect(waiting.get_by_role("button")).to_have_count(0)
    waiting.get_by_role("link", name="note.written.v1 #1").click()
    expect(page.locator("#view .marked")).to_contain_text("failed in the inbox of receiver")

    button(cards(page), "Pause").click()
    confirm(page, "Pause note.written.v1 in every replica of receiver?")
    expect(verdict(page)).to_contain_text(re.compile("note.written.v1 is paused in receiver, since.*By operator"))
    pair.open_receiver()
    button(page.locator("#view"), "Retry").click()
    expect(page.locator(".verdict")).to_contain_text("The type was paused by operator")
    assert not pair.count("receiver", "effects")
    button(cards(page, "paused"), "Resume").click()
    expect(verdict(page)).to_contain_text(WELL)
    pair.await_rows("receiver", "effects", 2)


def test_skipping_gaps_lists_each_event_with_its_state_and_offers_to_send_it_again(page, pair):
    pair.sql(
        "sender",
        "INSERT INTO outbox_messages (id, type, subject, sequence, payload, published_at)"
        " VALUES (gen_random_uuid(), 'note.lost.v1', 'huge', 1, '{}', now())",
    )
    pair.insert("huge", 2, {"note": "the start " + "x" * 2**20})
    pair.insert("huge", 3)
    page.open(pair.sender, "?subject=huge")
    expect(cards(page, "failed in the outbox")).to_contain_text("1 ×")
    stuck = listed(page).filter(has_text="failed in the outbox")
    stuck.get_by_text("Payload, 1,048,598 bytes").click()
    expect(stuck.locator("pre")).to_contain_text("the start xxx")
    button(stuck, "Discard").click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_be_empty()
    assert not pair.count("sender", "outbox_messages WHERE state = 'discarded'")
    button(stuck, "Discard").click()
    confirm(page, "Give up on note.other.v1 #2 of huge in sender? No subscriber will ever get it.")

    skip, missing = button(page.locator("#view"), "Skip gaps"), page.get_by_role("dialog").get_by_role("listitem")
    skip.click()
    expect(missing).to_contain_text(
        ["note.lost.v1 #1 is published in sender", "note.other.v1 #2 is discarded in sender"]
    )
    button(missing, "Send again").click()
    pair.await_rows("receiver", "inbox_messages WHERE state = 'ignored'")
    skip.click()
    confirm(page, "1 missing event of huge in receiver")
    expect(outcome(page)).to_contain_text("1 message freed")
    pair.await_rows("receiver", "inbox_messages WHERE state = 'ignored'", 2)
    assert pair.sql("sender", "SELECT discarded_by FROM outbox_messages WHERE sequence = 2") == [("operator",)]


def test_discarding_a_running_job_says_that_its_call_may_arrive(page, pair):
    with pair.effects_locked():
        job = pair.add_job("scheduled", kind="long-chore.v1", subject="busy")
        page.open(pair.receiver, "?subject=busy")
        button(page.locator("#view article", has_text="running"), "Discard").click()
        confirm(page, "It is running now and cannot be stopped: its call to the outside may still arrive")
        expect(outcome(page)).to_contain_text("discarded.")
    assert pair.count("receiver", "worker_jobs WHERE id = %s AND discarded_by = 'operator'", job)


def test_overdue_job_is_trouble_and_a_schedule_shows_its_ticks_and_runs_now(page, pair):
    pair.add_job("scheduled", "-1 hour", key="orphan")
    pair.add_job("scheduled", "1 hour", key="later")
    page.open(pair.receiver)
    expect(verdict(page)).to_have_text(re.compile("1 unknown.v1 job due in receiver.*No replica runs this type"))
    cards(page).get_by_role("link", name="1 due").click()
    button(listed(page), "Discard").click()
    confirm(page, "unknown.v1 of orphan")
    expect(verdict(page)).to_contain_text(WELL)

    schedule = page.locator("#activity tr", has_text="schedule.tick")
    expect(schedule).to_contain_text(re.compile(r"0 3 1 1 \* UTC · next 1 Jan.*03:00:00.*none kept"))
    button(schedule, "Run now").click()
    confirm(page, "It also runs at 1 Jan")
    expect(outcome(page)).to_contain_text("done.")
    expect(schedule).to_contain_text(re.compile(r"next 1 Jan.*\d s ago"))


def test_ignored_events_are_applied_from_their_type(page, pair):
    pair.publish(note("early", type="note.new.v1"))
    pair.await_rows("receiver", "inbox_messages WHERE state = 'ignored'")
    renaming = "type = 'note.written.v1', body = replace(body, 'note.new.v1', 'note.written.v1')"
    pair.sql("receiver", f"UPDATE inbox_messages SET {renaming}")
    page.open(pair.receiver)
    button(page, "Apply ignored").click()
    confirm(page, "Later events of their subjects may have been applied already")
    expect(outcome(page)).to_contain_text("1 of 1 succeeded.")


def test_dead_letters_stay_the_true_list_and_only_the_listed_are_dropped(page, pair):
    letters = listed(page)
    pair.kill_letters(b"z" * 1_000_000, *[b"?"] * 3)
    page.open(pair.receiver)
    page.get_by_role("link", name="4 letters").click()
    expect(letters).to_have_count(4)
    expect(letters.first).to_contain_text(
        re.compile("1,000,000 bytes.*id [0-9a-f-]{36} · dead since.*cut to its first")
    )
    button(page, "Requeue").click()
    confirm(page, "Send 4 dead letters back")
    expect(outcome(page)).to_contain_text("4 sent.")
    pair.publish(*(b"letter %d" % number for number in range(126)))
    expect(cards(page)).to_contain_text("130 letters")
    expect(letters).to_have_count(50)
    button(page, "Drop").click()
    confirm(page, "Drop the 50 dead letters of receiver listed here? No copy is kept.")
    expect(outcome(page)).to_contain_text("50 dropped.")
    expect(cards(page)).to_contain_text("80 letters")
    page.get_by_role("link", name="Next page").click()
    expect(letters).to_have_count(30)


def test_events_are_sent_again_from_their_row_or_by_their_first_time_of_publishing(page, pair):
    for sequence in range(1, 6):
        pair.insert("history", sequence)
    published = "outbox_messages WHERE state = 'published'"
    pair.await_rows("sender", published, 5)
    pair.sql(
        "sender",
        "UPDATE outbox_messages SET published_at = CASE WHEN sequence > 2 THEN timestamptz '2021-03-04 11:10Z'"
        " ELSE '2021-03-04 09:00Z' END",
    )
    page.open(pair.sender, "?subject=history")
    first = page.locator("#view article").first
    button(first, "Send again").click()
    confirm(page, "Send note.other.v1 #1 of history in sender again?")
    expect(outcome(page)).to_contain_text(": published.")
    assert pair.count("sender", "outbox_messages WHERE replays = 1") == 1
    page.get_by_role("combobox").select_option("receiver")
    for since, count in (("11:09", 3), ("00:00", 5), ("11:09", 3)):
        replay(page, f"2021-03-04T{since}")
        confirm(page, re.compile(f"Send {count} events .* to receiver"))
        expect(outcome(page)).to_contain_text(f"{count} events queued")
        pair.await_rows("sender", published, 5)
    expect(first).to_contain_text(re.compile("published 4 Mar 2021, 09:00:00.* replayed to receiver"))


def test_action_on_a_frozen_service_times_out_and_can_be_dismissed(page, pair):
    page.open(pair.sender)
    expect(verdict(page)).to_contain_text(WELL)
    pair.sender.pause()
    replay(page, "2020-01-01T00:00")
    confirm(page, "an unknown number of events")
    expect(outcome(page)).to_contain_text("Replay: working…")
    expect(button(page, "Replay")).to_be_disabled()
    expect(outcome(page)).to_contain_text(re.compile(r"\d:\d\d:\d\d.*timed out.*may still have taken effect"))
    expect(verdict(page)).to_have_text(re.compile("sender is not answering, since"))
    pair.sender.resume()
    expect(verdict(page)).to_contain_text(WELL)
    button(outcome(page), "Dismiss").click()
    expect(page.get_by_role("status")).to_be_empty()
