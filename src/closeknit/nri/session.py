"""One connection to the runtime: it registers the plugin and serves the runtime's calls."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterable
from itertools import islice

from google.protobuf.message import DecodeError

from closeknit.daemon.rpc_metrics import RpcMetrics
from closeknit.daemon.waiting import wait
from closeknit.model import wording
from closeknit.model.errors import NotPlacedError
from closeknit.model.runtime import RuntimeContainer, RuntimeView
from closeknit.nri import api, messages, replies, wire
from closeknit.nri.api import Event, NriHandler, Updates
from closeknit.nri.link import Link
from closeknit.nri.proto import nri_pb2 as pb
from closeknit.nri.ttrpc import MAX_PAYLOAD, Bytes, StatusError
from closeknit.nri.updates import PushGuard, connecting_can_deadlock, version_numbers

log = logging.getLogger(__name__)

TOPIC = "nri"
_METHODS = frozenset(("Configure", "Synchronize", "StateChange", *Event.__members__))
_REFUSABLE = ("CreateContainer", "UpdateContainer")
_REGISTER_SECONDS = 10.0
_CALL_SECONDS = 10.0
_SECONDS_PER_CONTAINER = 0.05  # the runtime starts runc for each
_STUCK_SECONDS = 30.0

REQUEST_SECONDS = 2.0  # the runtime's default time-out


class SynchronizeError(Exception):
    """Our handler failed in Synchronize. Without the node's state no event can be answered."""


class LateSynchronizeError(ConnectionError):
    """The runtime may have given up on Synchronize, and then it sends no event."""


class DeadlockRiskError(ConnectionError):
    """This runtime hangs if an event meets the Synchronize that would follow."""


