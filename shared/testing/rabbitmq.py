"""A private RabbitMQ node, with an Erlang port mapper of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from aio_pika import Message
from aio_pika.abc import AbstractIncomingMessage, AbstractQueue
from yarl import URL

from ..broker import queues
from ..broker.connection import BrokerConnection, BrokerError, connect
from ..broker.publishing import Outgoing, publish
from ..ids import new_id
from ..topology import EXCHANGE
from .binaries import program, search_path
from .ports import LOOPBACK, free_port, is_listening
from .processes import Process, run

T = TypeVar("T")

_LOOPBACK_ONLY = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"


class RabbitMQ:
    def __init__(
        self,
        folder: Path,
        password: str,
        name: str = "orderflow",
        peer: "RabbitMQ | None" = None,
        *,
        port: int | None = None,
        programs: str | None = None,
    ) -> None:
        """A node with a `peer` shares its port mapper, so that the two can form a cluster."""
        self.folder, self.password, self.port = folder, password, port or free_port()
        self._program = partial(program, folders=programs)
        self.node = f"{name}@localhost"
        self.settings = {
            "listeners.tcp.1": f"{LOOPBACK}:{self.port}",
            "default_user": "orderflow",
            "default_pass": password,
            "log.console": "true",
            "log.console.use_colors": "off",
            "log.file": "false",
        }
        self._mapper_port: int = peer._mapper_port if peer else free_port()
        self._mapper: Process = (
            peer._mapper
            if peer
            else Process(
                [self._program("epmd"), "-address", LOOPBACK, "-port", str(self._mapper_port)], folder / "epmd.log"
            )
        )
        self._owns_mapper = peer is None
        self._env = {
            "PATH": search_path(programs),
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": str(self._mapper_port),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "none"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "none.config"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _LOOPBACK_ONLY,
            "RABBITMQ_CTL_ERL_ARGS": _LOOPBACK_ONLY,
            # Makes the start script become the server, so that a signal reaches it.
            "RUNNING_UNDER_SYSTEMD": "true",
        }
        self.process = Process([self._program("rabbitmq-server")], folder / "rabbitmq.log", self._env)

    def url(self, port: int | None = None) -> str:
        return f"amqp://orderflow:{self.password}@{LOOPBACK}:{port or self.port}/"

    def spawn(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.folder / "rabbitmq.conf").write_text(
            "".join(f"{key} = {value}\n" for key, value in self.settings.items())
        )
        if not (cookie := self.folder / ".erlang.cookie").exists():
            cookie.write_text(self.password)
            cookie.chmod(0o400)
        if not self._mapper.running:
            self._mapper.spawn()
            self._mapper.wait_until("epmd to listen", lambda: is_listening(self._mapper_port))
        self.process.spawn()

    def wait_until_ready(self) -> None:
        self.process.wait_until("RabbitMQ to answer", lambda: is_listening(self.port) and self._answers())

    def start(self) -> None:
        self.spawn()
        self.wait_until_ready()

    def _answers(self) -> bool:
        try:
            self.call(queues.declare_exchange)
        except BrokerError as error:
            # That is an answer too, and whoever uses the broker next reports it.
            return "too old" in str(error)
        return True

    def stop(self, seconds: float = 30) -> None:
        self.process.stop(seconds)
        if self._owns_mapper:
            self._mapper.kill()

    def control(self, *arguments: str) -> str:
        return run([self._program("rabbitmqctl"), "--quiet", *arguments], self._env)

    def call(self, action: Callable[[BrokerConnection], Awaitable[T]], seconds: float = 120) -> T:
        """Runs `action` on a connection of its own."""

        async def connected() -> T:
            async with connect([URL(self.url())], "launcher") as broker:
                with broker.deadline(seconds):
                    return await action(broker)

        return asyncio.run(connected())

    def depth(self, queue: str) -> int:
        return self.call(lambda broker: queues.depth(broker, queue))

    def consumers(self, queue: str) -> int:
        return self.call(lambda broker: queues.counts(broker, queue))[1]

    def on_queue(self, name: str, action: Callable[[AbstractQueue], Awaitable[T]]) -> T:
        async def with_queue(broker: BrokerConnection) -> T:
            return await action(await broker.channel.get_queue(name))

        return self.call(with_queue)

    def purge(self, queue: str) -> None:
        self.on_queue(queue, lambda found: found.purge())

    def put(self, queue: str, message: Message) -> None:
        """Sends a message straight to one queue."""
        self.call(lambda broker: broker.channel.default_exchange.publish(message, queue))

    def take(self, queue: str) -> AbstractIncomingMessage:
        """Takes the first message, which must be there."""
        return self.on_queue(queue, lambda found: found.get(no_ack=True, timeout=None))

    def delete_queues(self, *names: str) -> None:
        async def delete(broker: BrokerConnection) -> None:
            for name in names:
                await broker.channel.queue_delete(name)

        self.call(delete)

    def publish(self, routing_key: str, bodies: Sequence[bytes]) -> None:
        messages = [Outgoing(str(new_id()), routing_key, body, mandatory=True) for body in bodies]
        if failures := self.call(lambda broker: publish(broker, EXCHANGE, messages)):
            raise BrokerError(failures.popitem()[1])

    def drain(self, queue: str) -> list[bytes]:
        """Takes every message that is in the queue now."""

        async def take_all(broker: BrokerConnection) -> list[bytes]:
            arrivals: asyncio.Queue[AbstractIncomingMessage] = asyncio.Queue()
            count = await queues.depth(broker, queue)
            await (await broker.channel.get_queue(queue)).consume(arrivals.put, no_ack=True)
            return [(await asyncio.wait_for(arrivals.get(), 30)).body for _ in range(count)]

        return self.call(take_all)
