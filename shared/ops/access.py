"""Who may use the /ops routes: the bearer of a token or, in an application that exists, whom its own login names."""

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from sqlmodel.ext.asyncio.session import AsyncSession

from ..web import problems
from ..web.auth import Caller
from ..web.routing import JsonRoute, RuntimeDep, secured_router

# The key of a request's scope under which `console_app` puts the application's login.
LOGIN = "orderflow.login"

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def login_by(operator: Callable[..., Any]) -> Handler:
    """A route with no body and no address. It has FastAPI solve the dependency before the real body is read."""

    async def name_caller(request: Request, name: Annotated[object, Depends(operator)]) -> None:
        if not (name and isinstance(name, str)):
            raise HTTPException(403, "The application's `operator` must give the operator's name, as a text.")
        request.state.caller = Caller(name, frozenset({"ops"}))

    return APIRoute("/", name_caller, dependencies=[Depends(_refuse_other_sites)]).get_route_handler()


async def _refuse_other_sites(request: Request) -> None:
    """A browser adds the operator's cookie to a request from any page, but also says where that page is from."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    # It sends Sec-Fetch-Site only over TLS and to localhost. A program sends neither header.
    if site not in ("same-origin", "none") and (site or (origin and urlsplit(origin).netloc != request.url.netloc)):
        raise HTTPException(403, "A page of another site may not use the console. A proxy must pass on `Host`.")


class _OpsRoute(JsonRoute):
    """It does not queue with the service's other requests, as an overload is when operators most need an answer."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def guard(request: Request) -> Response:
            # What a login raises is for the application to answer, perhaps with a redirect to its form.
            if login := request.scope.get(LOGIN):
                await login(request)
            else:
                request.state.caller = await self.caller(request)
            try:
                return await handle(await self.with_body(request))
            except Exception as error:
                return await problems.to_problem(request, error)

        return guard


def ops_router(*scopes: str) -> APIRouter:
    return secured_router(*scopes, prefix="/ops", tag="ops", route_class=_OpsRoute)


async def _session(runtime: RuntimeDep) -> AsyncIterator[AsyncSession]:
    async with runtime.database.session() as session:
        yield session


# It is closed before the answer is sent, so a client that reads slowly holds no connection.
SessionDep = Annotated[AsyncSession, Depends(_session, scope="function")]
