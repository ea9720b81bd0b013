"""Seeded nodes and pods, small enough for the brute force. Each family stresses one thing."""

import random

from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import CpuOption
from closeknit.model.pod import CPU, MEMORY
from tests.support.admission import (
    GIB,
    GPU,
    HUGE,
    MIB,
    NIC,
    container,
    devices,
    kubelet_node,
    machine,
    memory_accounts,
    occupied,
    pod,
)

POLICIES = ("none", "best-effort", "restricted", "single-numa-node")


def instance(family, seed):
    """Return a node and the pods to admit in turn."""
    return FAMILIES[family](random.Random(f"{family} {seed}"))


def ordinary(rng):
    """A little of everything, in one or two pods."""
    node = _node(rng, rng.randint(1, 4), rng.choice(POLICIES), uneven=rng.random() < 0.5)
    return node, _pods(rng, node, rng.randint(1, 2), containers=3, share=0.3)


def uneven(rng):
    """Large requests on unlike nodes: the winner is a bare intersection, or nothing."""
    policy = rng.choice(["best-effort"] * 4 + ["restricted"])
    node = _node(rng, rng.randint(3, 6), policy, uneven=True, static_memory=rng.random() < 0.8)
    return node, _pods(rng, node, 1, containers=1, share=0.9)


def equal_widths(rng):
    """Every resource wants the same number of partly used nodes, so a wide hint is preferred."""
    count, policy = rng.randint(3, 6), rng.choice(["restricted", "restricted", "best-effort"])
    ids = _ids(rng, count)
    shape = machine(
        ids, cores=2, per_socket=rng.choice([1, 2]), gib=8, huge_gib=4, distance=_distance(rng, ids)
    )
    plugged = {GPU: devices("gpu", *ids, *ids), NIC: devices("nic", *ids)}
    node = _in_use(rng, _configured(rng, shape, policy, plugged), 0.15)
    width = rng.randint(1, count - 1)
    per_node = {CPU: (4, 1), GPU: (2, 1), NIC: (1, 1), MEMORY: (4, GIB), HUGE: (4, GIB)}
    amounts = {
        name: (each * (width - 1) + rng.randint(1, each)) * unit
        for name, (each, unit) in per_node.items()
        if name == MEMORY or rng.random() < 0.7
    }
    return node, [pod(container(amounts))]


def tight_memory(rng):
    """Pods that fill the memory, and so make, join and break groups."""
    policy, uneven = rng.choice([*POLICIES, "best-effort"]), rng.random() < 0.7
    node = _node(rng, rng.randint(2, 4), policy, uneven=uneven, static_memory=True)
    shares = {MEMORY: 0.45, HUGE: 0.45, GPU: 0.1, NIC: 0}
    return node, _pods(rng, node, rng.randint(2, 4), containers=3, share=0.15, shares=shares)


def arbitrary_picks(rng):
    """Small requests for scattered devices: an earlier pick decides what is left for the next."""
    ids = _ids(rng, rng.randint(2, 3))
    homes = [rng.sample(ids, rng.choice([1, 1, 2])) for _ in range(rng.randint(3, 6))]
    plugged = {GPU: devices("gpu", *homes), NIC: devices("nic", *ids)}
    policy = rng.choice([*POLICIES, "restricted", "single-numa-node"])
    node = _configured(rng, machine(ids, cores=2, huge_gib=4), policy, plugged)
    shares = {GPU: 0.4, NIC: 0.1}
    return node, _pods(rng, node, rng.randint(1, 3), containers=3, share=0.2, shares=shares)


FAMILIES = {f.__name__: f for f in (ordinary, uneven, equal_widths, tight_memory, arbitrary_picks)}


def _ids(rng, count):
    return sorted(rng.sample(range(64), count)) if rng.random() < 0.3 else list(range(count))


def _distance(rng, ids):
    table = {(a, b): 10 if a == b else rng.choice([11, 12, 20, 32]) for a in ids for b in ids}
    symmetric = rng.random() < 0.7
    return lambda a, b: table[min(a, b), max(a, b)] if symmetric else table[a, b]


