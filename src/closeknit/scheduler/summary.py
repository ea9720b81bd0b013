"""The few sums of a node's state that decide most pods. Lists follow `NodeClass.numa`."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from closeknit.allocator.arrival import State
from closeknit.allocator.gpu_shares import held_devices
from closeknit.cpupolicy import zones
from closeknit.cpupolicy.container import Sharing
from closeknit.cpupolicy.demand import Anchor, anchor_of
from closeknit.cpupolicy.memory_map import ORDINARY
from closeknit.cpupolicy.topology_aware.policy import TopologyAware
from closeknit.cpupolicy.topology_aware.state import PoolState
from closeknit.gpu.fractions.allocation import Available, available_on
from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import Assignments, Owner
from closeknit.model.pod import Amounts
from closeknit.scheduler.node_class import NodeClass

_EVERYONE = Owner("", "")


class Card(Struct, frozen=True, gc=False):
    place: int | None  # its NUMA node's position
    free_ids: int
    room: Available


class NumaSums(Struct, frozen=True, gc=False):
    free: int
    in_idle_cores: int
    bytes_left: int  # before a zone that holds this node is full


class PoolSums(Struct, frozen=True, gc=False):
    free: int  # CPUs that are not exclusive
    in_idle_cores: int
    millicores: int  # requested of the free CPUs
    is_shared: bool
    has_isolated: bool
    has_fixed: bool  # a container shares CPUs, and cannot be moved
    bytes_left: Mapping[int, int]  # by page size
    near: tuple[NumaSums, ...]


class Summary(Struct, frozen=True, gc=False):
    assignments: Sequence[Assignments]  # without owners; the other fields describe the first
    cpus: tuple[int, ...]  # the CPUs that could become exclusive
    full_core_cpus: int  # as full-pcpus-only counts them
    devices: Mapping[str, tuple[int, ...]]  # free; the last entry is for those on no single node
    memory: tuple[Amounts, ...] | None  # free; None while some nodes serve as a group
    cards: Mapping[str, tuple[Card, ...]]
    pools: PoolSums | None  # None without the topology-aware policy
    is_guess: bool  # a pod that the report lacks may be anywhere, so `pools.near` may be wrong


def summary_of(node_class: NodeClass, state: State) -> Summary:
    assignments = [_anonymous(one) for one in state.assignments]
    setup, first = node_class.kubelet, assignments[0] if assignments else _anonymous(Assignments())
    held, policy = first.devices[_EVERYONE], state.node.policy
    pools = policy.state if isinstance(policy, TopologyAware) else None
    cpus, full_core_cpus, memory = [0] * len(node_class.numa), 0, None
    if setup.settings.static_cpus:
        free, full_core_cpus = setup.free_cpus(first), setup.count_for_full_cores(first)
        cpus = [len(numa.cpus & free) for numa in node_class.numa]
    elif pools:
        cpus = [_spare(pools, numa.cpus.bits) for numa in node_class.numa]
    elif policy:
        room = policy.cpu_room(Anchor.DRAWN, full_cores=False)
        cpus = [room(numa.cpus.bits) for numa in node_class.numa]
    if setup.settings.static_memory:
        account = setup.memory_account(first)
        if all(len(one.group) == 1 for one in account.values() if one.assignments):
            memory = tuple(account[numa.id].free for numa in node_class.numa)
    return Summary(
        assignments,
        tuple(cpus),
        full_core_cpus,
        {
            name: _free_devices(node_class, name, held.get(name, frozenset()))
            for name in node_class.places
        },
        memory,
        _cards(node_class, state, held),
        _sums(node_class, pools) if pools else None,
        bool(state.guessed),
    )


def _anonymous(assignments: Assignments) -> Assignments:
    """Drop the owners, which saves memory and changes nothing for a new pod."""
    return Assignments(
        devices={_EVERYONE: held_devices(assignments)},
        cpus={_EVERYONE: CpuSet.union(assignments.cpus.values())},
        node_memory=assignments.node_memory,
    )


def _spare(pools: PoolState, cpus: int) -> int:
    """Count the CPUs that could become exclusive, if containers without devices move away."""
    pool = pools.layout.root.smallest_around(cpus)
    return max(min(pools.spare(pool, Anchor.DRAWN), (pools.free & cpus).bit_count()), 0)


def _free_devices(node_class: NodeClass, resource: str, held: frozenset[str]) -> tuple[int, ...]:
    counts, places = [0] * (len(node_class.numa) + 1), node_class.places[resource]
    for id_, device in node_class.kubelet.devices[resource].items():
        if device.healthy and id_ not in held:
            place = places[id_]
            counts[-1 if place is None else place] += 1
    return tuple(counts)


def _cards(
    node_class: NodeClass, state: State, held: Mapping[str, frozenset[str]]
) -> dict[str, tuple[Card, ...]]:
    inventory, cards = node_class.inventory, {}
    allocations = state.node.devices.values()
    left = available_on(inventory.gpus, state.node.gpu_allocations)
    for name, resource in inventory.resources.items():
        busy = {id_ for one in allocations if one.key.resource == name for id_ in one.ids}
        free = resource.ids - busy - held.get(name, frozenset())
        if known := node_class.kubelet.devices.get(name):
            free = frozenset(id_ for id_ in free if id_ in known and known[id_].healthy)
        cards[name] = tuple(
            Card(
                node_class.position.get(device.numa.first),
                len(free.intersection(device.ids)),
                left[inventory.by_card[device.name].key],
            )
            for device in resource.devices
        )
    return cards


def _sums(node_class: NodeClass, pools: PoolState) -> PoolSums:
    layout, memory, free = pools.layout, pools.layout.memory, pools.free.bit_count()
    sharers = [one for one in pools.placed.values() if one.placement.sharing is Sharing.POOL]
    used = {ORDINARY: pools.guaranteed_bytes}
    for (_, page_size), size in pools.zones.items():
        if page_size != ORDINARY:
            used[page_size] = used.get(page_size, 0) + size
    idle = layout.whole_cores(pools.free)
    return PoolSums(
        free,
        idle.bit_count(),
        pools.requested(layout.root),
        bool(sharers),
        bool(layout.isolated.bits & ~pools.taken),
        any(anchor_of(one.container) is Anchor.FIXED for one in sharers),
        {
            page_size: memory.capacity(memory.everything, page_size) - used.get(page_size, 0)
            for page_size in (ORDINARY, *memory.page_sizes)
        },
        tuple(
            NumaSums(
                (pools.free & numa.cpus.bits).bit_count(),
                (idle & numa.cpus.bits).bit_count(),
                _bytes_left(pools, 1 << numa.id),
            )
            for numa in node_class.numa
        ),
    )


def _bytes_left(pools: PoolState, node: int) -> int:
    rooms = zones.room_around(pools, node, ORDINARY)
    return min((left for _, left in rooms), default=0)
