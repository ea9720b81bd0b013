"""The machine as the CPU manager sees it, through cAdvisor."""

from collections import defaultdict
from typing import TypeAlias

from closeknit.model.idset import CpuSet
from closeknit.model.machine import Machine

Units: TypeAlias = dict[int, int]  # id -> the bits of its CPUs


class CpuTopology:
    def __init__(self, machine: Machine) -> None:
        self.nodes: Units = {numa.id: numa.cpus.bits for numa in machine.numa_nodes if numa.cpus}
        self.cpus = CpuSet.union(numa.cpus for numa in machine.numa_nodes)
        known = self.cpus.bits
        self.sockets: Units = {
            p.id: p.cpus.bits & known for p in machine.packages if p.cpus & self.cpus
        }
        self.cores: Units = {c.cpus.first: c.cpus.bits for c in machine.cores if c.cpus & self.cpus}
        self.caches = self._uncore_caches(machine)

    def _uncore_caches(self, machine: Machine) -> Units:
        """An L3 as large as its NUMA node is the node's, and its CPUs get their socket's id."""
        caches: Units = defaultdict(int)
        left = self.cpus.bits
        for number, cache in enumerate(machine.l3_caches):
            for cpus in self.nodes.values():
                if cpus & cache.cpus.bits and cpus.bit_count() != len(cache.cpus):
                    caches[number if cache.id is None else cache.id] |= cpus & cache.cpus.bits
                    left &= ~(cpus & cache.cpus.bits)
        for socket, cpus in self.sockets.items():
            if cpus & left:
                caches[socket] |= cpus & left
        return dict(caches)

    def mean_size(self, units: Units) -> int:
        """The kubelet goes by this even where cores differ in their threads."""
        return len(self.cpus) // len(units)

    @property
    def threads_per_core(self) -> int:
        return self.mean_size(self.cores)