class Session:
    def __init__(
        self,
        link: Link,
        handler: NriHandler,
        rpc_metrics: RpcMetrics,
        *,
        synchronize_seconds: float = REQUEST_SECONDS,
        accepts_deadlock_risk: bool = True,
    ) -> None:
        self._link, self._handler, self._rpc_metrics = link, handler, rpc_metrics
        self._synchronize_seconds = synchronize_seconds
        self._accepts_deadlock_risk = accepts_deadlock_risk
        self._buffer = messages.SynchronizeBuffer()
        self._runtime = "the runtime"
        self._synchronize_deadline: float | None = None
        self.was_synchronized = asyncio.Event()
        self.guard = PushGuard()
        self.synchronized = False
        link.read_ahead["Synchronize"] = self._read_ahead

    async def run(self, name: str, index: str) -> None:
        """Serve until an OSError, a SynchronizeError, or the StatusError of a refused name."""
        try:
            # Configure can come before the answer to the registration, so they run side by side.
            await self._link.run(self._answer, self._register(name, index))
        finally:
            self.close()

    def close(self) -> None:
        if self.synchronized:
            self._rpc_metrics.disconnected()
        self.synchronized = False
        self._link.close()
        gc.enable()

    async def _register(self, name: str, index: str) -> None:
        request = pb.RegisterRequest(name=name, index=index)
        await self._link.call("RegisterPlugin", request.SerializeToString(), _REGISTER_SECONDS)
        if not await wait(self.was_synchronized, _STUCK_SECONDS):
            message = (
                "No Synchronize has come from %s. It waits for containers that are being stopped. "
                "If no pod is terminating and none can start, it has deadlocked: restart it."
            )
            log.warning(message, self._runtime, extra={"topic": TOPIC})

    async def push(self, updates: Updates) -> set[str]:
        """Call UpdateContainers, and return the IDs that failed."""
        failed: set[str] = set()
        while updates:
            field = pb.UpdateList.UPDATES_FIELD_NUMBER
            entries = replies.updates(updates, field, MAX_PAYLOAD, ignore_failure=False)
            sent = set(islice(updates, len(entries) or 1))
            failed |= await self._push_some(sent, entries) if entries else sent  # it is oversized
            updates = dict(islice(updates.items(), len(sent), None))
        return failed

    async def _push_some(self, sent: set[str], entries: list[bytes]) -> set[str]:
        seconds = _CALL_SECONDS + _SECONDS_PER_CONTAINER * len(sent)
        try:
            reply = await self._link.call("UpdateContainers", b"".join(entries), seconds)
            failed = pb.UpdateList.FromString(reply).updates
        except (StatusError, DecodeError) as error:
            log.warning("The runtime refused updates: %s", error, extra={"topic": "nri push"})
            return sent  # an error does not say which updates failed
        return sent & {messages.text(update.container_id) for update in failed}

    def _reply(self, updates: Updates, field: int, head: bytes = b"") -> bytes:
        """Encode a reply: `head`, then as many of the updates as fit, as `field`."""
        # Another container's trouble must not fail the operation that this is the reply to.
        entries = replies.updates(updates, field, MAX_PAYLOAD - len(head), ignore_failure=True)
        if len(entries) < len(updates):
            self._handler.postpone(islice(updates, len(entries), None))
        return b"".join([head, *entries])

    async def _answer(self, method: str, payload: Bytes) -> bytes:
        if method not in _METHODS:
            raise StatusError(api.UNIMPLEMENTED, f"no method {method}")
        try:
            with self._rpc_metrics.timing(method):
                return await self._dispatch(method, payload)
        except (LateSynchronizeError, DeadlockRiskError):
            raise
        except Exception as error:
            if method == "Synchronize":
                raise SynchronizeError(repr(error)) from error
            if isinstance(error, NotPlacedError) and method in _REFUSABLE:
                self._rpc_metrics.refusals += 1
                raise StatusError(api.UNKNOWN, str(error)) from None
            once = {"topic": (TOPIC, method)}
            log.exception("%s failed, so it changes nothing: %r", method, error, extra=once)
            return b""

    async def _dispatch(self, method: str, received: Bytes) -> bytes:
        if method == "Synchronize":
            return await self.Synchronize(received)
        payload = bytes(received)
        if method == "Configure":
            return self.Configure(payload)
        if method == "StateChange":
            change = pb.StateChangeRequest.FromString(payload)
            self.guard.note_event(change.event, change.container.id, time.monotonic())
            self._notify(change.event, change)
            return b""
        event, request = Event[method], pb.EventRequest.FromString(payload)
        self.guard.note_event(event, request.container.id, time.monotonic())
        if event is Event.CreateContainer:
            return await self.CreateContainer(request)
        if event is Event.UpdateContainer:
            return await self.UpdateContainer(request)
        if event is Event.StopContainer:
            return await self.StopContainer(request)
        self._notify(event, request)
        return b""

    def Configure(self, payload: bytes) -> bytes:
        reply = pb.ConfigureResponse(events=api.EVENT_MASK).SerializeToString()
        request = pb.ConfigureRequest.FromString(payload)
        if request.runtime_name:
            self._runtime = messages.text(
                b"%s %s" % (request.runtime_name, request.runtime_version)
            )
        is_risky = connecting_can_deadlock(request.runtime_name, request.runtime_version)
        if is_risky and not self._accepts_deadlock_risk:
            raise DeadlockRiskError(self._runtime)
        self.guard.note_runtime(request.nri_version)
        if not request.request_timeout:  # from NRI 0.7, the runtime hangs up on a late plugin
            self._synchronize_deadline = time.monotonic() + self._synchronize_seconds
        return reply

    def _read_ahead(self, fields: Iterable[wire.Field]) -> None:
        if gc.isenabled():  # until the reply, it would only walk the new objects again and again
            gc.disable()
            # The rest of the call may never come.
            asyncio.get_running_loop().call_later(REQUEST_SECONDS, gc.enable)
        try:
            self._buffer.add(fields)
        except Exception as error:
            raise SynchronizeError(repr(error)) from error

    async def Synchronize(self, payload: Bytes) -> bytes:
        self._buffer.add(wire.fields(memoryview(payload)))
        if self._buffer.end_piece():
            return pb.SynchronizeResponse(more=True).SerializeToString()
        (loop := asyncio.get_running_loop()).call_soon(gc.enable)
        name, _, version = self._runtime.partition(" ")
        view = RuntimeView(name, self._buffer.sandboxes, version_numbers(version.encode()))
        containers = self._buffer.take()
        updates = await self._handler.Synchronize(containers, view)
        reply = self._reply(updates, pb.SynchronizeResponse.UPDATES_FIELD_NUMBER)
        if self._synchronize_deadline and time.monotonic() > self._synchronize_deadline:
            self._handler.postpone(updates)
            raise LateSynchronizeError(f"Synchronize took over {self._synchronize_seconds:g} s")
        self.was_synchronized.set()
        self.synchronized = True
        self._rpc_metrics.connected()
        loop.call_soon(self._log_synchronized, len(containers))
        return reply

    def _log_synchronized(self, containers: int) -> None:
        found, news = wording.count(containers, "container"), {"topic": TOPIC, "repeat": True}
        log.info("Synchronized with %s, which has %s", self._runtime, found, extra=news)

    async def CreateContainer(self, request: pb.EventRequest) -> bytes:
        container = _container(request)
        adjustment, updates = await self._handler.CreateContainer(container)
        if container.id in updates:  # the runtime would fail the creation
            updates = {key: pinning for key, pinning in updates.items() if key != container.id}
        head = pb.CreateResponse(adjustment=replies.adjustment(adjustment)).SerializeToString()
        return self._reply(updates, pb.CreateResponse.UPDATES_FIELD_NUMBER, head)

    async def UpdateContainer(self, request: pb.EventRequest) -> bytes:
        container = _container(request)
        updates = await self._handler.UpdateContainer(container, messages.cgroup(request.resources))
        if container.id in updates:  # its own update goes first, so that it always fits
            updates = {container.id: updates[container.id], **updates}
        return self._reply(updates, pb.UpdateList.UPDATES_FIELD_NUMBER)

    async def StopContainer(self, request: pb.EventRequest) -> bytes:
        updates = await self._handler.StopContainer(messages.text(request.container.id))
        return self._reply(updates, pb.UpdateList.UPDATES_FIELD_NUMBER)

    def _notify(self, event: int, request: pb.EventRequest | pb.StateChangeRequest) -> None:
        match event:
            case Event.RunPodSandbox:
                self._handler.RunPodSandbox(messages.pod(request.pod))
            case Event.StopPodSandbox | Event.RemovePodSandbox:
                self._handler.StopPodSandbox(messages.text(request.pod.id))
            case Event.StartContainer:
                self._handler.StartContainer(_container(request))
            case Event.PostStartContainer:
                self._handler.PostStartContainer(messages.text(request.container.id))
            case Event.RemoveContainer:
                self._handler.RemoveContainer(messages.text(request.container.id))


def _container(request: pb.EventRequest | pb.StateChangeRequest) -> RuntimeContainer:
    return messages.container(request.container, messages.pod(request.pod))
