"""Simulated nodes that a history is played on: with closeknit, and with the kubelet's managers."""

import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

from msgspec.structs import replace

from bench.joint_churn import RESERVED, Job, Shape
from bench.joint_oracle import Running
from closeknit.admission.admit import Admitter
from closeknit.admission.search.regions import Budget
from closeknit.admission.setup import Setup
from closeknit.admission.verdict import Verdict
from closeknit.allocator.containers import release_pods
from closeknit.allocator.cpu_offer import offered_cpus, prefer_cpus
from closeknit.allocator.pods import KubeletDevices, PodRefusedError, admit_pod
from closeknit.allocator.state import NodeState
from closeknit.api.gpu_use import inventory_of
from closeknit.cpupolicy.container import Sharing
from closeknit.cpupolicy.kinds import new_policy
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.settings import PolicySettings
from closeknit.gpu.settings import AllocationPolicy, GpuSettings, LabelSettings
from closeknit.model.devices import CPUS_RESOURCE, PreferredRequest
from closeknit.model.idset import CpuSet, NodeSet
from closeknit.model.kubelet import (
    Assignments,
    KnownDevice,
    KubeletNode,
    KubeletSettings,
    Owner,
    TopologyPolicy,
    without_pods,
)
from closeknit.model.plugin_devices import PluginDevices
from closeknit.model.pod import MEMORY, Pod


class Node(Protocol):
    reserved: Iterable[int]

    def start(self, job: Job) -> bool:
        """Return whether the node runs the job."""

    def end(self, names: Collection[str]) -> None: ...

    def running(self) -> Iterator[Running]: ...


class _Kubelet:
    """Our model of the kubelet under `best-effort`. Its random picks are seeded."""

    def __init__(self, shape: Shape, seed: int, settings: KubeletSettings) -> None:
        devices = {
            resource: tuple(KnownDevice(id_, NodeSet.of([node])) for id_, node in ids.items())
            for resource, ids in shape.devices.items()
        }
        settings = replace(settings, policy=TopologyPolicy.BEST_EFFORT)
        self.setup = Setup(KubeletNode(machine=shape.machine, settings=settings, devices=devices))
        self.assignments = Assignments()
        self._draw = random.Random(seed)

    def admit(self, pod: Pod, agent: NodeState | None = None) -> bool:
        """An `agent` serves closeknit/cpus."""

        def prefer(resource: str, offer: PreferredRequest) -> Collection[str]:
            if agent and resource == CPUS_RESOURCE:
                return prefer_cpus(agent, offer)
            others = sorted(set(offer.available).difference(offer.must_include))
            return self._draw.sample(others, offer.size - len(offer.must_include))

        setup = self.setup
        if agent:
            devices = {**setup.node.devices, CPUS_RESOURCE: offered_cpus(agent)}
            setup = Setup(replace(setup.node, devices=devices))
        admission = Admitter(setup, pod, Budget(), prefer).admit([self.assignments])
        if admission.verdict is not Verdict.ADMITTED:
            return False
        self.assignments = admission.after[0]
        return True

    def end(self, names: Collection[str]) -> None:
        self.assignments = without_pods(self.assignments, names)

    def devices_of(self, name: str) -> Mapping[str, frozenset[str]]:
        return self.assignments.devices.get(Owner(name, "main"), {})


class KubeletManagers:
    """The static CPU manager and the Static memory manager, without closeknit."""

    def __init__(self, shape: Shape, seed: int) -> None:
        settings = KubeletSettings(
            static_cpus=True,
            reserved_millicores=RESERVED,
            static_memory=True,
            reserved_memory={0: {MEMORY: 100 << 20}},  # the default eviction threshold
        )
        self._kubelet = _Kubelet(shape, seed, settings)
        self._cpus = frozenset(shape.machine.cpus)
        self._mems = frozenset(node.id for node in shape.machine.numa_nodes)
        self._jobs: dict[str, Job] = {}
        self.reserved: Iterable[int] = self._kubelet.setup.reserved_cpus

    def start(self, job: Job) -> bool:
        if is_admitted := self._kubelet.admit(job.pod({})):
            self._jobs[job.name] = job
        return is_admitted

    def end(self, names: Collection[str]) -> None:
        self._kubelet.end(names)
        self._jobs = {name: job for name, job in self._jobs.items() if name not in names}

    def running(self) -> Iterator[Running]:
        given = self._kubelet.assignments
        for name, job in self._jobs.items():
            cpus, blocks = given.cpus.get(owner := Owner(name, "main")), given.memory.get(owner)
            yield Running(
                job,
                self._kubelet.devices_of(name),
                exclusive=frozenset(cpus or ()),
                shared=frozenset() if cpus else self._cpus,
                mems=frozenset(blocks[0].nodes) if blocks else self._mems,
            )


class Agent:
    """closeknit chooses Intel's GPUs itself. For other devices, jobs ask for closeknit/cpus."""

    def __init__(self, shape: Shape, seed: int) -> None:
        layout = CpuLayout(shape.machine, PolicySettings(reserved=RESERVED))
        self._node = NodeState(policy=new_policy(layout))
        self._kubelet = None if shape.is_intel else _Kubelet(shape, seed, KubeletSettings())
        if self._kubelet:
            devices = PluginDevices.of(shape.machine, self._kubelet.setup.node.devices)
            self._node = replace(self._node, plugin_devices=devices)
        else:
            settings = GpuSettings(shares=shape.shares, policy=AllocationPolicy.BALANCED)
            inventory = inventory_of(shape.machine, settings, LabelSettings())
            self._node = replace(self._node, inventory=inventory)
        self._pools = {pool.name: frozenset(CpuSet(pool.cpus)) for pool in layout.pools}
        self._jobs: dict[str, Job] = {}
        self.reserved: Iterable[int] = layout.reserved

    def start(self, job: Job) -> bool:
        kubelet, held = self._kubelet, {}
        pod = job.pod({CPUS_RESOURCE: job.exclusive_cpus} if kubelet and job.devices else {})
        if kubelet and job.devices:
            if not kubelet.admit(pod, self._node):
                return False
            held["main"] = kubelet.devices_of(job.name)
        try:
            self._node, _ = admit_pod(self._node, pod, KubeletDevices(held=held))
        except PodRefusedError:
            self.end([job.name])
            return False
        self._jobs[job.name] = job
        return True

    def end(self, names: Collection[str]) -> None:
        if self._kubelet:
            self._kubelet.end(names)
        self._node = release_pods(self._node, names)
        self._jobs = {name: job for name, job in self._jobs.items() if name not in names}

    def running(self) -> Iterator[Running]:
        for name, job in self._jobs.items():
            (placed,) = self._node.cpus.of_pod(name)
            at = placed.placement
            yield Running(
                job,
                {resource: self._ids(name, resource) for resource in job.devices},
                exclusive=frozenset(at.exclusive),
                shared=frozenset() if at.sharing is Sharing.NONE else self._pools[at.pool],
                mems=frozenset(at.mems),
            )

    def _ids(self, name: str, resource: str) -> Collection[str]:
        if self._kubelet:
            return self._kubelet.devices_of(name)[resource]
        return self._node.devices_of(name)[0].ids
