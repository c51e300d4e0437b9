"""Which of the user's settings, from the environment or `.env`, reach a service of the local stack."""

import os
import re

from dotenv import dotenv_values

from orderflow.console import SERVICES
from shared.testing.processes import LaunchError
from shared.topology import Service

_OWNED_BY_THE_STACK = re.compile(r"DATABASE_(URL|PASSWORD)|BROKER_URL|JWT_\w+|JWKS_URL|CONSOLE_PEERS")
# Under any name, so that the local stack cannot touch a real server.
_SERVER_URL = re.compile(r"\b(postgres(ql)?(\+\w+)?|amqps?)://", re.IGNORECASE)


def of(service: Service) -> dict[str, str]:
    mine = (service.env_prefix, "OTEL_")
    return {name: value for name, value in _given().items() if name.startswith(mine) and _may_pass(name, value)}


def withheld() -> list[str]:
    prefixes = tuple(service.env_prefix for service in SERVICES.ours)
    return [name for name, value in _given().items() if name.startswith(prefixes) and not _may_pass(name, value)]


def _may_pass(name: str, value: str) -> bool:
    owned = any(_OWNED_BY_THE_STACK.fullmatch(name.removeprefix(service.env_prefix)) for service in SERVICES.ours)
    return not owned and not _SERVER_URL.search(value)


def _given() -> dict[str, str]:
    """As a service would read them: in any case, the environment before the file, and empty as unset."""
    try:
        from_file = dotenv_values(".env", encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise LaunchError(".env is not UTF-8 text; save it as UTF-8") from None
    return {name.upper(): value for name, value in [*from_file.items(), *os.environ.items()] if value}
