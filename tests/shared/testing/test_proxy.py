"""The proxy leaves no socket behind: a leaked one would fail whichever test runs when it is collected."""

import gc
import socket
import warnings
from contextlib import ExitStack, contextmanager

from orderflow.proxy import Proxy
from shared.testing.ports import LOOPBACK


@contextmanager
def no_leak():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ResourceWarning)
        yield
        gc.collect()
    assert [str(warning.message) for warning in seen] == []


def test_clients_that_connect_as_the_proxy_stops_leave_no_socket():
    with no_leak():
        for _ in range(100):
            with (
                socket.create_server((LOOPBACK, 0)) as target,
                ExitStack() as clients,
                Proxy(target.getsockname()[1]) as proxy,
            ):
                for _ in range(5):
                    clients.enter_context(socket.create_connection((LOOPBACK, proxy.port)))


def test_answer_that_a_client_never_read_leaves_no_socket():
    with no_leak(), ExitStack() as sockets, socket.create_server((LOOPBACK, 0)) as target:
        with Proxy(target.getsockname()[1]) as proxy:
            sockets.enter_context(socket.create_connection((LOOPBACK, proxy.port)))
            with target.accept()[0] as server:
                server.sendall(bytes(32 * 2**20))
                server.shutdown(socket.SHUT_WR)
                assert server.recv(1) == b""
            # A new connection makes the proxy forget those that it takes to be over.
            sockets.enter_context(socket.create_connection((LOOPBACK, proxy.port)))
            sockets.enter_context(target.accept()[0])
        del proxy
