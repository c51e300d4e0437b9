"""Routers, and the dependencies of their routes. The dependencies work on a plain `APIRouter` too."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response, params
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json
from sqlmodel.ext.asyncio.session import AsyncSession

from ..origin import origin
from ..refusals import Forbidden, Invalid, Refusal, UnsupportedMediaType
from ..runtime.process import Runtime
from . import problems
from .auth import HOW_TO_GET_A_TOKEN, Caller
from .visit import Visit

SECURITY_SCHEMES = {
    "bearer": {
        "type": "http",
        "scheme": "bearer",
        "bearerFormat": "JWT",
        "description": f"The token alone, without the word Bearer. {HOW_TO_GET_A_TOKEN}",
    }
}


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _JsonRequest(Request):
    """FastAPI's own errors for a bad body do not name the cause."""

    async def json(self) -> Any:
        if not hasattr(self, "_parsed"):
            try:
                self._parsed = from_json((await self.body()).decode().removeprefix("\ufeff"))
            except UnicodeDecodeError:
                raise Refusal("malformed-json", "The body is not UTF-8 text.") from None
            except ValueError as error:
                raise Refusal("malformed-json", f"The body is not valid JSON: {error}.") from None
        return self._parsed

    def require_json(self) -> None:
        kind, _, subtype = self.headers.get("content-type", "").partition(";")[0].strip().lower().partition("/")
        if kind != "application" or subtype.rpartition("+")[2] != "json":
            raise UnsupportedMediaType("not-json", "Send JSON, with the header `Content-Type: application/json`.")


class JsonRoute(APIRoute):
    """A route that knows its caller before it reads the body, and takes only JSON."""

    # None for a public route.
    scopes: Sequence[str] | None = None

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if self.scopes is not None:
            security = [{"bearer": [scope]} for scope in self.scopes]
            options["openapi_extra"] = {"security": security, **(options.get("openapi_extra") or {})}
        super().__init__(path, endpoint, **options)
        if self.methods != {"GET"}:
            self.responses = {**problems.documented(400, 408, 413, 415), **self.responses}

    async def caller(self, request: Request) -> Caller:
        caller: Caller = await request.state.authenticator.caller(request.headers.get("authorization", ""))
        if caller.scopes.isdisjoint(scopes := self.scopes or ()):
            raise Forbidden(f"The token needs the scope {' or '.join(scopes)}.")
        return caller

    async def with_body(self, request: Request) -> Request:
        """Reads the body, and leaves it for FastAPI to parse."""
        request, field = _JsonRequest(request.scope, request.receive), self.body_field
        is_raw = field and (isinstance(field.field_info, params.Form) or field.field_info.annotation is bytes)
        if request.method != "GET" and await request.body() and (self.scopes is not None or (field and not is_raw)):
            request.require_json()
            if not field and await request.json() not in ({}, None):
                raise Invalid("invalid-request", "This route takes no fields.", pointer="")
        return request


class _Route(JsonRoute):
    """Queues for the database before it parses the body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, uses_session = super().get_route_handler(), _depends_on(self.dependant, _session)

        async def guard(request: Request) -> Response:
            state, visit = request.scope["state"], request.scope[Visit.KEY]
            if self.scopes is not None:
                state["caller"] = await self.caller(request)
                origin(visit.session).actor = state["caller"].subject
            request = await self.with_body(request)
            try:
                if uses_session:
                    await visit.admit()
                response = await handle(request)
                # Nothing is committed here. Each route commits for itself, before its answer is sent.
                await visit.step_aside()
                return response
            finally:
                await visit.release()

        return guard


def _depends_on(dependant: Dependant, call: object) -> bool:
    return dependant.call is call or any(_depends_on(each, call) for each in dependant.dependencies)


def has_body_limit(route: object) -> bool:
    """A plain route that takes no session is left as FastAPI has it, so that it can take large uploads."""
    if isinstance(route, APIRoute):
        return isinstance(route, JsonRoute) or _depends_on(route.dependant, _session)
    return route is None


def secured_router(*scopes: str, prefix: str = "", tag: str, route_class: type[JsonRoute] = _Route) -> APIRouter:
    """A router whose routes need a token with any one of `scopes`, and take only JSON."""
    route = type("SecuredRoute", (route_class,), {"scopes": scopes})
    return APIRouter(prefix=prefix, tags=[tag], route_class=route, responses=problems.documented(401, 403, 422, 503))


def public_router(*, prefix: str = "", tag: str) -> APIRouter:
    """A router whose routes need no token. One that declares no body model takes any content type: see `RawBody`."""
    return APIRouter(prefix=prefix, tags=[tag], route_class=_Route, responses=problems.documented(422, 503))


async def _runtime(request: Request) -> Any:
    return request.state.runtime


async def _visit(request: Request) -> Any:
    return request.scope[Visit.KEY]


async def _session(request: Request) -> Any:
    visit = request.scope[Visit.KEY]
    await visit.admit()
    return visit.session


async def _caller(request: Request) -> Any:
    return request.state.caller


async def _raw_body(request: Request) -> bytes:
    return await request.body()


RuntimeDep = Annotated[Runtime, Depends(_runtime)]
VisitDep = Annotated[Visit, Depends(_visit)]
SessionDep = Annotated[AsyncSession, Depends(_session)]
CallerDep = Annotated[Caller, Depends(_caller)]
# The bytes as they were sent, which is what a webhook's signature covers.
RawBody = Annotated[bytes, Depends(_raw_body)]
