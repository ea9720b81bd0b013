"""The extender's HTTP server: JSON by POST, on loopback, from one kube-scheduler."""

import asyncio
import ipaddress
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import h11

from closeknit.model.errors import InputError
from closeknit.services.monitoring.http import parse_address

log = logging.getLogger(__name__)

Routes = Mapping[str, Callable[[bytes], Awaitable[bytes]]]

MAX_REQUEST_BYTES = 4 << 20  # the largest pod that etcd takes, and 5,000 of the longest names
_IDLE_SECONDS = 120.0  # longer than Go's client keeps a connection, so it is the one to hang up
_RETRY_SECONDS = 1.0


class _RefusedError(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        super().__init__(why)
        self.status = status


def loopback_address(address: str, where: str) -> tuple[str, int]:
    host, port = parse_address(address, where)
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host, port
    problem = f"{address} is not on loopback, and whoever reaches it can bind any pod"
    raise InputError(where, problem, f"Write 127.0.0.1:{port}, and run kube-scheduler beside it")


async def serve(host: str, port: int, routes: Routes) -> None:
    while True:
        try:
            server = await asyncio.start_server(partial(_talk, routes), host, port)
            break
        except OSError as error:
            message = "Cannot listen at %s:%d (%s). Still trying."
            log.warning(message, host, port, error.strerror, extra={"topic": "listen"})
        await asyncio.sleep(_RETRY_SECONDS)
    log.info("Answering kube-scheduler at %s:%d", host, port)
    try:
        await asyncio.Future()
    finally:
        server.close()


async def _talk(routes: Routes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    connection = h11.Connection(h11.SERVER)
    try:
        with suppress(OSError, asyncio.CancelledError):
            while await _exchange(routes, connection, reader, writer):
                connection.start_next_cycle()
    finally:
        writer.close()


async def _exchange(
    routes: Routes,
    connection: h11.Connection,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> bool:
    """Return whether the connection is good for another."""
    try:
        async with asyncio.timeout(_IDLE_SECONDS):
            if (request := await _read(routes, connection, reader)) is None:
                return False
        status, body = HTTPStatus.OK, await routes[request[0]](request[1])
    except _RefusedError as error:
        status, body = error.status, str(error).encode()
    except (InputError, h11.RemoteProtocolError) as error:
        status, body = HTTPStatus.BAD_REQUEST, str(error).encode()
    if status is not HTTPStatus.OK:
        log.warning("Refused a request: %s", body.decode(), extra={"topic": "request"})
    kind = "application/json" if status is HTTPStatus.OK else "text/plain; charset=utf-8"
    headers = [("Content-Type", kind), ("Content-Length", str(len(body)))]
    events = h11.Response(status_code=status, headers=headers), h11.Data(body), h11.EndOfMessage()
    with suppress(h11.LocalProtocolError):  # a reply to HEAD takes no body
        writer.write(b"".join(connection.send(event) or b"" for event in events))
    await writer.drain()
    return connection.our_state is h11.DONE and connection.their_state is h11.DONE


async def _read(
    routes: Routes, connection: h11.Connection, reader: asyncio.StreamReader
) -> tuple[str, bytes] | None:
    """The path and the body."""
    path, body = "", bytearray()
    while True:
        match event := connection.next_event():
            case h11.NEED_DATA:
                connection.receive_data(await reader.read(1 << 16))
            case h11.Request():
                path = _checked_path(routes, event)
            case h11.Data():
                body += event.data
                _check_size(len(body))
            case h11.EndOfMessage():
                return path, bytes(body)
            case _:
                return None


def _checked_path(routes: Routes, request: h11.Request) -> str:
    path, headers = request.target.decode("latin-1"), dict(request.headers)
    if path not in routes:
        raise _RefusedError(HTTPStatus.NOT_FOUND, f"There are {', '.join(routes)}.")
    if request.method != b"POST":
        raise _RefusedError(HTTPStatus.METHOD_NOT_ALLOWED, "Use POST.")
    # A web page can make a browser post to loopback, but not with this type.
    if not headers.get(b"content-type", b"").startswith(b"application/json"):
        raise _RefusedError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send application/json.")
    _check_size(int(headers.get(b"content-length", 0)))
    return path


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        why = f"A request may take {MAX_REQUEST_BYTES >> 20} MiB. Set nodeCacheCapable: true."
        raise _RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, why)
