"""The commands that run a service's process."""

import asyncio
import gc
import re
import resource
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orderflow.console import ServiceArgument, valid_settings
from shared.settings import OptionalTokenSettings, RelaySettings

# Above the usual balancer's 60, so that it never sends a request down a connection that we are closing.
KEEP_ALIVE_SECONDS = 75

if TYPE_CHECKING:
    from fastapi import FastAPI

GC_THRESHOLD = 20_000
# A relay's publishes in flight alone pass the first, and it has no large bodies for garbage to hold on to.
RELAY_GC_THRESHOLD = 100_000
OPEN_FILES = 10_000
# uvloop accepts one connection for each listening descriptor in each turn of its loop. A crowd makes the turns long,
# and with one descriptor a liveness probe would then queue for seconds behind those that connected before it.
ACCEPTS_PER_TURN = 16

app = typer.Typer()

HostOption = Annotated[str, typer.Option(help="The address to listen on.")]


def _path_prefix(text: str) -> str:
    path = text.strip().strip("/")
    if not re.fullmatch(r"[\w.~/-]*", path, re.ASCII):
        raise typer.BadParameter("give only a path, such as /api")
    return f"/{path}" if path else ""


@app.command()
def serve(
    service: ServiceArgument,
    host: HostOption = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: the service's own.")] = None,
    root_path: Annotated[
        str, typer.Option(parser=_path_prefix, metavar="PREFIX", help="The prefix that a proxy strips from paths.")
    ] = "",
    keep_alive: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long an idle connection stays open.")
    ] = KEEP_ALIVE_SECONDS,
) -> None:
    """Run the API with its embedded relay, consumer and worker."""
    with valid_settings():
        application = import_module(f"{service.package}.main").app
        application.state.wiring.settings.load(service)
    _run_http(application, host, port or service.port, root_path=root_path, timeout_keep_alive=keep_alive)


@app.command()
def relay(
    service: ServiceArgument,
    host: HostOption = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Serve probes and metrics here.")] = None,
) -> None:
    """Run the relay alone."""
    import uvloop

    from shared.runtime import Runtime
    from shared.runtime.standalone import own_telemetry

    with valid_settings():
        settings = RelaySettings.load(service)
    if settings.relay_mode == "off":
        # "off" is meant for the API that shares these settings.
        settings.relay_mode = "poll"
    if port:
        from shared.app import create_relay_app

        with valid_settings():
            tokens = OptionalTokenSettings.load(service)
        return _run_http(create_relay_app(service, settings, tokens), host, port, RELAY_GC_THRESHOLD)

    async def until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        with own_telemetry(service, settings):
            async with Runtime(service, **settings.keywords()).running():
                await stop.wait()

    _calm_the_collector(RELAY_GC_THRESHOLD)
    return uvloop.run(until_signalled())


def _calm_the_collector(threshold: int) -> None:
    # A batch keeps thousands of objects alive for a moment, which by default sets off one full collection
    # after another, each through everything that was imported.
    gc.freeze()
    gc.set_threshold(threshold)


def allow_many_connections() -> None:
    """With the usual 1,024 open files, a crowd of clients would leave none for the database or the probes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < OPEN_FILES else OPEN_FILES, hard))


def _run_http(application: "FastAPI", host: str, port: int, gc_threshold: int = GC_THRESHOLD, **options: Any) -> None:
    import uvicorn

    from shared.runtime import shutdown
    from shared.web.connections import GuardedConnection

    _calm_the_collector(gc_threshold)
    allow_many_connections()
    # uvicorn raises the signal again once it has drained. Exiting with 0 says that all went well.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    config = uvicorn.Config(
        application,
        host=host,
        port=port,
        http=GuardedConnection,
        # Whatever WEB_CONCURRENCY says: each process has its own counters, so each needs its own port.
        workers=1,
        lifespan="on",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=shutdown.HTTP_DRAIN_SECONDS,
        **options,
    )
    listener = config.bind_socket()
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))])
