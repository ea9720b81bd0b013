"""The machine's memory: which nodes lie near which CPUs, and their capacity.

A zone is a set of NUMA nodes, as a plain integer. Amounts are by page size, with 0 for ordinary
memory.
"""

from collections.abc import Collection
from functools import lru_cache

from closeknit.model.idset import NodeSet
from closeknit.model.machine import Machine, MemoryKind, NumaNode

ORDINARY = 0
KINDS = (MemoryKind.DRAM, MemoryKind.PMEM, MemoryKind.HBM)  # in the order of spilling over
_UNKNOWN_SIZE = 1 << 56  # a node whose size is not shown is never taken to be full
_UNKNOWN_DISTANCE = 255
_ZONES_REMEMBERED = 4096


class MemoryMap:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._nodes = {node.id: node for node in machine.numa_nodes}
        self.of_kind = dict.fromkeys(KINDS, 0)
        for node in machine.numa_nodes:
            # CXL serves as PMEM does, as the slow tier. A GPU's memory is in no zone.
            kind = MemoryKind.PMEM if node.memory_kind is MemoryKind.CXL else node.memory_kind
            if kind in self.of_kind:
                self.of_kind[kind] |= 1 << node.id
        self.everything = sum(self.of_kind.values())
        self.kinds = frozenset(self.kinds_in(self.everything))
        self._by_gpu: dict[str | None, int] = {}  # by PCI address, or None if that is unknown
        for node in machine.numa_nodes:
            if node.memory_kind is MemoryKind.GPU and node.memory_bytes != 0:
                self._by_gpu[node.gpu] = self._by_gpu.get(node.gpu, 0) | 1 << node.id
        self.of_all_gpus = sum(self._by_gpu.values())
        self.unpinned = NodeSet(self.everything | self.of_all_gpus)  # what no cpuset confines
        self.with_cpus = NodeSet.of(machine.nodes_with_cpus).bits
        self.movable_only = NodeSet.of(n.id for n in machine.numa_nodes if n.movable_only).bits
        self.page_sizes = {size for node in machine.numa_nodes for size in node.huge_pages}
        paged = NodeSet.of(node.id for node in machine.numa_nodes if any(node.huge_pages.values()))
        self.with_pages = paged.bits & self.everything
        self.total_bytes = sum(node.memory_bytes or 0 for node in machine.numa_nodes)
        self._served_by = {n: (machine.cpus_near(n) or machine.cpus).bits for n in self._nodes}
        self.capacity = lru_cache(_ZONES_REMEMBERED)(self._capacity)
        self.near = lru_cache(_ZONES_REMEMBERED)(self._near)
        self.home = lru_cache(_ZONES_REMEMBERED)(self._home)
        self.of_same_kinds = lru_cache(_ZONES_REMEMBERED)(self._of_same_kinds)
        self.wider = lru_cache(_ZONES_REMEMBERED)(self._wider)

    def of_kinds(self, kinds: Collection[MemoryKind]) -> int:
        return sum(self.of_kind[kind] for kind in kinds)

    def of_gpus(self, names: Collection[str]) -> int:
        """Return the nodes that are the memory of these GPUs, without which CUDA fails.

        Nodes of an unknown owner go with every GPU that is not known to have other nodes.
        """
        zone = 0
        for name in names if self._by_gpu else ():
            own = sum(self._by_gpu.get(one.address, 0) for one in self._machine.find_devices(name))
            zone |= own or self._by_gpu.get(None, 0)
        return zone

    def all_for(self, gpus: Collection[str]) -> NodeSet:
        """Return every node that a container with these GPUs may have."""
        return NodeSet(self.everything | self.of_gpus(gpus))

    def kinds_in(self, zone: int) -> list[MemoryKind]:
        return [kind for kind in KINDS if self.of_kind[kind] & zone]

    def _of_same_kinds(self, zone: int) -> int:
        return self.of_kinds(self.kinds_in(zone))

    def _near(self, cpus: int) -> int:
        """Return the nodes of these CPUs, and the CPU-less nodes that are nearest to them."""
        return NodeSet.of(node for node, served in self._served_by.items() if served & cpus).bits

    def beyond(self, zone: int, cpus: int) -> int:
        """Return the zone's nodes that have CPUs, but none of these CPUs."""
        return zone & self.with_cpus & ~self.near(cpus)

    def cpus_near(self, node: int | None) -> int:
        """Return `Machine.cpus_near` from a table, or 0 if the machine has no such node."""
        return 0 if node is None else self._served_by.get(node, 0)

    def _nearest(self, zone: int, candidates: int) -> int:
        def distance(node: int) -> int:
            rows = (self._nodes[inside].distances for inside in NodeSet(zone))
            return min((row.get(node, _UNKNOWN_DISTANCE) for row in rows), default=0)

        distances = {node: distance(node) for node in NodeSet(candidates)}
        least = min(distances.values(), default=0)
        return NodeSet.of(node for node, far in distances.items() if far == least).bits

    def _home(self, near: int, kinds: frozenset[MemoryKind]) -> int:
        """Return the first zone to try: each kind's nodes in `near`, or else its nearest nodes."""
        origin, zone = near & self.with_cpus or near, 0
        for kind in kinds:
            zone |= self.of_kind[kind] & near or self._nearest(origin, self.of_kind[kind])
        if not zone & ~self.movable_only:  # the kernel needs somewhere to put its own pages
            zone |= self._nearest(zone or origin, self.everything & ~self.movable_only)
        return zone

    def _wider(self, zone: int) -> int:
        """Add the nearest nodes of the zone's kinds, or else of another kind, if any are left."""
        outside = self.everything & ~zone
        for kinds in (self.kinds_in(zone), *([kind] for kind in KINDS)):
            if more := sum(self._nearest(zone, self.of_kind[kind] & outside) for kind in kinds):
                return zone | more
        return zone

    def _capacity(self, zone: int, page_size: int) -> int:
        return sum(_bytes_of(self._nodes[node], page_size) for node in NodeSet(zone))


def _bytes_of(node: NumaNode, page_size: int) -> int:
    if page_size != ORDINARY:
        return page_size * node.huge_pages.get(page_size, 0)
    if node.memory_bytes is None:
        return _UNKNOWN_SIZE
    return node.memory_bytes - sum(size * pages for size, pages in node.huge_pages.items())
