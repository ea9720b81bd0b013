"""The interface of a CPU policy, and the part of its state that every policy has.

A policy is a value. Each decision returns a new policy and leaves the old one as it was, so there
is no separate dry run: an offer is a decision whose result the caller does not keep.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from closeknit.cpupolicy.container import Container, CpuAllocation, Placement
from closeknit.cpupolicy.demand import Anchor, GpuSite, is_tied
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.reasons import Why
from closeknit.model.idset import CpuSet
from closeknit.model.reason import Reason
from closeknit.model.runtime import Pinning


class CpuState(ABC):
    """Each container's CPUs and memory. A decision changes only its own copy of the state."""

    def __init__(self, layout: CpuLayout) -> None:
        self.layout = layout
        self.placed: dict[str, CpuAllocation] = {}  # by container ID; the order breaks ties
        self.taken = 0  # exclusive CPUs, and their idle siblings
        self.free = layout.sharable.bits  # shared now; exclusive CPUs are taken from these
        self.class_cpus: Mapping[str, int] = {}  # the taken CPUs by class; replaced, never changed
        self._pods: dict[str, tuple[str, ...]] = {}  # UID -> its containers' IDs, oldest first

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        twin.placed, twin._pods = self.placed.copy(), self._pods.copy()
        return twin

    def add(self, placed: CpuAllocation) -> None:
        """Raise ValueError if another container has one of its exclusive CPUs."""
        container, own = placed.container, placed.placement.taken
        if container.id in self.placed:
            self.remove(container.id)
        if overlap := own & self.taken:
            raise ValueError(f"{container.title} would share the exclusive CPUs {CpuSet(overlap)}")
        self.placed[container.id] = placed
        self._pods[container.pod_uid] = (*self._pods.get(container.pod_uid, ()), container.id)
        self._count(placed, 1)

    def remove(self, container_id: str) -> CpuAllocation:
        placed = self.placed.pop(container_id)
        pod_uid = placed.container.pod_uid
        if others := tuple(id_ for id_ in self._pods.pop(pod_uid) if id_ != container_id):
            self._pods[pod_uid] = others
        self._count(placed, -1)
        return placed

    def amend(self, container_id: str, **changes: object) -> None:
        placed = self.remove(container_id)
        self.add(CpuAllocation(placed.container, replace(placed.placement, **changes)))

    def with_exited(self, container_id: str) -> Self:
        """Return a copy in which a container's allocation waits for its next instance."""
        twin = self.copy()
        placed = twin.remove(container_id)
        twin.add(CpuAllocation(placed.container.exited(), placed.placement))
        return twin

    def _count(self, placed: CpuAllocation, sign: int) -> None:
        """Add an allocation to the sums, or with a sign of -1 take it out."""
        if not (own := placed.placement.taken):
            return
        self.taken ^= own
        self.free = self.layout.sharable.bits & ~self.taken
        if name := placed.placement.cpu_class:
            cpus = self.class_cpus.get(name, 0) ^ own
            self.class_cpus = {n: c for n, c in {**self.class_cpus, name: cpus}.items() if c}

    def of_pod(self, pod_uid: str) -> list[CpuAllocation]:
        return [self.placed[id_] for id_ in self._pods.get(pod_uid, ())]

    def find(self, pod_uid: str, name: str) -> CpuAllocation | None:
        """Return the newest instance of a pod's container, or its reservation."""
        containers = reversed(self.of_pod(pod_uid))
        return next((placed for placed in containers if placed.container.name == name), None)

    def class_alternatives(
        self, cpu_class: str | None, count: int, among: int, picked: int = 0
    ) -> list[int]:
        """Return the sets of CPUs that suit the class, best first, or none if all do."""
        classes = self.layout.classes
        if not (classes and classes.turbo and count):
            return []
        name = cpu_class or classes.settings.shared
        return classes.turbo.alternatives(name, count, among, self.high_cpus(name, picked))

    def high_cpus(self, cpu_class: str, joining: int) -> int:
        """Return the CPUs that have turbo priority, once `joining` are in this class."""
        if (classes := self.layout.classes) is None:
            return 0
        by_class = {**self.class_cpus, cpu_class: self.class_cpus.get(cpu_class, 0) | joining}
        return classes.high_cpus(classes.members(by_class))

    def turbo_warnings(self, placement: Placement) -> Iterator[Reason]:
        turbo, name = self.layout.classes and self.layout.classes.turbo, placement.cpu_class
        if turbo and name and turbo.is_high(name):
            cpus = (placement.exclusive | placement.idle).bits
            for problem in turbo.overfull(self.high_cpus(name, cpus), touching=cpus):
                yield Why.CLASS_OVERFULL(name=name, problem=problem)
            if split := cpus & ~self.layout.whole_cores(cpus):
                yield Why.CLASS_SPLIT_CORE(name=name, cpus=str(CpuSet(split)))

    def class_resources(self) -> dict[str, int]:
        """Return each published class's total of CPUs. Only Priority Core Turbo has such totals."""
        classes, totals = self.layout.classes, {}
        for name, one in classes.settings.classes.items() if classes else ():
            if one.publish and classes and (turbo := classes.turbo):
                cpus = self._cpus_open_to(name)
                total = turbo.guaranteed_cpus(cpus) if turbo.is_high(name) else len(cpus)
                totals[self.layout.class_domain + name] = total
        return totals

    def _cpus_open_to(self, cpu_class: str) -> CpuSet:
        return self.layout.allowed

    def own_cpus(self, placed: CpuAllocation) -> CpuSet:
        """Return the CPUs that a container has to itself."""
        return placed.placement.exclusive

    def hides_hyperthreads(self, placed: CpuAllocation) -> bool:
        return bool(placed.container.preferences.hide_hyperthreads)

    @abstractmethod
    def cpus_shared_by(self, placed: CpuAllocation) -> int:
        """Return the CPUs of its pool that a container shares."""

    @abstractmethod
    def pools_changed_since(self, old: "CpuState") -> Collection[str]:
        """Return the pools whose shared CPUs differ from those in `old`, of the same layout."""


