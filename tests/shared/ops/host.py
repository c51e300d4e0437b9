"""An application that exists, with a login by cookie, and the console mounted behind it. It has no broker."""

import threading
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import RedirectResponse
from psycopg.conninfo import conninfo_to_dict

from shared.ops import console_app
from shared.runtime import Runtime
from shared.testing.ports import LOOPBACK, free_port
from shared.testing.waiting import until
from shared.topology import Service

PREFIX = "/admin/flow"


class NotSignedIn(Exception):
    pass


def current_admin(request: Request):
    if "session" not in request.cookies:
        raise NotSignedIn
    if request.cookies["session"] not in request.app.state.admins:
        raise HTTPException(403, "Admins only.")
    return request.app.state.admins[request.cookies["session"]]


def runtime_on(database_url, worker=None):
    """A database belongs to one service, so this takes the name of the one whose database it borrows."""
    return Runtime(Service(conninfo_to_dict(database_url)["dbname"]), worker=worker, database_url=database_url)


def host_app(database_url, worker=None):
    runtime = runtime_on(database_url, worker)

    @asynccontextmanager
    async def lifespan(_):
        async with runtime.running():
            yield

    app = FastAPI(lifespan=lifespan)
    app.state.admins = {"s3cret": "ann"}
    app.add_exception_handler(NotSignedIn, lambda *_: RedirectResponse("/login", 303))
    app.mount(PREFIX, console_app(runtime, operator=current_admin))
    return app


@contextmanager
def serving(app):
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, LOOPBACK, port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        until("the application to start", lambda: server.started)
        yield f"http://{LOOPBACK}:{port}"
    finally:
        server.should_exit = True
        thread.join()
