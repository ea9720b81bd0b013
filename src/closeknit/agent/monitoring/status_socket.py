"""The agent's status socket. It only writes, and never reads what a client sends."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from closeknit.host.sockets import is_served, socket_address
from closeknit.model.errors import InputError

log = logging.getLogger(__name__)

_SECONDS = 10.0
_RETRY_SECONDS = 5.0
_MAX_BYTES = 64 << 20


async def serve_status(path: Path, content: Callable[[], Awaitable[bytes]]) -> None:
    """Serve one client at a time, so that clients cannot pile up."""
    with await _listen(path) as listening:
        try:
            while True:
                await _serve_next(listening, content)
        finally:
            with suppress(OSError):
                path.unlink()


async def _serve_next(listening: socket.socket, content: Callable[[], Awaitable[bytes]]) -> None:
    """An answer may take a megabyte, which is freed as this returns."""
    loop = asyncio.get_running_loop()
    client, _ = await loop.sock_accept(listening)
    with client, suppress(OSError):
        answer = await _answer(content)
        await asyncio.wait_for(loop.sock_sendall(client, answer), _SECONDS)


async def _answer(content: Callable[[], Awaitable[bytes]]) -> bytes:
    """Catch any failure. Repeated crashes would fail /healthz, and so restart the agent."""
    try:
        return await content()
    except Exception:
        log.exception("The status could not be gathered")
        return b""


async def _listen(path: Path) -> socket.socket:
    while True:
        listening = socket.socket(socket.AF_UNIX)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with socket_address(path) as address:
                if is_served(address):
                    raise OSError(errno.EADDRINUSE, "another agent serves it")
                if path.exists() and not path.is_socket():
                    raise OSError(errno.EEXIST, "something else is there")
                path.unlink(missing_ok=True)
                listening.bind(address)
            os.chmod(path, 0o600)  # nobody can connect before listen()
            listening.listen()
            listening.setblocking(False)
            return listening
        except OSError as error:
            listening.close()
            message = "Cannot serve %s (%s), so `closeknit status` will not work. Still trying."
            log.warning(message, path, error.strerror, extra={"topic": path})
        await asyncio.sleep(_RETRY_SECONDS)


def ask_status(path: Path) -> bytes:
    try:
        with socket.socket(socket.AF_UNIX) as client, socket_address(path) as address:
            client.settimeout(_SECONDS)
            client.connect(address)
            with client.makefile("rb") as stream:
                answer = stream.read(_MAX_BYTES)
    except OSError as error:
        denied = isinstance(error, PermissionError)
        fix = "Run as root" if denied else "Check that `closeknit agent` runs, or give --socket"
        raise InputError(str(path), f"gave no answer ({error.strerror or error})", fix) from error
    if not answer:
        raise InputError(str(path), "hung up without an answer", "See the agent's log")
    return answer
