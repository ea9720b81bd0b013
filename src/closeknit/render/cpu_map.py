"""Who has which CPU: a row for each NUMA node, a group for each core, a sign for each thread."""

from collections.abc import Iterator
from itertools import cycle
from string import ascii_letters

from closeknit.model.idset import CpuSet
from closeknit.placement.ledger import Ledger
from closeknit.render.plain import WIDTH, paragraph, styled

_COLOURS = (32, 36, 33, 35, 34, 31)


def cpu_map(ledger: Ledger) -> Iterator[str]:
    policy = ledger.policy
    owners = [placed for placed in ledger.placed.values() if placed.placement.exclusive]
    meanings = [
        (".", "shared", CpuSet(ledger.free)),
        ("#", "reserved", policy.reserved),
        ("_", "isolated and free", policy.isolated - CpuSet(ledger.taken)),
        ("-", "held idle", CpuSet.union(placed.placement.idle for placed in owners)),
        ("!", "not available", policy.machine.cpus - policy.allowed),
    ]
    signs = {cpu: sign for sign, _, cpus in meanings for cpu in cpus}
    legend = [f"{sign} {meaning}" for sign, meaning, cpus in meanings if cpus]
    for placed, letter, colour in zip(owners, cycle(ascii_letters), cycle(_COLOURS)):
        signs |= dict.fromkeys(placed.placement.exclusive, styled(letter, colour))
        legend.append(f"{letter} {placed.workload.pod_name}/{placed.workload.name}")

    rows = {f"node {node.id}": node.cpus for node in policy.machine.numa_nodes}
    rows["no node"] = policy.machine.cpus - CpuSet.union(rows.values())
    lead = max(len(name) for name, cpus in rows.items() if cpus)
    for name, cpus in rows.items():
        cores = [core.cpus for core in policy.machine.cores if core.cpus & cpus]
        per_line = (WIDTH - lead - 4) // (max(map(len, cores), default=0) + 1) // 8 * 8
        for start in range(0, len(cores), per_line):
            groups = (
                "".join(signs[cpu] for cpu in core) for core in cores[start : start + per_line]
            )
            yield f"  {'' if start else name:{lead}}  {' '.join(groups)}"
    yield from paragraph(", ".join(legend))