class PoolUse(Struct, frozen=True):
    """One pool, with all the pools below it."""

    name: str
    depth: int
    cpus: int
    millicores: int  # requested of its shared CPUs


class Resync(Struct, frozen=True):
    policy: "CpuPolicy"
    moved: list[str]  # the IDs of containers that had exclusive CPUs, and now have others
    unplaced: dict[str, Reason]  # by ID: why a container fits nowhere, and so shares all CPUs


class CpuPolicy(Protocol):
    @property
    def state(self) -> CpuState: ...

    def allocate(self, container: Container, sites: Sequence[GpuSite] = ()) -> "CpuPolicy":
        """Place a new container, or raise NotPlacedError.

        The container replaces its earlier instance or its reservation, and gets the same CPUs.
        One with `claims` takes no CPUs, and runs on theirs (see `cpupolicy/claims.py`).
        """

    def resize(self, container: Container, sites: Sequence[GpuSite] = ()) -> "CpuPolicy":
        """Place a container anew, keeping what it can of its CPUs, or raise NotPlacedError."""

    def release(self, container_ids: Iterable[str]) -> "CpuPolicy":
        """Return this same policy if it knows none of the IDs."""

    def with_exited(self, container_id: str) -> "CpuPolicy":
        """Keep a placed container's allocation for its next instance, under `exited_id`."""

    def resync(
        self,
        running: Sequence[Container],
        found: Mapping[str, Pinning],
        remembered: Mapping[str, CpuAllocation],
    ) -> Resync:
        """Start over with containers that already run, and move as few as possible.

        `found` is the runtime's pinning of each container ID, and `remembered` is the journal's.
        The pinning outranks the journal, unless it cannot be right. `running` may include exited
        containers, which keep their allocations if no container that runs needs them. A claim's
        remembered CPUs outrank all else, and its containers follow it.
        """

    def adapt(self, layout: CpuLayout) -> Resync:
        """Move to the layout of a machine that has changed. This cannot be refused."""

    def reconfigure(self, layout: CpuLayout, where: str) -> Resync:
        """Raise InputError if the new layout would take something from a running container.

        The layout is for the same kind of policy. `kinds.reconfigured` also takes the other kind.
        """

    def cpu_room(self, anchor: Anchor, *, full_cores: bool) -> Callable[[int], int]:
        """Return a count of the CPUs in a set that could be given exclusively.

        Sharing containers with a weaker anchor than this one would give way.
        """

    def memory_room(self, nodes: int) -> int:
        """Return the bytes that a Guaranteed container could still have within these nodes."""

    def is_cold(self, placed: CpuAllocation) -> bool:
        """Whether the container's cold start still keeps DRAM from it."""

    def end_cold_start(self, container_id: str) -> "CpuPolicy": ...

    def describe(self) -> Sequence[PoolUse]: ...


def after_exit(policy: CpuPolicy, container_id: str) -> CpuPolicy:
    """Keep an exited container's allocation, unless it could just as well run anywhere."""
    placed = policy.state.placed.get(container_id)
    if placed and is_tied(placed):
        return policy.with_exited(container_id)
    return policy.release([container_id])
