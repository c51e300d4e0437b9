"""Routers that check the token before they read a byte of the body, and the dependencies of their routes."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json
from sqlmodel.ext.asyncio.session import AsyncSession
from starlette.requests import ClientDisconnect

from shared.refusals import Forbidden, Invalid, Refusal, TooLarge, UnsupportedMediaType
from shared.runtime import Runtime
from shared.web import problems
from shared.web.auth import Caller

MAX_BODY_BYTES = 1024 * 1024
SECURITY_SCHEMES = {"bearer": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}}


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _JsonRequest(Request):
    """Parses the body ahead of FastAPI, whose own errors for a bad body do not name the cause."""

    async def load(self) -> None:
        too_large = TooLarge("body-too-large", f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async for chunk in self.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
        except ClientDisconnect:
            raise Refusal("malformed-json", "The body was cut off.") from None
        self._body = bytes(body).removeprefix(codecs.BOM_UTF8)
        if not self._body:
            return
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json":
            raise UnsupportedMediaType("not-json", "Send JSON, with the header `Content-Type: application/json`.")
        try:
            self._json = from_json(self._body.decode())
        except UnicodeDecodeError:
            raise Refusal("malformed-json", "The body is not UTF-8 text.") from None
        except ValueError as error:
            raise Refusal("malformed-json", f"The body is not valid JSON: {error}.") from None


def secured_router(*scopes: str, prefix: str = "", tag: str) -> APIRouter:
    """A router whose routes need a token with any one of `scopes`."""

    class SecuredRoute(APIRoute):
        def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
            options["openapi_extra"] = {"security": [{"bearer": [scope]} for scope in scopes]}
            super().__init__(path, endpoint, **options)
            if self.methods != {"GET"}:
                self.responses = {**problems.documented(400, 413, 415), **self.responses}

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guard(request: Request) -> Response:
                caller = await request.state.authenticator.caller(request.headers.get("authorization", ""))
                if caller.scopes.isdisjoint(scopes):
                    raise Forbidden(f"The token needs the scope {' or '.join(scopes)}.")
                request.state.caller = caller
                if request.method != "GET":
                    request = _JsonRequest(request.scope, request.receive)
                    await request.load()
                    if not self.body_field and await request.body() and await request.json() not in ({}, None):
                        raise Invalid("invalid-request", "This route takes no fields.", pointer="")
                # Only cleans up. Each operation commits for itself, before the answer is sent.
                database = request.state.runtime.database
                async with database.session(for_reading=request.method == "GET") as request.state.session:
                    return await handle(request)

            return guard

    return APIRouter(
        prefix=prefix, tags=[tag], route_class=SecuredRoute, responses=problems.documented(401, 403, 422, 503)
    )


async def _runtime(request: Request) -> Any:
    return request.state.runtime


async def _session(request: Request) -> Any:
    return request.state.session


async def _caller(request: Request) -> Any:
    return request.state.caller


RuntimeDep = Annotated[Runtime, Depends(_runtime)]
SessionDep = Annotated[AsyncSession, Depends(_session)]
CallerDep = Annotated[Caller, Depends(_caller)]
