"""The shop's webhook, as Standard Webhooks describes it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, timedelta
from email.utils import parsedate_to_datetime
from urllib.request import getproxies, proxy_bypass

import httpx
import standardwebhooks
import structlog

from order_service.settings import OrderSettings, signing_keys
from shared.jobs import PauseType, RetryLater
from shared.values import now

log = structlog.get_logger()

# A wait that the receiver asks for uses no attempt. So it may neither spin, nor put a message off for good.
MIN_RETRY_AFTER_SECONDS = 1
MAX_RETRY_AFTER_SECONDS = 24 * 3600


class WebhookError(Exception):
    """Never quotes the URL or the answer's body, which may hold secrets."""


class Webhook:
    """Signs and sends one message. The caller sets the time limit and tries again."""

    def __init__(self, transport: httpx.AsyncHTTPTransport, url: httpx.URL, keys: Sequence[bytes]) -> None:
        self._transport, self._url = transport, url
        self._signers = [standardwebhooks.Webhook(key) for key in keys]

    async def send(self, message_id: str, body: str) -> None:
        sent_at = now()
        headers = {
            "content-type": "application/json",
            "user-agent": "orderflow",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(sent_at.timestamp())),
            "webhook-signature": " ".join(signer.sign(message_id, sent_at, body) for signer in self._signers),
        }
        request = httpx.Request("POST", self._url, content=body, headers=headers)
        if self._url.userinfo:
            request = next(httpx.BasicAuth(self._url.username, self._url.password).auth_flow(request))
        # Not through a client, which gives the URL to the log and to error trackers. The URL may be a secret.
        answer = await self._transport.handle_async_request(request)
        # Its body may never end, so it is not read.
        await answer.aclose()
        if answer.is_success:
            return
        if answer.status_code == 410:
            raise PauseType("the receiver answered 410: it wants no more messages")
        if answer.status_code in (429, 503) and (delay := retry_after(answer.headers.get("retry-after", ""))):
            # All messages go to this one receiver, so they all wait.
            raise RetryLater(delay, hold_type=True)
        raise WebhookError(f"the receiver answered {answer.status_code}")


def retry_after(header: str) -> timedelta | None:
    """The header is a number of seconds or a date. None if it is neither."""
    if header.isascii() and header.isdigit():
        seconds = float(header)
    else:
        try:
            moment = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return None
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - now()).total_seconds()
    return timedelta(seconds=min(max(seconds, MIN_RETRY_AFTER_SECONDS), MAX_RETRY_AFTER_SECONDS))


def _transport_to(url: httpx.URL) -> httpx.AsyncHTTPTransport:
    """Through the environment's proxy for this URL, if httpx can use it.

    Left to itself, httpx refuses to start over any proxy variable that it cannot use, even one for other hosts.
    """
    proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
    for scheme in (url.scheme, "all"):
        if proxy := proxies.get(scheme):
            try:
                return httpx.AsyncHTTPTransport(proxy=proxy if "://" in proxy else f"http://{proxy}")
            except (ImportError, ValueError, httpx.InvalidURL):
                log.warning("the webhook ignores a proxy that it cannot use", variable=f"{scheme.upper()}_PROXY")
    return httpx.AsyncHTTPTransport()


@asynccontextmanager
async def opened(settings: OrderSettings) -> AsyncIterator[Webhook | None]:
    if settings.webhook_url is None or settings.webhook_secret is None:
        yield None
        return
    url = httpx.URL(str(settings.webhook_url.get_secret_value()))
    async with _transport_to(url) as transport:
        yield Webhook(transport, url, signing_keys(settings.webhook_secret))
