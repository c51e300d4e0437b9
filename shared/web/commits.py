"""A route that has made changes and not committed them must not report success."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .visit import Visit


class NotCommitted(Exception):
    pass


class RequireCommit:
    """Turns such an answer into a 500. It is middleware, so that it covers the routes of a plain `APIRouter` too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(message: Message) -> None:
            is_success = message["type"] == "http.response.start" and message["status"] < 400
            if is_success and (visit := scope.get(Visit.KEY)) and await visit.has_lost_changes():
                raise NotCommitted(
                    f"{scope['method']} {scope['route'].path} made changes and did not commit them, so nothing was"
                    " stored. Use `async with session.begin():`, or end with `session.commit()` or `session.rollback()`"
                )
            await send(message)

        await self._app(scope, receive, answer)
