"""The CPU manager's usual pick: whole units first, and the fullest units before emptier ones."""

from collections.abc import Collection, Iterator

from closeknit.admission.cpu.topology import CpuTopology, Units
from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import CpuOption


class Pool:
    """The CPUs left to pick from, and the kubelet's order of units within them."""

    def __init__(self, topology: CpuTopology, cpus: CpuSet) -> None:
        self.topology = topology
        self.left = cpus.bits
        nodes_outside = len(topology.sockets) >= len(topology.nodes)
        levels = (topology.nodes, topology.sockets)
        self.outer, self.inner = levels if nodes_outside else levels[::-1]

    def count(self, cpus: int) -> int:
        return (cpus & self.left).bit_count()

    def in_order(self, units: Units) -> list[int]:
        """Return each unit's CPUs. A unit that lies in two larger ones comes twice."""
        if units is self.outer:
            return self._within(self.left, units)
        if units is self.topology.caches:
            parents = self.topology.nodes
        else:
            parents = self.outer if units is self.inner else self.inner
        return [unit for parent in self.in_order(parents) for unit in self._within(parent, units)]

    def _within(self, parent: int, units: Units) -> list[int]:
        parent &= self.left
        ranked = sorted(
            (self.count(cpus), id_, cpus) for id_, cpus in units.items() if cpus & parent
        )
        return [cpus for _, _, cpus in ranked]


class _Pick(Pool):
    def __init__(self, topology: CpuTopology, cpus: CpuSet, count: int) -> None:
        super().__init__(topology, cpus)
        self.needed = count
        self.taken = 0

    def take(self, cpus: int) -> None:
        self.taken |= cpus
        self.left &= ~cpus
        self.needed -= cpus.bit_count()

    def take_whole(self, units: Units) -> None:
        if not self.needed:
            return
        by_mean = units is self.topology.sockets or units is self.topology.cores
        mean = self.topology.mean_size(units)
        whole = [
            u for u in self.in_order(units) if self.count(u) == (mean if by_mean else u.bit_count())
        ]
        for unit in whole:
            if unit.bit_count() <= self.needed:
                self.take(unit)

    def take_by_cache(self) -> None:
        for cache in self.in_order(self.topology.caches):
            if self.needed >= self.topology.mean_size(self.topology.caches):
                self.take_whole(self.topology.caches)
            if not self.needed:
                return
            threads = self.topology.threads_per_core
            cores = [
                cpus for _, cpus in sorted(self.topology.cores.items()) if cpus & cache & self.left
            ]
            part = sum(cores[: -(-self.needed // threads)]) & self.left
            if self.needed % 2 and threads > 1 and part.bit_count() > self.needed:
                part ^= 1 << part.bit_length() - 1
            if part.bit_count() == self.needed:
                self.take(part)

    def singles(self, units: Units) -> Iterator[int]:
        for cpus in [unit & self.left for unit in self.in_order(units)]:
            yield from CpuSet(cpus)


def pick_packed(
    topology: CpuTopology, cpus: CpuSet, count: int, options: Collection[CpuOption] = ()
) -> CpuSet:
    """`cpus` must hold at least `count`."""
    pick = _Pick(topology, cpus, count)
    pick.take_whole(pick.outer)
    pick.take_whole(pick.inner)
    if CpuOption.BY_UNCORE_CACHE in options:
        pick.take_by_cache()
    across_cores = CpuOption.ACROSS_CORES in options
    if not across_cores:
        pick.take_whole(topology.cores)
    singles = pick.singles(topology.sockets if across_cores else topology.cores)
    while pick.needed and (cpu := next(singles, None)) is not None:
        pick.take(1 << cpu)
    return CpuSet(pick.taken)
