"""One connection's life: it registers, and turns the runtime's calls into a handler's."""

import asyncio
import gc
import logging
import time

from closeknit.model import wording
from closeknit.model.nri_handler import NriHandler, Updates
from closeknit.model.runtime import RuntimeContainer
from closeknit.model.traffic import Traffic
from closeknit.model.workload import NotPlacedError
from closeknit.nri import api, decode, encode
from closeknit.nri.api import Event
from closeknit.nri.census import Census
from closeknit.nri.link import Link
from closeknit.nri.outbox import Outbox
from closeknit.nri.proto import nri_pb2 as pb
from closeknit.nri.pusher import Pusher
from closeknit.nri.ttrpc import StatusError
from closeknit.nri.ways import Ways

log = logging.getLogger(__name__)

TOPIC = "nri"
_REGISTER_SECONDS = 10.0
_REFUSABLE = ("CreateContainer", "UpdateContainer")


class SynchronizeError(Exception):
    """A fault of ours. Without the node's state no event can be answered rightly."""


class Session:
    def __init__(self, link: Link, handler: NriHandler, traffic: Traffic) -> None:
        self._link, self._handler, self._traffic = link, handler, traffic
        self._census = Census()
        self.outbox = Outbox()
        self._runtime = "the runtime"
        self.pusher = Pusher(link, self.outbox)
        self.ways = Ways()
        self.synchronized = False

    async def run(self, name: str, index: str) -> None:
        """Ends with an OSError, a SynchronizeError, or the StatusError of a refused name."""
        # Configure can come before the answer to the registration, so they run side by side.
        await self._link.run(self._answer, self._register(name, index), self._push())

    async def _register(self, name: str, index: str) -> None:
        request = pb.RegisterRequest(name=name, index=index)
        await self._link.call("RegisterPlugin", request.SerializeToString(), _REGISTER_SECONDS)

    async def _push(self) -> None:
        try:
            await self.pusher.run()
        finally:
            if self.synchronized:
                self._traffic.disconnected()
            self.synchronized = False  # at once: nobody would answer a later push

    async def _answer(self, method: str, payload: bytes) -> bytes:
        if method not in ("Configure", "Synchronize", "StateChange", *Event.__members__):
            raise StatusError(api.UNIMPLEMENTED, f"no method {method}")
        started = time.perf_counter()
        try:
            return await self._dispatch(method, payload)
        except Exception as error:
            if method == "Synchronize":
                raise SynchronizeError(repr(error)) from error
            if isinstance(error, NotPlacedError) and method in _REFUSABLE:
                self._traffic.refusals += 1
                raise StatusError(api.UNKNOWN, str(error)) from None
            once = {"topic": (TOPIC, method)}
            log.exception("%s failed, and goes on without us: %r", method, error, extra=once)
            return b""
        finally:
            self.pusher.look_again()
            self._traffic.replies[method].add(time.perf_counter() - started)

    async def _dispatch(self, method: str, payload: bytes) -> bytes:
        if method == "Configure":
            return self._configure(payload)
        if method == "Synchronize":
            return await self._synchronize(payload)
        if method == "StateChange":
            change = pb.StateChangeRequest.FromString(payload)
            self.ways.note(change.event, change.container.id, time.monotonic())
            self._notify(change.event, change)
            return b""
        event, request = Event[method], pb.EventRequest.FromString(payload)
        self.ways.note(event, request.container.id, time.monotonic())
        if event is Event.CreateContainer:
            return await self._create(_container(request))
        if event is Event.UpdateContainer:
            return await self._update(request)
        if event is Event.StopContainer:
            return self._reply(await self._handler.stop(decode.text(request.container.id)))
        self._notify(event, request)
        return b""

    def _configure(self, payload: bytes) -> bytes:
        reply = pb.ConfigureResponse(events=api.EVENT_MASK).SerializeToString()
        request = pb.ConfigureRequest.FromString(payload)
        if request.runtime_name:
            self._runtime = decode.text(b"%s %s" % (request.runtime_name, request.runtime_version))
        self.ways.meet(request.runtime_name, request.runtime_version, request.nri_version)
        return reply

    async def _synchronize(self, payload: bytes) -> bytes:
        # It makes many objects and no cycles, and collections would walk them again and again.
        gc.disable()
        asyncio.get_running_loop().call_soon(gc.enable)
        if self._census.add(payload):
            return pb.SynchronizeResponse(more=True).SerializeToString()
        containers = self._census.take()
        updates = await self._handler.synchronize(containers)
        reply = self.outbox.reply(updates, pb.SynchronizeResponse.UPDATES_FIELD_NUMBER)
        self.synchronized = True
        self._traffic.connected()
        found, news = wording.count(len(containers), "container"), {"topic": TOPIC, "repeat": True}
        log.info("Synchronized with %s, which has %s", self._runtime, found, extra=news)
        return reply

    async def _create(self, container: RuntimeContainer) -> bytes:
        adjustment, updates = await self._handler.create(container)
        if container.id in updates:  # the runtime would fail the creation
            updates = {key: pinning for key, pinning in updates.items() if key != container.id}
        head = pb.CreateResponse(adjustment=encode.adjustment(adjustment)).SerializeToString()
        return self.outbox.reply(updates, pb.CreateResponse.UPDATES_FIELD_NUMBER, head)

    async def _update(self, request: pb.EventRequest) -> bytes:
        container = _container(request)
        updates = await self._handler.update(container, decode.cgroup(request.resources))
        if container.id in updates:  # its own goes first, where there is always room
            updates = {container.id: updates[container.id], **updates}
        return self._reply(updates)

    def _reply(self, updates: Updates) -> bytes:
        return self.outbox.reply(updates, pb.UpdateList.UPDATES_FIELD_NUMBER)

    def _notify(self, event: int, request: pb.EventRequest | pb.StateChangeRequest) -> None:
        match event:
            case Event.RunPodSandbox:
                self._handler.pod_running(decode.pod(request.pod))
            case Event.StopPodSandbox | Event.RemovePodSandbox:
                self._handler.pod_ended(decode.text(request.pod.id))
            case Event.StartContainer:
                self._handler.starting(_container(request))
            case Event.PostStartContainer:
                self._handler.started(decode.text(request.container.id))
            case Event.RemoveContainer:
                self._handler.removed(decode.text(request.container.id))


def _container(request: pb.EventRequest | pb.StateChangeRequest) -> RuntimeContainer:
    return decode.container(request.container, decode.pod(request.pod))
