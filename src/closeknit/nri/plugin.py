"""Keeps a handler connected to the container runtime, whatever the runtime does."""

import asyncio
import errno
import logging
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from closeknit.daemon.rpc_metrics import RpcMetrics
from closeknit.daemon.waiting import Backoff
from closeknit.host.sockets import DENIED_FIX, socket_address
from closeknit.nri import api
from closeknit.nri.api import NriHandler, Updates
from closeknit.nri.link import Link
from closeknit.nri.session import (
    REQUEST_SECONDS,
    TOPIC,
    DeadlockRiskError,
    LateSynchronizeError,
    Session,
    SynchronizeError,
)
from closeknit.nri.ttrpc import StatusError

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.005
_LAST_RETRY_SECONDS = 0.2  # short, since containers start unpinned meanwhile
_FAULT_PAUSE_SECONDS = 1.0  # each try makes the runtime list all of its containers
_STEADY_SECONDS = 1.0
_ABSENT = (errno.ENOENT, errno.ECONNREFUSED)


class NriPlugin:
    def __init__(
        self,
        socket: Path,
        name: str,
        index: str,
        handler: NriHandler,
        on_disconnect: Callable[[], None] = lambda: None,
        until_quiet: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`until_quiet` is awaited before connecting to a runtime that this can deadlock."""
        self._on_disconnect, self._until_quiet = on_disconnect, until_quiet
        self._can_deadlock = False
        self._synchronize_seconds = REQUEST_SECONDS
        self.connections = 0
        self._socket, self._name, self._index, self._handler = socket, name, index, handler
        self._session: Session | None = None
        self.rpc_metrics = RpcMetrics()

    @property
    def synchronized(self) -> bool:
        return self._session is not None and self._session.synchronized

    def reconnect(self, why: str) -> None:
        """Start over with a Synchronize, since the runtime seems to have dropped the plugin."""
        if self._session and self._session.synchronized:
            log.warning("Connecting to the runtime again, because %s.", why)
            self._session.close()

    @property
    def push_is_safe(self) -> bool:
        return self._session is not None and self._session.guard.push_is_safe

    def allows_push(self) -> bool:
        """Whether the runtime has been silent for long enough to risk a push."""
        return self._session is not None and self._session.guard.allows_push(time.monotonic())

    async def push(self, updates: Updates) -> set[str]:
        """Send updates, and return the IDs that failed. Raises ConnectionError if that is unknown.

        A handler must not wait for this: the runtime holds it back until the event is answered.
        """
        if not (self._session and self._session.synchronized):
            raise ConnectionError("not synchronized with the runtime")
        return await self._session.push(updates)

    async def run(self) -> None:
        backoff, once = Backoff(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS), {"topic": TOPIC}
        while True:
            started = time.monotonic()
            try:
                await self._connect_and_serve()
            except SynchronizeError as error:
                log.exception("Synchronize failed, and will be tried again: %s", error, extra=once)
                await asyncio.sleep(_FAULT_PAUSE_SECONDS)
                continue
            except StatusError as error:
                who = f"{self._index}-{self._name}"
                log.warning("The runtime does not register %s: %s", who, error, extra=once)
                await asyncio.sleep(_FAULT_PAUSE_SECONDS)
                continue
            except DeadlockRiskError as error:
                message = "A plugin that connects can hang %s, so it waits for a quiet moment."
                log.info(message, error, extra=once)
                self._can_deadlock = True
            except LateSynchronizeError as error:
                log.warning("%s, so the runtime may have dropped the plugin.", error, extra=once)
                # The runtime's clock starts later than ours, so it may only be slow to call.
                self._synchronize_seconds *= 2
            except OSError as error:
                # A runtime that restarts is back within the first few tries, so do not warn yet.
                if backoff.seconds == _LAST_RETRY_SECONDS or error.errno not in _ABSENT:
                    log.warning("NRI socket %s: %s", self._socket, _obstacle(error), extra=once)
            if time.monotonic() - started > _STEADY_SECONDS:
                backoff.reset()
            await backoff.sleep()

    async def _connect_and_serve(self) -> None:
        if self._can_deadlock and self._until_quiet:
            await self._until_quiet()
        link = Link(api.PLUGIN, api.RUNTIME)
        with socket_address(self._socket) as address:
            await asyncio.get_running_loop().create_unix_connection(lambda: link, address)
        self.connections += 1
        self._session = Session(
            link,
            self._handler,
            self.rpc_metrics,
            synchronize_seconds=self._synchronize_seconds,
            accepts_deadlock_risk=self._can_deadlock or not self._until_quiet,
        )
        try:
            await self._session.run(self._name, self._index)
        finally:
            if self._session.was_synchronized.is_set():
                self._synchronize_seconds = REQUEST_SECONDS
            self._session = None
            self._on_disconnect()


def _obstacle(error: OSError) -> str:
    fixes = {
        errno.ENOENT: "Waiting for the runtime. Enable NRI in it (containerd 1.7 has it off), "
        "or set --nri-socket",
        errno.ECONNREFUSED: "Waiting for the runtime. If it runs, mount the socket's directory, "
        "not the socket",
        errno.EACCES: DENIED_FIX,
        errno.EPERM: DENIED_FIX,
    }
    if error.errno in (errno.EPIPE, errno.ECONNRESET):
        problem = "the connection was closed"  # both errors mean the same, so log it only once
    else:
        problem = os.strerror(error.errno) if error.errno else str(error)
    return f"{problem}. {fixes.get(error.errno or 0, 'Connecting again')}."
