import logging

import httpx
import structlog
from fastapi import HTTPException
from pydantic import BaseModel, ValidationError, field_validator
from sqlalchemy.exc import DBAPIError

from shared import jobs
from shared.app import create_app
from shared.database import execute
from shared.inbox import Inbox
from shared.web.routing import SessionDep, public_router
from tests.shared.telemetry.careless import SERVICES

router, worker = public_router(tag="mistakes"), jobs.Worker()


class Mistake(jobs.Job):
    type = "mistake.v1"
    name: str
    value: str
    url: str


class Age(BaseModel):
    years: int
    months: str

    @field_validator("months")
    @classmethod
    def is_number(cls, text):
        return int(text)


async def refused_row(session, mistake):
    await execute(session, "CREATE TEMP TABLE people (email text CHECK (email = ''))")
    await execute(session, "INSERT INTO people VALUES (%(email)s)", email=mistake.value)


async def refused_value(session, mistake):
    await execute(session, "SELECT %(text)s::text::integer", text=mistake.value)


async def missing_column(session, mistake):
    await execute(session, "SELECT no_such_column")


async def invalid_input(session, mistake):
    Age(years=mistake.value, months=mistake.value)


async def quoted_row(session, mistake):
    try:
        await refused_row(session, mistake)
    except DBAPIError as error:
        raise RuntimeError(f"not saved: {error}") from error


async def quoted_input(session, mistake):
    try:
        await invalid_input(session, mistake)
    except ValidationError as error:
        raise RuntimeError(f"not read: {error}") from None


async def secret_url(session, mistake):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        (await client.post(f"{mistake.url}/hooks/{mistake.value}?key={mistake.value}")).raise_for_status()


async def unavailable(session, mistake):
    raise HTTPException(503)


@router.post("/now")
async def make_now(session: SessionDep, mistake: Mistake) -> None:
    structlog.contextvars.bind_contextvars(request="r-1")
    await make(session, mistake)


@router.post("/later")
async def make_later(session: SessionDep, mistake: Mistake) -> None:
    async with session.begin():
        jobs.add(session, mistake)


@router.post("/caught")
async def make_and_log(session: SessionDep, mistake: Mistake) -> None:
    try:
        await make(session, mistake)
    except Exception as error:
        await session.rollback()
        structlog.get_logger().exception("caught", cause=error)
        logging.getLogger("library").warning("caught", exc_info=True)


@worker.on(Mistake, attempts=1)
async def make(session, mistake):
    await globals()[mistake.name](session, mistake)


app = create_app(SERVICES["receiver"], [router], Inbox(), worker=worker)
