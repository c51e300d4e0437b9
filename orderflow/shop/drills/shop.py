"""The shop at the other end of the order service's webhook."""

import base64
import json
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self

from shared.testing.ports import LOOPBACK


class Call(NamedTuple):
    headers: dict[str, str]
    body: bytes

    @property
    def id(self) -> str:
        return self.headers["webhook-id"]

    @property
    def order(self) -> Any:
        return json.loads(self.body)["data"]


def status(code: int) -> Callable[[BaseHTTPRequestHandler], None]:
    def answer(request: BaseHTTPRequestHandler) -> None:
        request.send_response(code)
        request.end_headers()

    return answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class Shop:
    """Records every call that arrives whole, then does what `answer` says."""

    def __init__(self, port: int = 0) -> None:
        self.calls: list[Call] = []
        self.answer = status(204)
        shop = self

        class Handler(BaseHTTPRequestHandler):
            def handle(self) -> None:
                with suppress(OSError):
                    super().handle()

            def do_POST(self) -> None:
                answer, length = shop.answer, int(self.headers.get("content-length", 0))
                if length and len(body := self.rfile.read(length)) == length:
                    shop.calls.append(Call({name.lower(): value for name, value in self.headers.items()}, body))
                    answer(self)

            def log_message(self, *_: object, **__: object) -> None:
                pass

        self._server = _Server((LOOPBACK, port), Handler)
        self.settings = self.settings_for(self._server.server_port)

    @staticmethod
    def settings_for(port: int) -> dict[str, Any]:
        return {
            "webhook_url": f"http://{LOOPBACK}:{port}/hook",
            "webhook_secret": f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}",
        }

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def messages(self) -> list[tuple[str, str]]:
        """Each message's order and status, once, as a shop that drops a repeated id has them."""
        return sorted(
            (call.order["id"], call.order["status"]) for call in {each.id: each for each in self.calls}.values()
        )
