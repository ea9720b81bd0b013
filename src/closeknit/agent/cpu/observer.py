"""The CPU policy in observe mode: it decides as usual, and nothing follows from that.

Its decisions go into a store of their own, which has no journal and no applier. To the rest of the
agent, and to the scheduler, the policy is off.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from closeknit.agent.cpu.container_reader import ContainerReader
from closeknit.agent.cpu.cpu_part import PolicyOptions
from closeknit.agent.cpu.exits import ListPods
from closeknit.agent.cpu.machine_watch import MachineWatch
from closeknit.agent.cpu.nri_handler import latest_instances, unstarted_ids
from closeknit.agent.cpu.pod_devices import PodDevices
from closeknit.agent.cpu.update_transport import until_quiet
from closeknit.agent.monitoring.status_format import Observation
from closeknit.agent.problems import PartWhy, Problem
from closeknit.agent.store import Store
from closeknit.allocator import containers as allocator
from closeknit.allocator.effects import Effects
from closeknit.allocator.observation import compare
from closeknit.cpupolicy import requests
from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.kinds import new_policy
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cri.client import CriClient
from closeknit.daemon.supervision import Service
from closeknit.host.cgroups import CgroupTree
from closeknit.host.root import Root
from closeknit.model.errors import NotPlacedError
from closeknit.model.machine import Machine
from closeknit.model.reason import Reason
from closeknit.model.runtime import (
    Adjustment,
    Cgroup,
    Pinning,
    RuntimeContainer,
    RuntimePod,
    RuntimeView,
)
from closeknit.nri.api import Updates
from closeknit.nri.plugin import NriPlugin

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink

PASS_SECONDS = 5.0
_AT_ONCE = 10  # cgroups, between two chances for a reply


class _Seen(Struct):
    cgroups_path: str
    pinning: Pinning  # as the runtime last showed it, until the kernel has been read
    is_from_kernel: bool = False
    refusal: Reason | None = None


class Observer:
    """Implements NriHandler. Every reply is empty, and none is a refusal."""

    def __init__(
        self,
        store: Store,
        root: Root,
        layout: CpuLayout,
        options: PolicyOptions,
        pods: ListPods,
        link: "ClusterLink | None",
    ) -> None:
        self._real, self._root, self._shadow = store, root, (shadow := Store())
        self.settings = layout.settings
        shadow.commit(replace(shadow.node, policy=new_policy(layout), synchronized=False))
        self._machine = MachineWatch(shadow, root, layout.settings)
        sources = options.pod_resources_socket, options.device_plugin_dir
        self._devices = PodDevices(shadow, *sources, link)
        self._reader = ContainerReader(shadow, root, layout.machine, self._devices, pods, None)
        self._devices.on_change = self._reader.correct
        for listener in (self._devices.notice, self._reader.notice):
            shadow.subscribe(listener)
        self._seen: dict[str, _Seen] = {}
        name, index = options.plugin_name, options.plugin_index
        quiet = partial(until_quiet, CriClient(options.cri_sockets))
        self.plugin = NriPlugin(options.nri_socket, name, index, self, store.signal, quiet)

    @property
    def machine(self) -> Machine:
        return self._shadow.node.cpus.layout.machine

    def services(self, until_ready: Service) -> dict[str, Service]:
        return {
            "The observer's NRI connection": partial(self._answer_runtime, until_ready),
            "The observer's watch on the machine": self._machine.run,
            "The observer's watch on devices": self._devices.run,
            "The observer's watch on claims' devices": self._devices.follow_claims,
            "The observer's reader of cgroups": self._read_cgroups,
        }

    def problems(self) -> Iterator[Problem]:
        if not self.plugin.synchronized:
            fix = "Check that it runs, with NRI enabled."
            yield Problem("CPU policy", PartWhy.RUNTIME_NOT_CONNECTED(), fix)
        yield from self._devices.problems()

    def observation(self) -> Observation:
        cpus = self._shadow.node.cpus
        containers = (
            compare(cpus, cpus.placed[id_], one.pinning, one.refusal, one.is_from_kernel)
            for id_, one in self._seen.items()
            if id_ in cpus.placed
        )
        return Observation.of(sorted(containers, key=lambda one: (one.pod, one.name)))

    async def _answer_runtime(self, until_ready: Service) -> None:
        await until_ready()
        with self._real.subscribed(self._follow_gpus):
            self._follow_gpus(Effects(self._real.node, self._real.node))
            await self.plugin.run()

    def _follow_gpus(self, effects: Effects) -> None:
        real, node = effects.new, self._shadow.node
        if real.inventory is not node.inventory or real.devices is not node.devices:
            self._shadow.commit(replace(node, inventory=real.inventory, devices=real.devices))

    async def _read_cgroups(self) -> None:
        """Another program's pins show only there. The signal keeps the node's report current."""
        before = None
        while True:
            tree = CgroupTree.open(self._root)
            for at, seen in enumerate(list(self._seen.values()) if tree else ()):
                cgroup = tree and tree.find(seen.cgroups_path)
                if cgroup and (reading := cgroup.read()):
                    seen.pinning, seen.is_from_kernel = Pinning(reading.cpus, reading.mems), True
                if at % _AT_ONCE == 0:
                    await asyncio.sleep(0)
            now = self._shadow.node.policy, [one.pinning for one in self._seen.values()]
            if now != before:
                before = now
                self._real.signal()
            await asyncio.sleep(PASS_SECONDS)

    async def Synchronize(
        self, containers: Sequence[RuntimeContainer], view: RuntimeView
    ) -> Updates:
        self._machine.check_cpus()
        shadow, earlier = self._shadow, self._seen
        running, found = self._reader.running(latest_instances(containers), view)
        node, outcome = allocator.synchronize(
            shadow.node, running, found, shadow.remembered, unstarted_ids(containers)
        )
        shadow.commit_resync(node)
        self._seen = {one.id: earlier.get(one.id) or _first_seen(one) for one in containers}
        for container_id, cause in outcome.unplaced.items():
            self._seen[container_id].refusal = cause
        return {}

    async def CreateContainer(self, created: RuntimeContainer) -> tuple[Adjustment, Updates]:
        self._machine.check_cpus()
        self._add(requests.container_of(self._shadow.node.cpus.layout, created), created)
        return Adjustment(Pinning()), {}

    def _add(self, container: Container, shown: RuntimeContainer) -> None:
        container, seen = self._reader.completed(container, shown), _first_seen(shown)
        try:
            node = allocator.create_container(self._shadow.node, container)
        except NotPlacedError as error:  # it runs all the same
            node, seen.refusal = (
                allocator.add_running(self._shadow.node, container)[0],
                error.reason,
            )
        self._shadow.commit(node)
        self._seen[shown.id] = seen

    async def UpdateContainer(self, updated: RuntimeContainer, wanted: Cgroup) -> Updates:
        node = self._shadow.node
        if (placed := node.cpus.placed.get(updated.id)) and updated.id in self._seen:
            container = requests.resized(node.cpus.layout, placed.container, wanted)
            try:
                if container is not placed.container:
                    self._shadow.commit(allocator.resize(node, container))
            except NotPlacedError as error:
                self._seen[updated.id].refusal = error.reason
        return {}

    async def StopContainer(self, container_id: str) -> Updates:
        self.RemoveContainer(container_id)
        return {}

    def StartContainer(self, starting: RuntimeContainer) -> None:
        if seen := self._seen.get(starting.id):  # now it shows what later plugins have set
            seen.pinning = Pinning(starting.cpus, starting.mems)
        else:
            self._add(requests.container_of(self._shadow.node.cpus.layout, starting), starting)

    def PostStartContainer(self, container_id: str) -> None:
        pass

    def RemoveContainer(self, container_id: str) -> None:
        self._seen.pop(container_id, None)
        self._shadow.commit(allocator.release(self._shadow.node, [container_id]))

    def RunPodSandbox(self, pod: RuntimePod) -> None:
        self._devices.expect(pod)

    def StopPodSandbox(self, pod_id: str) -> None:
        self._devices.forget(pod_id)
        for container_id, placed in list(self._shadow.node.cpus.placed.items()):
            if placed.container.pod_id == pod_id:
                self.RemoveContainer(container_id)

    def postpone(self, container_ids: Iterable[str]) -> None:
        pass


def _first_seen(shown: RuntimeContainer) -> _Seen:
    return _Seen(shown.cgroups_path, Pinning(shown.cpus, shown.mems))
