"""One end of an NRI socket: it serves one service and calls the other."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeAlias, cast

from closeknit.nri import api, ttrpc
from closeknit.nri.ttrpc import Bytes, Message, ProtocolError

Answer: TypeAlias = Callable[[str, Bytes], Awaitable[bytes]]  # of a method and its payload

_READ_BYTES = 1 << 16
_MAX_WAITING_REQUESTS = 16  # a runtime sends one at a time


class Link(asyncio.BufferedProtocol):
    """A stream would allocate a new buffer for each read, while the runtime waits."""

    _transport: asyncio.WriteTransport

    def __init__(
        self,
        serves: api.Service,
        calls: api.Service,
        on_connect: Callable[["Link"], None] = lambda _: None,
    ) -> None:
        self._serves, self._calls, self._on_connect = serves, calls, on_connect
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._receiver = ttrpc.Receiver((serves.channel, calls.channel))
        self._requests: asyncio.Queue[tuple[int, ttrpc.Call]] = asyncio.Queue(_MAX_WAITING_REQUESTS)
        self._responses: dict[int, asyncio.Future[Bytes | None]] = {}
        self._streams = itertools.count(1, 2)
        self._is_writable, self._has_ended = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        # By method. Such a call is decoded while it arrives, and is never in memory as a whole.
        self.read_ahead: dict[str, ttrpc.TakeFields] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)
        self._is_writable.set()
        self._on_connect(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._error = self._error or error
        self._has_ended.set()

    def pause_writing(self) -> None:
        self._is_writable.clear()

    def resume_writing(self) -> None:
        self._is_writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        # This goes on during an answer, so that our own calls never wait for it.
        try:
            for message in self._receiver.feed(self._buffer[:nbytes]):
                self._deliver(message)
            for method, take in self.read_ahead.items() if self._requests.empty() else ():
                self._receiver.read_ahead(self._serves.channel, self._serves.name, method, take)
        except Exception as error:  # `run` raises it
            self._error = error
            self._transport.abort()

    async def run(self, answer: Answer, *companions: Coroutine[Any, Any, None]) -> NoReturn:
        """Serve until the connection ends or a companion fails, and then raise the reason."""
        jobs = (self._until_ended(), self._serve(answer), *companions)
        # No TaskGroup: before Python 3.13 it loses a cancellation that meets a task's failure.
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in tasks:
                task.cancel()
            self.close()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        errors = (outcome for outcome in outcomes if isinstance(outcome, Exception))
        raise next(errors, ConnectionError("the connection was closed"))

    def close(self) -> None:
        self._transport.abort()
        self._is_writable.set()
        for response in self._responses.values():
            if not response.done():
                response.set_result(None)

    async def call(self, method: str, payload: bytes, seconds: float) -> bytes:
        """Raises StatusError or ConnectionError."""
        stream = next(self._streams)
        request = ttrpc.request(ttrpc.Call(self._calls.name, method, payload))
        response = self._responses[stream] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(seconds):
                await self._send(Message(self._calls.channel, stream, ttrpc.REQUEST, request))
                body = await response
        except TimeoutError:
            raise ConnectionError(f"no answer to {method} in time") from None
        finally:
            del self._responses[stream]
        if body is None:
            raise ConnectionError("the connection was closed")
        return ttrpc.read_response(body)

    async def _send(self, message: Message) -> None:
        if self._transport.is_closing():
            raise ConnectionError("the connection was closed")
        self._transport.write(ttrpc.frames(message))
        await self._is_writable.wait()

    async def _until_ended(self) -> NoReturn:
        await self._has_ended.wait()
        raise self._error or ConnectionError("the connection was closed")

    def _deliver(self, message: Message) -> None:
        route = message.channel, message.kind
        if route == (self._serves.channel, ttrpc.REQUEST):
            if self._requests.full():
                raise ProtocolError("it does not wait for answers")
            self._requests.put_nowait((message.stream, ttrpc.read_request(message.body)))
        elif route == (self._calls.channel, ttrpc.RESPONSE):
            response = self._responses.get(message.stream)
            if response and not response.done():
                response.set_result(message.body)

    async def _serve(self, answer: Answer) -> None:
        while True:  # no variable here, or it would keep the last request
            await self._respond(answer, *await self._requests.get())
            await asyncio.sleep(0)  # what was put off until after the reply precedes the next call

    async def _respond(self, answer: Answer, stream: int, call: ttrpc.Call) -> None:
        try:
            if call.service != self._serves.name:
                raise ttrpc.StatusError(api.UNIMPLEMENTED, f"no service {call.service}")
            body = ttrpc.success(await answer(call.method, call.payload))
        except ttrpc.StatusError as error:
            body = ttrpc.failure(error)
        await self._send(Message(self._serves.channel, stream, ttrpc.RESPONSE, body))
