"""A fake kubelet that registers device plugins, and admits pods with its NUMA managers off."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from grpclib.client import Channel
from msgspec.structs import replace

from closeknit.admission.device_manager import DeviceManager
from closeknit.admission.search.regions import Budget
from closeknit.admission.setup import PodState, Setup
from closeknit.admission.verdict import TopologyHint
from closeknit.daemon import rpc
from closeknit.daemon.waiting import wait_until
from closeknit.deviceplugin import handlers
from closeknit.deviceplugin.proto import device_plugin_pb2 as pb
from closeknit.model.devices import CPUS_RESOURCE, AllocateResponse, PreferredRequest
from closeknit.model.errors import CloseknitError
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import Assignments, KnownDevice, KubeletNode, without_pods
from closeknit.model.machine import Machine
from closeknit.model.node_paths import KUBELET_SOCKET
from closeknit.model.pod import Pod

_CALL_SECONDS = 10.0
_ANYWHERE = TopologyHint(None, preferred=False)


class Plugin:
    """A registered device plugin, with every device list that it has sent."""

    def __init__(self, request: pb.RegisterRequest, channel: Channel) -> None:
        self.request = request
        self.channel = channel
        self.lists: list[list[pb.Device]] = []
        self.connected = True

    @property
    def healthy_ids(self) -> list[str]:
        devices = self.lists[-1] if self.lists and self.connected else []
        return [device.id for device in devices if device.health == handlers.HEALTHY]

    async def prefer(self, available: list[str], must_include: list[str], size: int) -> list[str]:
        request = pb.PreferredAllocationRequest()
        request.containers.add(
            available_ids=available, must_include_ids=must_include, allocation_size=size
        )
        reply = await handlers.GET_PREFERRED.call(self.channel, request, _CALL_SECONDS)
        return list(reply.containers[0].ids)

    async def allocate(self, ids: list[str]) -> AllocateResponse:
        request = pb.AllocateRequest(containers=[pb.DeviceIds(ids=ids)])
        reply = await handlers.ALLOCATE.call(self.channel, request, _CALL_SECONDS)
        response = reply.containers[0]
        paths = [device.container_path for device in response.devices]
        return AllocateResponse(
            nodes=tuple(path for path in paths if "/by-path/" not in path),
            aliases=tuple(path for path in paths if "/by-path/" in path),
            mounts=tuple(mount.host_path for mount in response.mounts),
            cdi_names=tuple(device.name for device in response.cdi_devices),
            env=dict(response.envs),
            links={
                device.container_path: device.host_path
                for device in response.devices
                if device.host_path != device.container_path
            },
        )


class Kubelet:
    """An async context manager. Entering it again simulates a restart of the kubelet."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._cleanup = ExitStack()
        self._changes = asyncio.Event()
        self.plugins: dict[str, Plugin] = {}

    async def __aenter__(self) -> Self:
        self.plugins = {}
        _clear_sockets(self._directory)
        routes = handlers.REGISTER.answered_by(self._register)
        listener = rpc.Listener(self._directory / KUBELET_SOCKET, routes)
        await listener.listen()
        self._cleanup.callback(listener.stop)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cleanup.close()

    def capacity(self) -> dict[str, int]:
        """Count the healthy devices of each resource except closeknit/cpus."""
        counts = {name: len(plugin.healthy_ids) for name, plugin in self.plugins.items()}
        return {name: count for name, count in counts.items() if count and name != CPUS_RESOURCE}

    async def until(self, condition: Callable[[], object], seconds: float = 20) -> None:
        if not await wait_until(self._changes, condition, seconds):
            raise CloseknitError(f"Waiting timed out. The fake kubelet has {self.capacity()}.")

    async def _register(self, request: pb.RegisterRequest) -> pb.Empty:
        channel = self._cleanup.enter_context(rpc.dial(self._directory / request.endpoint))
        # The real kubelet also calls the plugin back before it answers.
        await handlers.GET_OPTIONS.call(channel, pb.Empty(), _CALL_SECONDS)
        plugin = self.plugins[request.resource_name] = Plugin(request, channel)
        self._cleanup.callback(asyncio.create_task(self._list_and_watch(plugin)).cancel)
        return pb.Empty()

    async def _list_and_watch(self, plugin: Plugin) -> None:
        with suppress(*rpc.CALL_ERRORS):
            async with handlers.LIST_AND_WATCH.streaming(plugin.channel).open() as stream:
                await stream.send_message(pb.Empty(), end=True)
                async for listing in stream:
                    plugin.lists.append(list(listing.devices))
                    self._changes.set()
        plugin.connected = False
        self._changes.set()


def _clear_sockets(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if path.is_socket():
            path.unlink()


class PodAdmission:
    """Allocates a pod's devices, by the admission model's picks and calls to the real plugins."""

    def __init__(self, kubelet: Kubelet, machine: Machine) -> None:
        self._kubelet, self._machine = kubelet, machine
        self.assignments = Assignments()

    async def admit(self, pod: Pod) -> dict[str, list[AllocateResponse]]:
        """Return the Allocate responses by container. Raises RefusedError or GRPCError.

        Plugins tell containers apart by the real kubelet's order of calls: GetPreferredAllocation,
        Allocate, recording the devices, and only then the next container.
        """
        plugins = self._kubelet.plugins
        known = {resource: known_devices(plugin) for resource, plugin in plugins.items()}
        setup = Setup(KubeletNode(machine=self._machine, devices=known))
        manager, state = DeviceManager(setup, pod, Budget()), PodState(self.assignments)
        responses: dict[str, list[AllocateResponse]] = {one.name: [] for one in pod.containers}
        for container in pod.containers:
            picked: dict[str, frozenset[str]] = {}
            for resource in manager.requested_devices(state, container):
                ask = partial(self._prefer, asyncio.get_running_loop(), resource)
                # The model is synchronous, and has to wait for the plugin's answer.
                pick = await asyncio.to_thread(
                    manager.pick, state, container, resource, _ANYWHERE, ask
                )
                picked[resource] = pick.forced.union(sorted(pick.pool)[: pick.count])
                if ids := sorted(picked[resource]):
                    responses[container.name].append(await plugins[resource].allocate(ids))
                    # Another pod may have been forgotten meanwhile.
                    state = replace(state, assignments=self.assignments)
                    state = manager.allocate(state, container, picked)
                    self.assignments = state.assignments
        return responses

    def forget(self, pod_uid: str) -> None:
        self.assignments = without_pods(self.assignments, [pod_uid])

    def _prefer(
        self, loop: asyncio.AbstractEventLoop, resource: str, request: PreferredRequest
    ) -> list[str]:
        plugin = self._kubelet.plugins[resource]
        if not plugin.request.options.get_preferred_allocation_available:
            return []
        call = plugin.prefer(list(request.available), list(request.must_include), request.size)
        return asyncio.run_coroutine_threadsafe(call, loop).result()


def known_devices(plugin: Plugin) -> tuple[KnownDevice, ...]:
    return tuple(
        KnownDevice(
            device.id,
            NodeSet.of(n.id for n in device.topology.nodes)
            if device.HasField("topology")
            else None,
            healthy=plugin.connected and device.health == handlers.HEALTHY,
        )
        for device in (plugin.lists[-1] if plugin.lists else ())
    )
