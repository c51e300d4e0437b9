"""Pages of another origin, /docs, and life under a proxy's prefix."""

import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.shared.web.conftest import answer, await_listeners, listens
from tests.support import web_server

CALL = """async ([url, options]) => {
    const response = await fetch(url, options).catch(() => null);
    return response && {status: response.status, headers: Object.fromEntries(response.headers)};
}"""


@pytest.fixture
def proxied(launch):
    """A kiosk behind a proxy that strips the prefix /effects, which is also the first word of its routes."""
    process, port = launch("orderflow", "serve", "kiosk", "--root-path=effects/", "--keep-alive=1")
    process.wait_until("the port", lambda: listens(port))

    def pass_on(headers, body):
        if not headers["request-path"].startswith("/effects/"):
            return 404, b""
        url = f"http://127.0.0.1:{port}{headers['request-path'].removeprefix('/effects')}"
        sent = {name: value for name, value in headers.items() if not name.startswith("request-")}
        got = httpx.request(headers["request-method"], url, headers=sent, content=body, trust_env=False)
        return got.status_code, got.content, *got.headers.items()

    with web_server(pass_on) as proxy:
        yield f"{proxy}/effects", port


@pytest.fixture
def page(system):
    """Asks for the system, whose servers must be reset before Playwright takes this thread's event loop."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "install Chromium, so that `chromium` is on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        yield browser.new_page()
        browser.close()


def test_location_has_the_prefix_once_and_keep_alive_is_obeyed(kiosk, proxied, connect):
    url, port = proxied
    assert kiosk.http.post("/effects", json={"name": "a"}).headers["location"] == "/effects/1"
    assert kiosk.http.post(f"{url}/effects", json={"name": "a"}).headers["location"] == "/effects/effects/1"
    assert kiosk.http.get(f"{url}/effects/1").headers["location"] == "/effects/effects/1"
    assert kiosk.http.get(f"{url}/effects/").headers["location"] == "/effects/effects"
    assert kiosk.get(f"{url}/openapi.json")["servers"] == [{"url": "/effects"}]
    assert answer(connect("GET /healthz", port=port)).startswith(b"HTTP/1.1 200")


def test_redirect_does_not_lead_the_client_of_a_tls_proxy_to_plain_http(kiosk):
    redirect = kiosk.http.post("/effects/?a=1", json={"name": "a"}, headers={"Host": "shop.example"})
    assert (redirect.status_code, redirect.headers["location"]) == (307, "/effects?a=1")


@pytest.mark.parametrize(
    "address",
    ["http://shop.example//other.example", "http://shop.example/\\other.example", "http://shop.example.org/a"],
)
def test_redirect_keeps_its_host_where_a_path_alone_would_lead_elsewhere(kiosk, address):
    raised = {"status_code": 303, "headers": {"Location": address}}
    assert (
        kiosk.http.post("/public/raise", json=raised, headers={"Host": "shop.example"}).headers["location"] == address
    )


def test_only_the_listed_origin_is_allowed_and_its_errors_are_too(kiosk, storefront):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,prefer"}
    assert kiosk.http.options("/effects", headers={"Origin": storefront, **asks}).is_success
    other = kiosk.http.options("/effects", headers={"Origin": f"{storefront}0", **asks})
    assert "access-control-allow-origin" not in other.headers
    failed = kiosk.http.get("/public/bug", headers={"Origin": storefront, "Connection": "close"})
    assert (failed.status_code, failed.headers["access-control-allow-origin"]) == (500, storefront)


@pytest.mark.console
def test_storefront_reads_answers_and_errors_and_another_page_reads_nothing(kiosk, storefront, page, connect):
    headers = {"Content-Type": "application/json", "Idempotency-Key": "k", "Prefer": "wait=1"}
    headers["Authorization"] = kiosk.http.headers["authorization"]

    def post(body):
        return page.evaluate(CALL, [f"{kiosk.url}/effects", {"method": "POST", "headers": headers, "body": body}])

    with web_server(lambda *_: (200, b"<!doctype html>")) as other:
        page.goto(other)
        assert post('{"name": "a"}') is None
    page.goto(storefront)
    assert post('{"name": "a"}')["headers"]["location"] == "/effects/1"
    assert post("{}")["status"] == 422
    assert page.evaluate(CALL, [f"{kiosk.url}/me", {}])["status"] == 401
    assert page.evaluate(CALL, [f"{kiosk.url}/public/bug", {}])["status"] == 500
    for _ in range(2):
        connect("GET /hold")
    await_listeners(kiosk, 2)
    busy = post('{"name": "a"}')
    kiosk.post("/public/bell")
    assert (busy["status"], busy["headers"]["retry-after"]) == (503, "2")


@pytest.mark.console
def test_docs_and_console_work_under_a_prefix_with_no_internet(system, proxied, page):
    url, _ = proxied
    token, elsewhere = system.token("kiosk", "me", "kiosk ops"), []
    page.route(
        lambda to: not to.startswith(f"{url}/"), lambda route: (elsewhere.append(route.request.url), route.abort())
    )
    page.goto(f"{url}/docs")
    page.get_by_role("button", name="Authorize", exact=True).click()
    expect(page.locator(".modal-ux")).to_contain_text("orderflow token")
    page.locator(".modal-ux input").fill(f"Bearer {token}")
    page.get_by_role("button", name="Apply credentials").click()
    page.get_by_role("button", name="Close", exact=True).last.click()
    page.locator('[data-path="/me"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("`Bearer` twice", timeout=30_000)
    with page.expect_response(lambda response: response.url.startswith(f"{url}/ops/status")) as status:
        page.goto(f"{url}/console#token={token}")
    assert status.value.ok
    assert not elsewhere
