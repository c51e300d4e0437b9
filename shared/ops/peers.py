"""Passes the console's calls on to the other services, so that a browser needs to reach only this one."""

import asyncio
import re
from functools import cache
from ssl import SSLContext

import httpx
from fastapi import Request, Response
from pydantic_core import from_json

from ..refusals import NotFound, Unavailable
from ..runtime.process import Runtime
from ..web.paging import PAGE_BYTES

# Well within the console's own limit, so that a silent peer is never taken for a silent service.
PEER_ANSWER_SECONDS = 8

_MAX_ANSWER_BYTES = 4 * PAGE_BYTES
_ROUTES = re.compile(
    r"about|status|activity|find|dead-letters(/(requeue|discard))?|inbox/skip-gaps"
    r"|(outbox|inbox|jobs)(/(failures|retried|pause|resume)|(/[0-9a-f-]{36})?/(retry|discard))?"
)


@cache
def _certificates() -> SSLContext:
    return httpx.create_ssl_context()


async def forward(runtime: Runtime, request: Request, peer: str, path: str, fields: object) -> Response:
    """The caller's token goes to a listed peer alone: through no proxy, and after no redirect."""
    if peer not in runtime.settings.console_peers or not _ROUTES.fullmatch(path):
        raise NotFound("That is not a route of a peer in CONSOLE_PEERS.")
    query = [(name, value) for name, value in request.query_params.items() if name != "peer"]
    headers = {"Authorization": request.headers.get("authorization", "")}
    body = bytearray()
    try:
        async with (
            asyncio.timeout(PEER_ANSWER_SECONDS),
            httpx.AsyncClient(verify=_certificates(), trust_env=False, timeout=None, headers=headers) as client,
            client.stream(request.method, f"{peer}/ops/{path}", params=tuple(query), json=fields) as answer,
        ):
            async for chunk in answer.aiter_bytes():
                body += chunk
                if len(body) > _MAX_ANSWER_BYTES:
                    break
    except (httpx.HTTPError, TimeoutError):
        raise Unavailable("peer-silent", f"{peer} is not answering.") from None
    # Not passed on as it is: the console would take it for this service's refusal, and forget the token.
    if answer.status_code in (401, 403):
        raise Unavailable("peer-refused", f"{peer} refused the token ({answer.status_code}).")
    if answer.is_redirect or not _is_json_object(body):
        raise Unavailable("peer-unreadable", f"{peer} did not answer as a service does ({answer.status_code}).")
    passed_on = {name: value for name, value in answer.headers.items() if name == "location"}
    return Response(bytes(body), answer.status_code, passed_on, "application/json")


def _is_json_object(body: bytearray) -> bool:
    try:
        return isinstance(from_json(body), dict)
    except ValueError:
        return False