def _node(rng, count, policy, *, uneven, **settings):
    ids = _ids(rng, count)

    def per_node(*choices):
        return (
            {id_: rng.choice(choices) for id_ in ids} if uneven else dict.fromkeys(ids, choices[0])
        )

    huge, plain = per_node(2, 0, 1, 4), per_node(4, 1, 2, 8)
    shape = machine(
        ids,
        cores=per_node(3, 0, 1, 2, 5) | {rng.choice(ids): 3},
        threads=rng.choice([1, 2]),
        per_socket=rng.choice([1, 2, 3]),
        gib={id_: plain[id_] + huge[id_] for id_ in ids},
        huge_gib=huge,
        distance=_distance(rng, ids),
    )
    plugged = {GPU: _scattered(rng, "gpu", ids, 7), NIC: _scattered(rng, "nic", ids, 4)}
    node = _configured(rng, shape, policy, plugged, **settings)
    return _in_use(rng, node, rng.choice([0, 0.15, 0.3]))


def _scattered(rng, prefix, ids, most):
    odd = rng.choice([0, 0, 0, 0.3, 0.3, 1])
    homes = [
        rng.choice([None, [], rng.sample(ids, min(2, len(ids))), rng.sample(ids, min(3, len(ids)))])
        if rng.random() < odd
        else rng.choice(ids)
        for _ in range(rng.randint(1, most))
    ]
    return devices(prefix, *homes, unhealthy=[n for n in range(most) if rng.random() < 0.08])


def _configured(rng, shape, policy, plugged, **settings):
    options = {CpuOption.FULL_CORES} if rng.random() < 0.1 else set()
    if policy != "single-numa-node" and rng.random() < 0.25:
        options.add(CpuOption.BY_SOCKET)
    drawn = {
        "prefer_closest": rng.random() < 0.4,
        "hints_on_device_nodes": rng.random() < 0.4,
        "static_cpus": rng.random() < 0.85,
        "cpu_options": frozenset(options),
        "reserved_cpus": CpuSet.of(rng.sample(list(shape.cpus), rng.randint(1, 2))),
        "static_memory": rng.random() < 0.6,
        "reserved_memory": {rng.choice(shape.numa_nodes).id: {MEMORY: 256 * MIB}},
    }
    scope = rng.choice(["container", "container", "pod"])
    return kubelet_node(shape, policy, scope, devices=plugged, **drawn | settings)


def _in_use(rng, node, share):
    def some(items):
        return [item for item in items if rng.random() < share]

    settings = node.settings
    cpus = some(node.machine.cpus - settings.reserved_cpus) if settings.static_cpus else ()
    held = {name: [device.id for device in some(all_)] for name, all_ in node.devices.items()}
    node = occupied(node, "holder", cpus=CpuSet.of(cpus), devices=held)
    accounts = memory_accounts(node)
    ids = rng.sample(list(accounts), len(accounts)) if settings.static_memory else []
    while ids:
        width = rng.choice([1, 1, 2, 3])
        group, ids = ids[:width], ids[width:]
        if rng.random() < share:
            room = {t: sum(accounts[n].free[t] for n in group) for t in (MEMORY, HUGE)}
            sizes = {HUGE: rng.randint(0, room[HUGE] // GIB) * GIB, MEMORY: room[MEMORY] // 4}
            sizes = {name: size for name, size in sizes.items() if size}
            node = occupied(node, f"group-{group[0]}", memory=sizes, memory_numa=group)
    return node


def _pods(rng, node, count, *, containers, share, shares=None):
    """A container asks for up to `share` of the machine's total of a resource."""
    accounts = memory_accounts(node).values()
    totals = {name: len(every) for name, every in node.devices.items()}
    totals[CPU] = len(node.machine.cpus)
    units = {MEMORY: GIB // 4, HUGE: GIB}
    totals |= {t: sum(a.allocatable[t] for a in accounts) // unit for t, unit in units.items()}
    chances = {CPU: 0.7, MEMORY: 0.9, HUGE: 0.5, GPU: 0.7, NIC: 0.4}

    def amounts():
        drawn = {}
        for name, total in totals.items():
            part = (shares or {}).get(name, share)
            if part and rng.random() < chances[name]:
                amount = rng.randint(1, max(1, round(total * part))) * units.get(name, 1)
                drawn[name] = 0 if name != MEMORY and rng.random() < 0.03 else amount
        return drawn

    def roles():
        early = rng.choices(["init", "init", "sidecar", "app"], k=rng.randrange(containers))
        return [*sorted(early, key=lambda role: role == "app"), "app"]

    return [
        pod(*(container(amounts(), role) for role in roles()), name=f"pod{n}") for n in range(count)
    ]
