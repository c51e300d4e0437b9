import asyncio
import hashlib
from contextlib import asynccontextmanager
from dataclasses import dataclass

import psutil
import structlog
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field, SecretStr, model_validator
from sqlalchemy import column, table, text
from sqlmodel import select

from shared import outbox
from shared.app import create_app
from shared.database import execute
from shared.inbox import Inbox
from shared.refusals import NotFound
from shared.resources import resource
from shared.settings import CommaSeparated, Settings
from shared.web.paging import Keyset, Page, PageDep
from shared.web.routing import CallerDep, RawBody, RequestBody, SessionDep, VisitDep, public_router, secured_router
from tests.shared.lab import Counter, Note, Notebook
from tests.shared.web.kiosk import KIOSK


class KioskSettings(Settings):
    greeting: str = "hello"
    till_key: SecretStr = Field(default=SecretStr("12345678"), min_length=8)
    wares: CommaSeparated = ()
    prices: dict[str, int] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_prices(self):
        if self.prices.keys() - set(self.wares):
            raise ValueError("each price needs its ware")
        return self


@dataclass
class Bell:
    sound: str
    rung: asyncio.Future
    listeners: int = 0

    def ring(self):
        self.rung.set_result(None)
        self.rung, self.listeners = asyncio.Future(), 0

    async def listen(self):
        self.listeners += 1
        await asyncio.shield(self.rung)


@asynccontextmanager
async def lifespan(app):
    yield {"bell": Bell(resource(app, KioskSettings).greeting.upper(), asyncio.Future())}
    structlog.get_logger().info("the bell is put away")


class Effect(RequestBody):
    name: str


async def record(session, name):
    async with session.begin():
        await execute(session, "INSERT INTO effects (name) VALUES (%(name)s)", name=name)


secured, public, plain = secured_router("kiosk", tag="kiosk"), public_router(prefix="/public", tag="hooks"), APIRouter()
effects = table("effects", column("turn"), column("name"))


@secured.post("/effects", status_code=201)
@public.post("/effects", status_code=201)
@plain.post("/plain/effects", status_code=201)
async def add_effect(body: Effect, session: SessionDep, response: Response) -> None:
    await record(session, body.name)
    response.headers["Location"] = "/effects/1"


async def write_in_sql(session, name):
    await execute(
        session, "WITH new AS (INSERT INTO effects (name) VALUES (%(name)s) RETURNING 1) TABLE new", name=name
    )


@secured.get("/careless")
@secured.post("/careless")
@plain.post("/plain/careless")
async def change_and_not_commit(change: str, then: str, session: SessionDep, visit: VisitDep, response: Response):
    if change == "sql":
        await write_in_sql(session, "careless")
    elif change == "row":
        session.add(Notebook(subject="careless"))
    elif change == "event":
        outbox.add(session, Counter("careless"), Note(name="careless"))
    else:
        await execute(session, "SELECT FROM notebooks FOR UPDATE")
    if then == "raise":
        raise NotFound("It has changed its mind.")
    if then == "roll back":
        await session.rollback()
    if then == "wait":
        await visit.wait(asyncio.Future(), 0)
    if then == "refuse":
        response.status_code = 409


@secured.post("/spend")
async def spend(session: SessionDep) -> None:
    await session.connection(execution_options={"isolation_level": "SERIALIZABLE"})
    [(balance,)] = await execute(session, "SELECT event_count FROM notebooks WHERE subject = 'purse'")
    await execute(session, "SELECT pg_advisory_xact_lock_shared(1)")
    await execute(session, "UPDATE notebooks SET event_count = %(left)s WHERE subject = 'purse'", left=balance - 100)
    await session.commit()


@secured.get("/tenant")
async def stream_as_tenant(session: SessionDep) -> list[str]:
    await execute(session, "SELECT set_config('app.tenant', 'acme', true)")
    return [each async for each in await session.stream_scalars(text("SELECT current_setting('app.tenant')"))]


@plain.post("/plain/upload")
async def measure_upload(request: Request) -> int:
    return len(await request.body())


@secured.get("/effects")
async def list_effects(session: SessionDep, page: PageDep, starting: str = "") -> Page[str]:
    query = select(effects.c.turn, effects.c.name).where(effects.c.name.startswith(starting))
    return await Keyset((effects.c.turn, int)).page(session, query, page, lambda row: row.name)


@secured.get("/effects/{turn}")
async def point_at_itself(turn: int, request: Request, response: Response) -> None:
    response.headers["Location"] = request.url.path


@secured.get("/me")
async def me(caller: CallerDep) -> list[str]:
    return sorted(caller.scopes)


@secured.get("/resources")
async def resources(session: SessionDep, request: Request) -> list[str]:
    return [resource(session, KioskSettings).greeting, resource(session, Bell).sound, request.state.bell.sound]


@secured.get("/bell")
async def wait_for_bell(seconds: float, session: SessionDep, visit: VisitDep) -> bool:
    await execute(session, "SELECT 1")
    return await visit.wait(resource(session, Bell).rung, seconds)


@secured.get("/outside")
async def call_outside(session: SessionDep) -> None:
    await resource(session, Bell).listen()


@secured.post("/bell")
async def ring(session: SessionDep) -> None:
    await execute(session, "SELECT 1")
    resource(session, Bell).ring()


@secured.get("/hold")
async def hold_a_connection(session: SessionDep) -> None:
    await execute(session, "SELECT 1")
    await resource(session, Bell).listen()


@public.get("/listeners")
async def count_listeners(request: Request) -> int:
    return request.state.bell.listeners


@public.get("/freeze")
async def freeze_then_count_turns(accepted: int) -> int:
    """Once it is resumed: how many turns of the event loop it takes to accept so many connections."""
    process, turns = psutil.Process(), 0
    wanted = process.num_fds() + accepted
    process.suspend()
    while process.num_fds() < wanted and turns < 1000:
        turns += 1
        await asyncio.sleep(0)
    return turns


@public.post("/bell")
async def ring_without_the_database(request: Request) -> None:
    request.state.bell.ring()


@public.post("/hook")
async def hook(body: RawBody, session: SessionDep) -> str:
    await record(session, digest := hashlib.sha256(body).hexdigest())
    return digest


@public.post("/signed")
async def signed(body: Effect, raw: RawBody) -> list[str]:
    return [body.name, raw.hex()]


@public.post("/parsed")
async def parsed(request: Request) -> object:
    return await request.json()


@public.post("/raise")
async def raise_as_asked(arguments: dict) -> None:
    raise HTTPException(**arguments)


@public.get("/bug")
async def bug() -> None:
    raise KeyError("bug")


app = create_app(KIOSK, [secured, public, plain], Inbox(), settings=KioskSettings, lifespan=lifespan)
