"""A fake of containerd's NRI side, which keeps pods and containers and tells one plugin."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec.structs import asdict, replace

from closeknit.daemon.waiting import wait_until
from closeknit.demo import runtime_messages as messages
from closeknit.host.sockets import socket_address
from closeknit.model.errors import CloseknitError
from closeknit.model.runtime import BindMount, Cgroup, RuntimeContainer, RuntimePod
from closeknit.nri import api
from closeknit.nri import messages as decode
from closeknit.nri.api import Event
from closeknit.nri.link import Link
from closeknit.nri.proto import nri_pb2 as pb
from closeknit.nri.ttrpc import MAX_PAYLOAD, Bytes, StatusError

_CALL_SECONDS = 10.0


class RefusedError(CloseknitError):
    """The plugin answered with an error."""


class Runtime:
    """An async context manager. Like containerd, the fake keeps working without a plugin.

    `per_event` gives each event its own method, as NRI 0.12 does.
    """

    def __init__(self, socket: Path, per_event: bool = False, piece: int = MAX_PAYLOAD) -> None:
        self._socket, self._per_event, self._piece_bytes = socket, per_event, piece
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._link: Link | None = None
        self._events = 0
        self._lock = asyncio.Lock()  # one operation at a time
        self._changes = asyncio.Event()
        self.name = "containerd"
        self.plugin = ""  # INDEX-NAME
        self.pods: dict[str, RuntimePod] = {}
        self.containers: dict[str, RuntimeContainer] = {}  # with their current settings
        self.added_mounts: dict[str, list[BindMount]] = {}
        self.updated: list[str] = []  # the container's id, for each update that was applied
        self.pushes = 0  # calls of UpdateContainers
        self.failing: set[str] = set()  # containers that cannot be updated

    async def __aenter__(self) -> Self:
        self._socket.parent.mkdir(parents=True, exist_ok=True)
        with socket_address(self._socket) as address:
            self._server = await asyncio.get_running_loop().create_unix_server(
                self._link_to_plugin, address
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._server:
            self._server.close()
        self._server = None
        self._socket.unlink(missing_ok=True)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def drop_plugin(self) -> None:
        """Send no more events, but keep the socket open, as containerd 1.7.25 can."""
        self._link = None

    async def restart(self) -> None:
        """Restart the runtime. Its containers keep running."""
        await self.__aexit__()
        await self.__aenter__()

    @property
    def synchronized(self) -> bool:
        return self._link is not None

    async def until(self, condition: Callable[[], object], seconds: float = 20) -> None:
        if not await wait_until(self._changes, condition, seconds):
            raise CloseknitError("Waiting for the fake runtime timed out.")

    async def until_synchronized(self) -> None:
        await self.until(lambda: self.synchronized)

    async def run_pod(self, pod: RuntimePod) -> None:
        async with self._lock:
            self.pods[pod.id] = pod
            await self._notify(Event.RunPodSandbox, pb.EventRequest(pod=messages.pod(pod)))

    async def remove_pod(self, pod_id: str) -> None:
        for container in list(self.containers.values()):
            if container.pod.id == pod_id:
                await self.stop(container.id)
        async with self._lock:
            request = pb.EventRequest(pod=messages.pod(self.pods.pop(pod_id)))
            await self._notify(Event.StopPodSandbox, request)
            await self._notify(Event.RemovePodSandbox, request)

    async def create(self, container: RuntimeContainer) -> RuntimeContainer:
        """Return the adjusted container, or raise RefusedError. A new pod is started first."""
        if container.pod.id not in self.pods:
            await self.run_pod(container.pod)
        async with self._lock:
            try:
                answer = await self._ask(Event.CreateContainer, _event_request(container))
            except RefusedError:
                await self._end(container, announce=True)
                raise
            reply = pb.CreateResponse.FromString(answer)
            self.added_mounts[container.id] = added = [
                BindMount(decode.text(mount.source), decode.text(mount.destination))
                for mount in reply.adjustment.mounts
            ]
            self.containers[container.id] = replace(
                _with_resources(container, reply.adjustment.linux.resources),
                read_only_paths=(*container.read_only_paths, *(one.destination for one in added)),
            )
            self._apply(reply.updates)
            return self.containers[container.id]

    async def start(self, container_id: str) -> None:
        async with self._lock:
            await self._notify(Event.StartContainer, _event_request(self.containers[container_id]))
            self.containers[container_id] = replace(self.containers[container_id], started=True)
            await self._notify(
                Event.PostStartContainer, _event_request(self.containers[container_id])
            )

    async def resize(self, container_id: str, wanted: Cgroup) -> RuntimeContainer:
        """Return the resized container, or raise RefusedError and change nothing."""
        async with self._lock:
            request = _event_request(self.containers[container_id])
            request.resources.CopyFrom(messages.resources(wanted))
            reply = pb.UpdateList.FromString(await self._ask(Event.UpdateContainer, request))
            self.containers[container_id] = _with_resources(
                self.containers[container_id], request.resources
            )
            self._apply(reply.updates)
            return self.containers[container_id]

    async def stop(self, container_id: str) -> None:
        """Stop and remove a container."""
        async with self._lock:
            await self._end(self.containers[container_id], announce=True)

    async def exit(self, container_id: str) -> None:
        """Stop a container, and leave it for the kubelet to remove later."""
        async with self._lock:
            request = _event_request(self.containers.pop(container_id))
            answer = await self._ask(Event.StopContainer, request)
            self._apply(pb.UpdateList.FromString(answer).updates)

    async def vanish(self, container_id: str) -> None:
        """Remove a container without StopContainer, as after a failure in runc."""
        async with self._lock:
            await self._end(self.containers[container_id], announce=False)

    async def _end(self, container: RuntimeContainer, announce: bool) -> None:
        self.containers.pop(container.id, None)
        self.added_mounts.pop(container.id, None)
        if announce:
            answer = await self._ask(Event.StopContainer, _event_request(container))
            self._apply(pb.UpdateList.FromString(answer).updates)
        await self._notify(Event.RemoveContainer, _event_request(container))

    async def _notify(self, event: Event, request: pb.EventRequest) -> None:
        if self._per_event:
            await self._ask(event, request)
        else:
            change = pb.StateChangeRequest(
                event=event, pod=request.pod, container=request.container
            )
            await self._call(event, "StateChange", change.SerializeToString())

    async def _ask(self, event: Event, request: pb.EventRequest) -> bytes:
        return await self._call(event, event.name, request.SerializeToString())

    async def _call(self, event: Event, method: str, payload: bytes) -> bytes:
        if not ((link := self._link) and self._events & event.bit):
            return b""
        try:
            return await link.call(method, payload, _CALL_SECONDS)
        except StatusError as error:
            raise RefusedError(str(error)) from None
        except ConnectionError:
            link.close()
            return b""

    def _apply(self, updates: Iterable[pb.Update]) -> list[pb.Update]:
        failed = []
        for update in updates:
            if (key := decode.text(update.container_id)) in self.failing:
                failed += [] if update.ignore_failure else [update]
            elif key in self.containers:
                self.containers[key] = _with_resources(self.containers[key], update.linux.resources)
                self.updated.append(key)
        self._changes.set()
        return failed

    def _link_to_plugin(self) -> Link:
        return Link(api.RUNTIME, api.PLUGIN, on_connect=self._accept)

    def _accept(self, link: Link) -> None:
        if not self._server:
            return link.close()
        task = asyncio.create_task(self._serve(link))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: link.close())
        return None

    async def _serve(self, link: Link) -> None:
        registered = asyncio.Event()

        async def answer(method: str, payload: Bytes) -> bytes:
            if method == "RegisterPlugin":
                request = pb.RegisterRequest.FromString(bytes(payload))
                self.plugin = self.plugin if self._link else f"{request.index}-{request.name}"
                registered.set()
                return b""
            async with self._lock:
                self.pushes += 1
                failed = self._apply(pb.UpdateList.FromString(bytes(payload)).updates)
            return pb.UpdateList(updates=failed).SerializeToString()

        try:
            with suppress(OSError, StatusError):
                await link.run(answer, self._configure_and_synchronize(link, registered))
        finally:
            if self._link is link:
                self._link = None
            self._changes.set()

    async def _configure_and_synchronize(self, link: Link, registered: asyncio.Event) -> None:
        await registered.wait()
        request = pb.ConfigureRequest(runtime_name=self.name.encode(), runtime_version=b"fake")
        answer = await link.call("Configure", request.SerializeToString(), _CALL_SECONDS)
        async with self._lock:
            events = pb.ConfigureResponse.FromString(answer).events
            for piece in self._pieces():
                answer = await link.call("Synchronize", piece.SerializeToString(), _CALL_SECONDS)
                reply = pb.SynchronizeResponse.FromString(answer)
                if piece.more and (reply.updates or not reply.more):
                    raise ConnectionError("a wrong answer to a partial Synchronize")
            if events & Event.CreateContainer.bit:  # any other plugin is only synchronized
                self._link, self._events = link, events
            self._apply(reply.updates)

    def _pieces(self) -> Iterator[pb.SynchronizeRequest]:
        """Split Synchronize. Containers come before their pods, which a plugin must handle."""
        piece, size = pb.SynchronizeRequest(), 0
        parts = [
            pb.SynchronizeRequest(containers=[messages.container(container)])
            for container in self.containers.values()
        ] + [pb.SynchronizeRequest(pods=[messages.pod(pod)]) for pod in self.pods.values()]
        for part in parts:
            if size and size + part.ByteSize() > self._piece_bytes:
                piece.more = True
                yield piece
                piece, size = pb.SynchronizeRequest(), 0
            piece.MergeFrom(part)
            size += part.ByteSize()
        yield piece


def _event_request(container: RuntimeContainer) -> pb.EventRequest:
    return pb.EventRequest(pod=messages.pod(container.pod), container=messages.container(container))


def _with_resources(container: RuntimeContainer, resources: pb.Resources) -> RuntimeContainer:
    """Apply the resources that are set, and keep the container's other values."""
    given = asdict(decode.cgroup(resources))
    changes = {name: value for name, value in given.items() if value not in (None, {})}
    return replace(
        container,
        cgroup=replace(container.cgroup, **changes),
        cpus=decode.ids(resources.cpu.cpus) or container.cpus,
        mems=decode.ids(resources.cpu.mems) or container.mems,
    )
