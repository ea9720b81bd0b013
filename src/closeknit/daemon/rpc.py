"""gRPC over Unix sockets."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from grpclib.client import Channel, UnaryStreamMethod, UnaryUnaryMethod
from grpclib.const import Cardinality, Handler
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol
from grpclib.server import Server, Stream
from h2.connection import H2Connection

from closeknit.host.sockets import is_served, socket_address
from closeknit.host.state_file import FileIdentity, file_identity

Request = TypeVar("Request")
Reply = TypeVar("Reply")

CALL_ERRORS = (OSError, GRPCError, StreamTerminatedError, ProtocolError)  # time-outs are OSErrors

# The kubelet keeps one connection for months, and the default would remember 10 MiB of its calls.
H2Connection.MAX_CLOSED_STREAMS = 256


class Method(Generic[Request, Reply]):
    """A gRPC method, with its client side and its server side."""

    def __init__(self, path: str, request: type[Request], reply: type[Reply]) -> None:
        self._signature = (path, request, reply)

    async def call(self, channel: Channel, request: Request, seconds: float) -> Reply:
        method = UnaryUnaryMethod(channel, *self._signature)
        return await in_own_task(method(request, timeout=seconds))

    def streaming(self, channel: Channel) -> UnaryStreamMethod[Request, Reply]:
        return UnaryStreamMethod(channel, *self._signature)

    def answered_by(self, answer: Callable[[Request], Awaitable[Reply]]) -> dict[str, Handler]:
        async def handle(stream: Stream[Request, Reply]) -> None:
            if (request := await stream.recv_message()) is not None:
                await stream.send_message(await answer(request))

        path, *types = self._signature
        return {path: Handler(handle, Cardinality.UNARY_UNARY, *types)}

    def streamed_by(
        self, handle: Callable[[Stream[Request, Reply]], Awaitable[None]]
    ) -> dict[str, Handler]:
        path, *types = self._signature
        return {path: Handler(handle, Cardinality.UNARY_STREAM, *types)}


async def in_own_task(call: Coroutine[Any, Any, Reply]) -> Reply:
    """Keep grpclib away from the caller's task, so that the caller can always be cancelled.

    grpclib ends a call by cancelling its task. If the connection breaks just as a daemon is told
    to stop, it takes that cancellation for its own, and a loop that retries would never end.
    """
    task = asyncio.create_task(call)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # if nobody else asks
    try:
        return await asyncio.shield(task)
    finally:
        task.cancel()


def describe(error: BaseException) -> str:
    if isinstance(error, GRPCError):
        return error.message or error.status.name
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return "no answer in time" if isinstance(error, TimeoutError) else "the connection was closed"


@contextmanager
def dial(path: Path) -> Iterator[Channel]:
    with socket_address(path) as address:
        channel = Channel(path=address)
        try:
            yield channel
        finally:
            channel.close()


class Listener(Server):
    """A server that owns its socket file, and hangs up on its clients when it stops."""

    __gc_interval__ = 1  # or grpclib keeps ten closed connections for each socket

    def __init__(self, path: Path, handlers: Mapping[str, Handler]) -> None:
        self._path = path
        self._routes = handlers
        self._identity: FileIdentity | None = None
        self._connections: WeakSet[H2Protocol] = WeakSet()
        super().__init__([self])

    def __mapping__(self) -> Mapping[str, Any]:
        return self._routes

    def _protocol_factory(self) -> H2Protocol:
        connection = super()._protocol_factory()
        self._connections.add(connection)
        return connection

    async def listen(self) -> None:
        """Replace a dead socket; raise OSError(EADDRINUSE) rather than steal a live one."""
        listening = socket.socket(socket.AF_UNIX)
        try:
            with socket_address(self._path) as address:
                if not is_served(address):
                    self._path.unlink(missing_ok=True)
                listening.bind(address)
            self._identity = file_identity(self._path)
            await self.start(sock=listening)
        except (OSError, asyncio.CancelledError):
            self._remove_socket()
            listening.close()
            raise

    @property
    def reachable(self) -> bool:
        return self._identity is not None and file_identity(self._path) == self._identity

    @property
    def has_clients(self) -> bool:
        accepted = (one for one in self._connections if hasattr(one, "connection"))
        return any(not one.connection.is_closing() for one in accepted)

    def stop(self) -> None:
        self._remove_socket()
        self.close()
        for connection in self._connections:
            if hasattr(connection, "processor"):  # not until it is fully accepted
                connection.processor.close()

    def _remove_socket(self) -> None:
        if self.reachable:
            with suppress(OSError):
                self._path.unlink()
