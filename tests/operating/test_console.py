import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import insert_event

pytestmark = pytest.mark.console
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"


@pytest.fixture
def page(scene):
    """Asks for the scene, whose servers must be reset before Playwright takes this thread's event loop."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium, so that `chromium` is on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        tab, errors = browser.new_page(viewport={"width": 1000, "height": 800}), []
        tab.on("pageerror", errors.append)
        yield tab
        browser.close()
    assert not errors


def open_console(page, scene, replica):
    page.goto(f"{replica.url}/console#token={scene.token(replica.service.name, 'operator', 'ops')}")


def photograph(page, name):
    if folder := os.getenv("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def test_failed_message_is_found_and_retried_by_keyboard(page, scene):
    scene.stock(MUG=10)
    orders, warehouse = scene.start("orders", "warehouse")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    open_console(page, scene, warehouse)
    expect(page.get_by_text("Nothing is stuck.")).to_be_visible()
    assert "token" not in page.url

    with scene.trigger("warehouse", "INSERT ON reservations", "RAISE 'bin A-7 is closed';"):
        [order_id] = scene.place(orders)
        orders.post(f"/orders/{order_id}/cancel")
        stuck = page.locator("#stuck article").filter(has_text="failed in the inbox")
        expect(stuck).to_contain_text("bin A-7 is closed")
    stuck.get_by_text("Payload").press("Enter")
    expect(stuck.locator("pre")).to_contain_text('"sku": "MUG"')
    photograph(page, "console")

    for _ in ("the payload", "Retry"):
        page.keyboard.press("Tab")
    expect(stuck.get_by_role("button", name="Retry")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing is stuck.")).to_be_visible()
    scene.await_status("cancelled", [order_id])

    page.get_by_label("order id").fill(f" {order_id.upper()} ")
    page.keyboard.press("Enter")
    expect(page.locator("#timeline article")).to_have_count(4)
    assert all(url.startswith(warehouse.url) for url in requested)


def test_markup_stays_text_and_giving_up_needs_a_confirmation(page, scene):
    orders, warehouse = scene.start("orders", "warehouse")
    insert_event(scene, MARKUP, 1, {"customer_id": MARKUP}, "order.created.v1")
    insert_event(scene, MARKUP, 3)
    page.set_viewport_size({"width": 360, "height": 700})
    open_console(page, scene, warehouse)
    page.get_by_text("Payload").first.click()
    expect(page.locator("#stuck pre").first).to_contain_text("<b>bold</b>")
    expect(page.locator("#stuck article")).to_have_count(2)
    assert (page.locator("img, b").count(), page.title()) == (0, "orderflow console")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    photograph(page, "narrow")

    page.get_by_role("button", name="Discard").click()
    page.keyboard.press("Escape")
    assert not scene.count("warehouse", "inbox_messages WHERE state = 'discarded'")
    for action in ("Discard", "Skip gaps"):
        page.get_by_role("button", name=action).click()
        page.get_by_role("button", name="Confirm").click()
        expect(page.get_by_role("status")).to_contain_text(f"{action}: done")
    expect(page.get_by_text("Nothing is stuck.")).to_be_visible()
    assert scene.sql("warehouse", "SELECT state, discarded_by FROM inbox_messages ORDER BY sequence") == [
        ("discarded", "operator"),
        ("ignored", None),
    ]

    open_console(page, scene, orders)
    page.get_by_label("Published since").fill("2020-01-01T00:00")
    page.get_by_role("button", name="Replay").click()
    page.get_by_role("button", name="Confirm").click()
    expect(page.get_by_role("status")).to_contain_text("count 2")


def test_wrong_token_and_absent_service_are_explained(page, scene):
    [orders] = scene.start("orders")
    page.goto(f"{orders.url}/console")
    for token, cause in (("wrong ✓", "not valid"), (scene.token("orders", "c-1", "orders"), "scope ops")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(cause)
    page.get_by_label("Token").fill(f" Bearer {scene.token('orders', 'operator', 'ops')} ")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing is stuck.")).to_be_visible()
    orders.kill()
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    orders.start()
    expect(page.get_by_role("alert")).to_be_hidden()
