"""Every error becomes an RFC 9457 problem here."""

from collections.abc import Mapping
from http.client import responses
from typing import Any

import psycopg
from fastapi import FastAPI, Request, Response
from fastapi.encoders import jsonable_encoder
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from pydantic_core import to_json
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException

from ..broker.connection import BrokerError
from ..database.errors import is_contention, is_outage, sqlstate
from ..refusals import Refusal
from ..telemetry.logs import log
from . import outage_log

MEDIA_TYPE = "application/problem+json"
MAX_FAULTS = 20
_STATEMENT_TIMEOUT, _NOT_MIGRATED = "57014", "42P01"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "2"}}
_BODYLESS = (204, 205, 304)
# Python 3.13 renamed these four. Callers match on a problem's `type`, which is made from its title.
_TITLES = {
    **responses,
    413: "Request Entity Too Large",
    414: "Request-URI Too Long",
    416: "Requested Range Not Satisfiable",
    422: "Unprocessable Entity",
}
_MEANINGS = {
    400: "The request cannot be read",
    401: "No token, or a bad one",
    403: "The token lacks a scope",
    404: "There is no such thing",
    408: "The body did not arrive in time",
    409: "The current state does not allow it",
    413: "The body is larger than 1 MiB",
    415: "The body is not JSON",
    422: "A value is not allowed",
    503: "The service is busy, or a server that it needs is unavailable; try again after `Retry-After`",
}


class Fault(BaseModel):
    pointer: str = Field(description="A JSON pointer into the body, or /query/…, /path/… or /header/…")
    detail: str


class Problem(BaseModel):
    type: str = Field(description="Stable: match on this", examples=["/problems/not-found"])
    title: str
    status: int
    detail: str
    errors: list[Fault] | None = None


def schemas() -> dict[str, Any]:
    """The OpenAPI components that `documented` refers to."""
    schema = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
    return {**schema.pop("$defs"), "Problem": schema}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Error answers for a route's `responses`."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def _title(status: int) -> str:
    return _TITLES.get(status, f"HTTP {status}")


def _answer(
    status: int,
    slug: str,
    detail: str,
    errors: list[Fault] | None = None,
    headers: Mapping[str, str] | None = None,
    fields: Mapping[str, object] | None = None,
) -> Response:
    problem = Problem(type=f"/problems/{slug}", title=_title(status), status=status, detail=detail, errors=errors)
    body = to_json({**problem.model_dump(exclude_none=True), **(fields or {})}, inf_nan_mode="null")
    return Response(body, status, headers or _HEADERS.get(status), MEDIA_TYPE)


def _answer_as_raised(error: HTTPException) -> Response:
    """FastAPI lets `detail` be any JSON value, while a problem's own `detail` is text."""
    status, title, given = error.status_code, _title(error.status_code), jsonable_encoder(error.detail)
    if status in _BODYLESS:
        return Response(status_code=status, headers=error.headers)
    if isinstance(given, str):
        fields = {"detail": given or title}
    elif isinstance(given, dict) and _fits_a_problem(given):
        fields = given
    else:
        fields = {"details": given}
    return _answer(status, title.lower().replace(" ", "-"), title, headers=error.headers, fields=fields)


def _fits_a_problem(fields: Mapping[str, object]) -> bool:
    """Whether they can stand beside a problem's own fields, and leave those with the meaning that clients expect."""
    return "status" not in fields and all(isinstance(fields.get(name, ""), str) for name in ("type", "title", "detail"))


def _pointer(location: tuple[str | int, ...]) -> str:
    steps = location[1:] if location[0] == "body" else location
    return "".join("/" + str(step)[:100].replace("~", "~0").replace("/", "~1") for step in steps)


async def to_problem(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(__cause__=Refusal() as refusal) if error.status_code == 400:
            # FastAPI wraps whatever is raised while it reads a body.
            return await to_problem(request, refusal)
        case Refusal():
            faults = None if error.pointer is None else [Fault(pointer=error.pointer, detail=error.detail)]
            return _answer(error.status, error.slug, error.detail, faults)
        case RequestValidationError():
            # The input is never echoed: it may be huge, or impossible to write as JSON.
            faults = [
                Fault(pointer=_pointer(fault["loc"]), detail=fault["msg"].removeprefix("Value error, "))
                for fault in error.errors()[:MAX_FAULTS]
            ]
            return _answer(422, "invalid-request", f"{faults[0].pointer or 'The body'}: {faults[0].detail}", faults)
        case HTTPException() if 200 <= error.status_code <= 599:
            return _answer_as_raised(error)
        case BrokerError():
            outage_log.warn("the broker is unavailable", error)
            return _answer(503, "broker-unavailable", "The broker is unavailable.")
    if is_outage(error) or is_contention(error) or sqlstate(error) in (_STATEMENT_TIMEOUT, _NOT_MIGRATED):
        outage_log.warn("the database is unavailable", error)
        return _answer(503, "database-unavailable", "The database is unavailable, busy or not migrated.")
    log.error("request failed", error, path=request.url.path)
    return _answer(500, "internal-error", "The request failed. The service's log has the cause.")


def install(app: FastAPI) -> None:
    expected = (Refusal, RequestValidationError, HTTPException, BrokerError, SQLAlchemyError, psycopg.Error)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, to_problem)
