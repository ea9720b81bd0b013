"""The resource closeknit/cpus: a token for each CPU that could still be given exclusively.

The kubelet takes a token for a device on a NUMA node, so its Topology Manager chooses a
container's other devices where there are CPUs for it. A token names no particular CPU.

The scheduler subtracts pods' requests from the healthy devices. So the healthy tokens are those
that pods hold, and one more for each free CPU.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import count, filterfalse, islice, zip_longest

from closeknit.allocator.locality import gpu_sites
from closeknit.allocator.promises import hold_tokens, settle, unbacked_tokens
from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.demand import Anchor, card_users
from closeknit.model.devices import PreferredRequest
from closeknit.model.kubelet import KnownDevice, Owner
from closeknit.model.tokens import (
    HeldTokens,
    by_numa_node,
    in_order,
    token_id,
    token_list,
    token_place,
)


def offered_cpus(node: NodeState, also_held: Iterable[str] = ()) -> tuple[KnownDevice, ...]:
    """Answer ListAndWatch. A policy that pins no CPUs offers only what pods still hold."""
    held = set(also_held).union(*(one.ids for one in node.tokens.values()))
    healthy = set(held)
    # Tokens can outnumber a node's CPUs, if their holders run elsewhere.
    for numa, free in free_cpus(node).items():
        unused = filterfalse(held.__contains__, map(partial(token_id, numa), count()))
        healthy.update(islice(unused, free))
    return token_list(node.cpus.layout.machine if node.aligns else None, healthy)


def free_cpus(
    node: NodeState, *, for_claims: bool = False, full_cores: bool = False
) -> dict[int, int]:
    """Count by NUMA node the CPUs that can be given exclusively, and are not promised.

    Requests for shared CPUs that could run anywhere are taken from the nodes without a free GPU.
    A node with a free GPU keeps all that it could give, or the kubelet would pass its GPU over.
    The sum may then be too high, but a pod's request for `cpu` is held to the true sum.
    Nothing else holds claims to it, so `for_claims` the sum is exact, and leaves a CPU to share.

    Isolated CPUs do not count, since few containers may have them.
    """
    if not node.aligns:
        return {}
    node = settle(node)
    layout = node.cpus.layout
    full_cores |= layout.settings.full_cores_only
    cpus = {numa.id: numa.cpus.bits for numa in layout.machine.numa_nodes if numa.cpus}
    owed = by_numa_node(unbacked_tokens(node))
    # Containers that share CPUs move away from a NUMA node, unless they have devices there.
    room = node.cpu_policy.cpu_room(Anchor.DRAWN, full_cores=full_cores)
    threads = layout.core_step if full_cores else 1

    def available(bits: int, debt: int) -> int:
        return max(room(bits) - debt, 0) // threads * threads

    free = {numa: available(bits, owed[numa]) for numa, bits in cpus.items()}
    order: list[int] | None = None
    for pool in layout.pools:
        if not (inside := [numa for numa in cpus if not cpus[numa] & ~pool.cpus]):
            continue
        debt = sum(owed[numa] for numa in inside) if pool.parent else owed.total()
        most = available(pool.cpus, debt)
        if for_claims and not (pool.parent or layout.kept):
            most = min(most, max(node.cpus.free.bit_count() - debt - 1, 0) // threads * threads)
        if (excess := sum(free[numa] for numa in inside) - most) > 0:
            if order is None:
                order = _without_free_gpus(node, cpus, free)
                order += sorted(cpus.keys() - order, key=free.__getitem__) if for_claims else ()
            for numa in filter(inside.__contains__, order):
                cut = min(free[numa], excess)
                free[numa], excess = free[numa] - cut, excess - cut
            free |= {numa: min(free[numa], most) for numa in inside}
    return free


def _without_free_gpus(
    node: NodeState, cpus: Mapping[int, int], free: Mapping[int, int]
) -> list[int]:
    """List the NUMA nodes where shared CPUs are in use first, and the largest free block last."""
    state, sites = node.cpus, gpu_sites(node)
    whole = state.layout.settings.full_cores_only
    unmoved = node.cpu_policy.cpu_room(Anchor.LOOSE, full_cores=whole)
    users = card_users(state.placed.values(), {site.card for site in sites})
    beside_free = [site.cpus for site in sites if users[site.card] < site.shares]
    others = (numa for numa in cpus if not any(cpus[numa] & near for near in beside_free))
    return sorted(others, key=lambda numa: (min(unmoved(cpus[numa]) - free[numa], 0), free[numa]))


def prefer_cpus(node: NodeState, offer: PreferredRequest) -> list[str]:
    """Answer GetPreferredAllocation: take tokens evenly from as few NUMA nodes as will do.

    An offer that leaves out some node shows the Topology Manager's hint. The container's devices
    are then on all the nodes of the offer, and so the tokens are too.
    """
    chosen, left = list(offer.must_include), defaultdict(list)
    for id_ in in_order(set(offer.available).difference(chosen)):
        if place := token_place(id_):
            left[place[0]].append(id_)
    missing, reused = offer.size - len(chosen), by_numa_node(chosen)
    is_hint = any(n and numa not in {*left, *reused} for numa, n in free_cpus(node).items())
    nodes = sorted(left) if is_hint else _fewest_nodes(node, left, reused, missing)
    in_turn = (id_ for row in zip_longest(*(left[numa] for numa in nodes)) for id_ in row if id_)
    return chosen + list(islice(in_turn, max(missing, 0)))


def _fewest_nodes(
    node: NodeState, left: Mapping[int, list[str]], start: Collection[int], missing: int
) -> list[int]:
    """Take the node with most tokens, and then the nearest ones."""
    numa_nodes = node.cpus.layout.machine.numa_nodes if node.policy else ()
    distances = {numa.id: numa.distances for numa in numa_nodes}
    nodes: list[int] = []

    def rank(numa: int) -> tuple[int, int, int]:
        steps = (distances.get(numa, {}).get(other, 0) for other in (*start, *nodes))
        return min(steps, default=0), -len(left[numa]), numa

    while missing > 0 and (others := left.keys() - nodes):
        nodes.append(min(others, key=rank))
        missing -= len(left[nodes[-1]])
    return nodes


def allocate_cpus(
    node: NodeState, owner: Owner, ids: Collection[str], pod: str = "", *, is_init: bool = False
) -> NodeState:
    """Answer Allocate: record one container's tokens, and promise it their CPUs."""
    held = HeldTokens(frozenset(ids), pod, is_init=is_init)
    return hold_tokens(node, {**node.tokens, owner: held})
