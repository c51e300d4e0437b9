"""Request bodies, bounded in size, in time, and in the bytes that all of them hold together."""

import asyncio
from dataclasses import dataclass, field

from starlette.types import Message, Receive

from ..refusals import Refusal, TooLarge, TooSlow
from .admission import busy

# For a whole body to arrive: 1 MiB at 50 kB a second.
BODY_SECONDS = 20
MAX_BODY_BYTES = 1024 * 1024
MAX_HELD_BYTES = 24 * 1024 * 1024
# Never refused for lack of room, so that large bodies cannot crowd out ordinary ones.
SMALL_BODY_BYTES = 8 * 1024


def _too_large() -> TooLarge:
    return TooLarge("body-too-large", f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")


@dataclass(eq=False)
class _Upload:
    # Not one growing buffer: hundreds of those leave the heap full of holes.
    chunks: list[bytes] = field(default_factory=list)
    received: int = 0
    held: int = 0


class Uploads:
    """Holds at most MAX_HELD_BYTES of large bodies, from their first byte until `release`.

    When room runs out, the upload that has been silent for longest loses what it has sent, so stalled clients delay
    nobody. It is still read to its end, and gets 503 if it arrives there and 408 if it does not.
    """

    def __init__(self) -> None:
        self._held = 0
        # The longest silent first.
        self._unfinished: dict[_Upload, None] = {}

    async def read(self, receive: Receive, declared_bytes: int) -> bytes:
        if declared_bytes > MAX_BODY_BYTES:
            raise _too_large()
        upload = _Upload()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while self._append(upload, await receive()):
                    pass
            if upload.held < upload.received:
                raise busy()
            self._held += upload.held
            return b"".join(upload.chunks)
        except TimeoutError:
            raise TooSlow("body-too-slow", f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        finally:
            self._drop(upload)

    def release(self, body: bytes) -> None:
        self._held -= len(body)

    def _append(self, upload: _Upload, message: Message) -> bool:
        """Returns whether more is to come."""
        if message["type"] == "http.disconnect":
            raise Refusal("malformed-json", "The body was cut off.")
        chunk, whole_so_far = message.get("body", b""), upload.held == upload.received
        upload.received += len(chunk)
        if upload.received > MAX_BODY_BYTES:
            raise _too_large()
        if whole_so_far:
            upload.chunks.append(chunk)
            upload.held += len(chunk)
            self._held += len(chunk)
            if upload.held > SMALL_BODY_BYTES:
                self._unfinished[upload] = self._unfinished.pop(upload, None)
                while self._held > MAX_HELD_BYTES and self._unfinished:
                    self._drop(next(iter(self._unfinished)))
        return bool(message.get("more_body"))

    def _drop(self, upload: _Upload) -> None:
        self._unfinished.pop(upload, None)
        self._held -= upload.held
        upload.chunks, upload.held = [], 0
