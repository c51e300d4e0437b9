"""Just enough of PostgreSQL's replication protocol to follow pgoutput, on psycopg's low-level connection."""

import asyncio
import struct
import time
from collections.abc import AsyncIterator
from typing import Any

import psycopg
from psycopg.pq import ExecStatus

from ..runner.waiting import wait_for

# The CDC reader reports this often, and each end drops the other after this much silence.
STREAM_REPORT_SECONDS = 1.0
STREAM_SILENCE_SECONDS = 10
# Waking for each few rows of a burst would cost both ends more than the rows do.
STREAM_BURST_PAUSE_SECONDS = 0.005
MAX_MESSAGES_AT_ONCE = 1000
BURST_MESSAGES = 10

_DATA_HEADER_BYTES = 25
_STATUS = struct.Struct(">cQQQq?")
_POSTGRES_EPOCH = 946_684_800


class ReplicationStream:
    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._pgconn = connection.pgconn
        self._position = 0

    async def follow(self, command: str) -> AsyncIterator[list[bytes]]:
        """Yields the pgoutput messages that have arrived, at least once a second even if there are none.

        Everything is acknowledged on receipt, as the table and not the slot is what recovers a loss.
        So the slot never holds log back for a broker that is away.
        """
        readable = asyncio.Event()
        loop, descriptor = asyncio.get_running_loop(), self._pgconn.socket
        self._pgconn.send_query(command.encode())
        self._pgconn.flush()
        streaming, heard, reported = False, time.monotonic(), 0.0
        while True:
            self._pgconn.consume_input()
            streaming = streaming or self._has_started()
            packets = self._read_packets() if streaming else []
            if packets:
                heard = time.monotonic()
            elif time.monotonic() - heard > STREAM_SILENCE_SECONDS:
                raise psycopg.OperationalError("the replication stream went silent")
            if streaming:
                # A packet is data ("w") or a keepalive ("k"), whose last byte asks for a reply. Both give a position.
                self._position = max([self._position, *(int.from_bytes(packet[1:9]) for packet in packets)])
                reply_wanted = any(packet.startswith(b"k") and packet[-1] for packet in packets)
                if reply_wanted or time.monotonic() - reported > STREAM_REPORT_SECONDS:
                    self._report_position()
                    reported = time.monotonic()
                yield [packet[_DATA_HEADER_BYTES:] for packet in packets if packet.startswith(b"w")]
            if len(packets) > BURST_MESSAGES:
                await asyncio.sleep(0 if len(packets) == MAX_MESSAGES_AT_ONCE else STREAM_BURST_PAUSE_SECONDS)
                continue
            readable.clear()
            loop.add_reader(descriptor, readable.set)
            try:
                await wait_for(readable, STREAM_REPORT_SECONDS)
            finally:
                loop.remove_reader(descriptor)

    def _has_started(self) -> bool:
        if self._pgconn.is_busy():
            return False
        result = self._pgconn.get_result()
        if result is None or result.status != ExecStatus.COPY_BOTH:
            raise psycopg.OperationalError(result.get_error_message() if result else "no stream was started")
        return True

    def _read_packets(self) -> list[bytes]:
        packets: list[bytes] = []
        while len(packets) < MAX_MESSAGES_AT_ONCE:
            size, packet = self._pgconn.get_copy_data(1)
            if size < 0:
                raise psycopg.OperationalError("the server ended the replication stream")
            if size == 0:
                break
            packets.append(bytes(packet))
        return packets

    def _report_position(self) -> None:
        # Asking for a reply is what tells an idle server from a dead one.
        clock = int((time.time() - _POSTGRES_EPOCH) * 1e6)
        self._pgconn.put_copy_data(_STATUS.pack(b"r", *[self._position] * 3, clock, True))
        self._pgconn.flush()


def inserted_columns(message: bytes) -> list[str | None]:
    """The column values of an Insert message, as text."""
    columns: list[str | None] = []
    offset = 8
    while offset < len(message):
        if message[offset] == ord("t"):
            end = offset + 5 + int.from_bytes(message[offset + 1 : offset + 5])
            columns.append(message[offset + 5 : end].decode())
            offset = end
        else:
            columns.append(None)
            offset += 1
    return columns
