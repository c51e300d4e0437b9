"""/console: static files over the /ops routes."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

router = APIRouter(include_in_schema=False)

_ASSETS = {each.name for each in files(__name__).iterdir() if each.name.endswith((".js", ".css"))}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # Even if markup in a payload reached the page, it could neither run nor call out.
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def _file(name: str) -> Response:
    media_type = _MEDIA_TYPES[name.partition(".")[2]]
    return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=media_type)


@router.get("/")
async def root() -> Response:
    """A service's own route for `/` comes before this one. The address is relative, to hold behind a path prefix."""
    return RedirectResponse("console")


@router.get("/console")
async def page() -> Response:
    return _file("index.html")


@router.get("/console/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404, "The console has no such file.")
    return _file(name)
