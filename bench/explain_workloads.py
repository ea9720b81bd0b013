"""Seeded, partly used machines of many NUMA nodes, and one pod for each.

Every pod asks for five things: GPUs, NICs, exclusive CPUs, memory and huge pages.
"""

import random
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import KubeletNode
from closeknit.model.pod import CPU, MEMORY, Pod
from tests.support import admission as build
from tests.support.admission import GIB, GPU, HUGE, NIC

PER_NODE = {GPU: 4, NIC: 4, CPU: 16, MEMORY: 48, HUGE: 16}
_UNIT = {MEMORY: GIB, HUGE: GIB}


class Instance(NamedTuple):
    node: KubeletNode
    pod: Pod
    tight: bool  # too few nodes are idle, so the pod fits only if used ones combine well


def equal_widths(nodes: int, seed: int) -> Instance:
    """All five need the same number of nodes, from one to half the machine."""
    rng = random.Random(f"equal {nodes} {seed}")
    width, tight = rng.randint(1, nodes // 2), seed % 2 == 1
    idle = max(0, width - rng.randint(1, 10)) if tight else rng.randint(width, nodes * 3 // 4)
    node = _partly_used(rng, nodes, "restricted", idle)
    return Instance(node, _pod(rng, dict.fromkeys(PER_NODE, width)), tight)


def mixed_widths(nodes: int, seed: int) -> Instance:
    """Each needs a number of its own, so the winning hint is hardly ever a preferred one."""
    rng = random.Random(f"mixed {nodes} {seed}")
    node = _partly_used(rng, nodes, "best-effort", idle=rng.randint(0, nodes // 2))
    return Instance(node, _pod(rng, {name: rng.randint(1, nodes // 2) for name in PER_NODE}), False)


def _pod(rng: random.Random, widths: Mapping[str, int]) -> Pod:
    amounts = {
        name: (each * (widths[name] - 1) + rng.randint(1, each)) * _UNIT.get(name, 1)
        for name, each in PER_NODE.items()
    }
    return build.pod(build.container(amounts))


def _partly_used(rng: random.Random, nodes: int, policy: str, idle: int) -> KubeletNode:
    """Each node that is not idle has one pod, which holds a little of one or two things."""
    gib, huge_gib = PER_NODE[MEMORY] + PER_NODE[HUGE], PER_NODE[HUGE]
    machine = build.machine(
        nodes, cores=PER_NODE[CPU] // 2, per_socket=2, gib=gib, huge_gib=huge_gib
    )
    plugged = {
        name: build.devices("device", *sorted([*range(nodes)] * PER_NODE[name]))
        for name in (GPU, NIC)
    }
    node = build.kubelet_node(machine, policy, devices=plugged, static_memory=True)
    for id_ in rng.sample(range(nodes), nodes - idle):
        # Memory is the rarest, since any of it bars the node from every wider mask.
        used = dict.fromkeys(
            rng.choices([GPU, NIC, CPU, MEMORY], [3, 3, 4, 1], k=rng.randint(1, 2))
        )
        node = _with_a_pod(rng, node, id_, used)
    return node


def _with_a_pod(
    rng: random.Random, node: KubeletNode, id_: int, used: Iterable[str]
) -> KubeletNode:
    amounts = {name: rng.randint(1, max(2, PER_NODE[name] // 3)) for name in used}
    cpus = list(node.machine.numa_nodes[id_].cpus - node.settings.reserved_cpus)
    held = {
        name: [device.id for device in every if id_ in (device.numa or ())][: amounts.get(name, 0)]
        for name, every in node.devices.items()
    }
    return build.occupied(
        node,
        f"on-{id_}",
        cpus=CpuSet.of(cpus[: amounts.get(CPU, 0)]),
        devices=held,
        memory=dict.fromkeys(_UNIT, amounts[MEMORY] * GIB) if MEMORY in amounts else None,
        memory_numa=[id_],
    )
