"""Chooses the way of picking CPUs that the policy's options ask for."""

from collections.abc import Collection

from closeknit.admission.cpu.distributed import pick_distributed
from closeknit.admission.cpu.packed import pick_packed
from closeknit.admission.cpu.topology import CpuTopology
from closeknit.admission.search.budget import Budget
from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import CpuOption


def pick_cpus(
    topology: CpuTopology, pool: CpuSet, count: int, options: Collection[CpuOption], budget: Budget
) -> CpuSet:
    if CpuOption.ACROSS_NUMA not in options:
        return pick_packed(topology, pool, count, options)
    group = topology.threads_per_core if CpuOption.FULL_CORES in options else 1
    return pick_distributed(topology, pool, count, group, budget)
