"""Who gets into the console, and who no longer does."""

import re

import pytest
from playwright.sync_api import expect

from shared.testing.waiting import until
from tests.shared.ops.console.using import WELL, button, cards, sign_in, verdict

pytestmark = pytest.mark.console


def evaluate(page, script):
    """Playwright loses track of a page that comes from the back/forward cache, so this asks Chromium itself."""
    session = page.context.new_cdp_session(page)
    try:
        return session.send("Runtime.evaluate", {"expression": script})["result"].get("value")
    finally:
        session.detach()


def shows_only_the_form(page, visit):
    script = "[window.visit, document.querySelector('#sign-in')?.hidden, document.body.textContent].join('|')"
    seen = until("the form", lambda: (now := evaluate(page, script) or "").startswith(f"{visit}|false|") and now)
    return not re.search("sender|receiver", seen)


def test_signing_out_is_final_through_back_forward_and_a_reload(page, pair):
    page.open(pair.sender)
    expect(verdict(page)).to_contain_text(WELL)
    # Only a page that comes from the cache still has this.
    page.evaluate("window.visit = 'first'")
    page.goto(f"{pair.sender.url}/console?subject=second")
    expect(verdict(page)).to_contain_text(WELL)
    page.evaluate("window.visit = 'second'")
    button(page, "Forget token").click()
    for move, visit in (("history.back()", "first"), ("history.forward()", "second"), ("location.reload()", "")):
        evaluate(page, f"setTimeout(() => {move})")
        assert shows_only_the_form(page, visit)


def test_signing_out_reaches_the_other_tabs_even_one_that_is_on_another_site(page, pair):
    others = [page.context.new_page(), page.context.new_page()]
    for tab in (page, *others):
        tab.goto(f"{pair.sender.url}/console#token={pair.token('sender', 'operator', 'ops')}")
        expect(verdict(tab)).to_contain_text(WELL)
    watching, away = others
    away.goto(f"{pair.receiver.url}/healthz")
    button(page, "Forget token").click()
    expect(watching.get_by_label("Token")).to_be_visible()
    away.goto(f"{pair.sender.url}/console")
    expect(away.get_by_label("Token")).to_be_visible()
    sign_in(page, pair.token("sender", "next", "ops"))
    expect(verdict(page)).to_contain_text(WELL)
    watching.reload()
    expect(watching.get_by_label("Token")).to_be_visible()


def test_forgetting_the_token_leaves_nothing(page, pair):
    pair.write("private", act="give_up")
    page.open(pair.receiver, "?subject=private")
    button(cards(page), "Retry all").click()
    expect(page.get_by_role("status")).to_contain_text("failed again")
    page.locator("#view summary").first.click()
    button(page, "Forget token").click()
    assert not re.search("private|sender|receiver|no good|operator|<td", page.content())
    assert (page.url, page.evaluate("sessionStorage.length")) == (f"{pair.receiver.url}/console", 0)
    sign_in(page, pair.token("sender", "next", "ops"))
    expect(cards(page)).to_have_count(1)
    expect(page.get_by_label("Subject")).to_have_value("")
    expect(page.locator("#view")).to_be_empty()


def test_bad_token_gets_the_form_and_a_plain_sentence(page, pair, monkeypatch):
    good = pair.token("sender", "operator", "ops")
    with monkeypatch.context() as patch:
        patch.setattr("shared.testing.deployment.TOKEN_SECONDS", -3600)
        expired = pair.token("sender", "operator", "ops")
    page.goto(f"{pair.sender.url}/console")
    for token, cause in (
        ("   ", "is empty"),
        (good[:-6], "cut short"),
        ("wrong ✓", "not a JWT"),
        (expired, "has expired"),
        (good[:-7], "cut short"),
        (pair.token("sender", "c", "sender"), "needs the scope ops or ops:read"),
    ):
        sign_in(page, token)
        expect(page.get_by_role("alert")).to_contain_text(cause)
        assert "Error" not in page.get_by_role("alert").inner_text()
    for pasted in (f' "Bearer {good}" ', f"  console   {pair.sender.url}/console#token={good} "):
        sign_in(page, pasted)
        expect(verdict(page)).to_contain_text(WELL)
        button(page, "Forget token").click()
