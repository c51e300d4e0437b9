"""The API's descriptions, and /docs: Swagger UI from an installed package, so that it needs no internet."""

from functools import lru_cache
from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from pydantic_core import to_json

from ..topology import Service
from . import asyncapi

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def swagger_page(request: Request) -> Response:
    # The links are relative, for proxies.
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title=request.app.title,
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs/{name}")
async def swagger_asset(name: Literal["swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"]) -> Response:
    return FileResponse(str(files("fastapi_swagger.resources") / name))


def add_descriptions(app: FastAPI, service: Service) -> None:
    """Each is written out once. Anyone may ask for them, and a crowd that does must not keep the process busy."""

    @lru_cache
    def of_routes(prefix: str) -> bytes:
        document = app.openapi()
        others = [server for server in document.get("servers", []) if server["url"] != prefix]
        return to_json(document | {"servers": [{"url": prefix}, *others]} if prefix else document)

    @lru_cache
    def of_events() -> bytes:
        return to_json(asyncapi.document(service, app.version))

    async def describe_routes(request: Request) -> Response:
        return Response(of_routes(request.scope.get("root_path", "").rstrip("/")), media_type="application/json")

    async def describe_events(_: Request) -> Response:
        return Response(of_events(), media_type="application/json")

    app.add_route("/openapi.json", describe_routes, include_in_schema=False)
    app.add_route("/asyncapi.json", describe_events, include_in_schema=False)
