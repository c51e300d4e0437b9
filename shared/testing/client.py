"""Carries an httpx client's requests to an application in this process."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Any

import httpx
from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from ..runtime import Runtime
from ..settings import TokenSettings
from ..web.auth import Authenticator, issue_token
from ..web.visit import Capacity


class InProcess(httpx.BaseTransport):
    """Serves each request on `runner`, where the service's lifespan is open and has yielded `state`."""

    def __init__(self, app: ASGIApp, state: Mapping[str, Any], runtime: Runtime, runner: asyncio.Runner) -> None:
        self._app, self._runner = app, runner
        self._tokens = TokenSettings.model_construct(jwt_secret=SecretStr(secrets.token_hex()))
        # With what `create_app` gives to routes.
        self._state = {
            **state,
            "runtime": runtime,
            "authenticator": Authenticator(self._tokens),
            Capacity.KEY: Capacity(runtime.database, runtime.settings.database_pool_size),
        }

    def client(self, subject: str, scope: str) -> httpx.Client:
        headers = {"Authorization": f"Bearer {issue_token(self._tokens, subject, scope, seconds=3600)}"}
        return httpx.Client(transport=self, base_url="http://testserver", headers=headers, trust_env=False)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        async def exchange() -> httpx.Response:
            request.read()
            # A task of its own, so that no context variable is left for the next request.
            answer = await asyncio.create_task(httpx.ASGITransport(self._serve).handle_async_request(request))
            body = b"".join([chunk async for chunk in answer.aiter_raw()])
            return httpx.Response(answer.status_code, headers=answer.headers, stream=httpx.ByteStream(body))

        return self._runner.run(exchange())

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "state": dict(self._state)}, receive, send)
