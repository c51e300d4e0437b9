"""All these tests share one running pair and one browser."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.shared.ops.conftest import started_pair

_started_pair = pytest.fixture(started_pair, scope="package", name="_started_pair")


@pytest.fixture(scope="package")
def browser(_started_pair):
    expect.set_options(timeout=60_000)
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium, so that `chromium` is on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium,
            args=["--disable-background-networking"],
            # People's browsers have this cache on, and Playwright would turn it off.
            ignore_default_args=["--disable-back-forward-cache"],
        )


@pytest.fixture
def page(browser, pair, request):
    """`page.open(replica)` signs in. With SCREENSHOTS set to a folder, each test leaves its last view there."""
    window = browser.new_context(viewport={"width": 1100, "height": 900}, timezone_id="UTC", locale="en-GB")
    tab, errors = window.new_page(), []
    tab.on("pageerror", errors.append)

    def open_console(replica, query="", scope="ops"):
        tab.goto(f"{replica.url}/console{query}#token={pair.token('sender', 'operator', scope)}")

    tab.open = open_console
    yield tab
    if folder := os.getenv("SCREENSHOTS"):
        tab.screenshot(path=f"{folder}/{request.node.name}.png")
    window.close()
    assert not errors
