"""/asyncapi.json, and /docs: Swagger UI from an installed package, so that it needs no internet."""

from functools import cache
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


def add_asyncapi(app: FastAPI, service: Service) -> None:
    """The document is made once. Anyone may ask for it, and a crowd that does must not keep the process busy."""
    document = cache(lambda: to_json(asyncapi.document(service, app.version)))

    @app.get("/asyncapi.json", include_in_schema=False)
    async def describe_events() -> Response:
        return Response(document(), media_type="application/json")
