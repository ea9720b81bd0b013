"""Chooses a container's GPUs and its CPUs together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from posixpath import basename

from msgspec.structs import replace

from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.container import Container, DeviceHint, HintKind
from closeknit.cpupolicy.demand import GpuSite
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.locality import is_local
from closeknit.cpupolicy.policy import CpuPolicy
from closeknit.cpupolicy.reasons import ABOUT_CLASS
from closeknit.cpupolicy.requests import container_of_spec
from closeknit.gpu.fractions.allocation import reusing_containers
from closeknit.gpu.inventory import DeviceRequest, Inventory, card_of
from closeknit.model.devices import Chooser, DeviceType, PreferredRequest
from closeknit.model.errors import NotPlacedError
from closeknit.model.gpu import Gpu
from closeknit.model.idset import CpuSet
from closeknit.model.pod import CPU, ContainerSpec, Pod

_Pick = tuple[set[str], list[str]]  # a group of IDs that lie together, and the choice among them

_BEST_SCORE = (0, False, 0, 0)


def gpu_hint_cpus(layout: CpuLayout, gpu: Gpu) -> CpuSet:
    """Return the CPUs near a GPU, or none if every CPU is as near as any other."""
    cpus = CpuSet(layout.memory.cpus_near(gpu.numa_node))
    return cpus if cpus != layout.machine.cpus else CpuSet()


def sites_to_avoid(node: NodeState, container: Container) -> tuple[GpuSite, ...]:
    """A container without a GPU should leave the CPUs near GPUs to others."""
    return () if container.gpus else gpu_sites(node)


def gpu_sites(node: NodeState) -> tuple[GpuSite, ...]:
    """Return the healthy GPUs that are nearer to some CPUs than to others."""
    layout, by_card = node.cpus.layout, node.inventory.by_card
    own = node.inventory.usable_shares.items() if node.joint else ()
    sites = {}
    for gpu, shares in node.plugin_devices.gpus:  # in bits, since this runs for every container
        near = reduce(or_, map(layout.memory.cpus_near, gpu.numa))
        sites[gpu.name] = GpuSite(gpu.name, near, shares)
    for card, shares in own:
        sites[card] = GpuSite(card, layout.memory.cpus_near(by_card[card].numa_node), shares)
    everywhere = layout.machine.cpus.bits
    return tuple(site for site in sites.values() if site.cpus not in (0, everywhere))


def future_container(node: NodeState, pod: Pod, spec: ContainerSpec) -> Container:
    """Return a container that the kubelet is admitting, with the GPUs that it has so far."""
    for held in node.reservations.values():
        if (held.pod_uid, held.name) == (pod.uid, spec.name):
            return held
    return container_of_spec(node.cpus.layout, pod, spec)


def with_gpus(layout: CpuLayout, container: Container, gpus: Iterable[Gpu]) -> Container:
    """Return the container as the runtime will show it, once it has these GPUs too."""
    new = {gpu.card: gpu for gpu in gpus if gpu.card and gpu.card not in container.gpus}
    preferences = container.preferences
    hints = (
        DeviceHint(HintKind.DEVICE, source, cpus, card, DeviceType.GPU)
        for card, gpu in (new.items() if HintKind.DEVICE in preferences.hint_kinds else ())
        if (cpus := gpu_hint_cpus(layout, gpu))
        and (source := next(filter(preferences.allows_hint, gpu.nodes), None))
    )
    return replace(container, gpus=(*container.gpus, *new), hints=(*container.hints, *hints))


def largest_user(node: NodeState, request: DeviceRequest) -> Container:
    """Of the containers that will have these GPUs in turn, return the one with the most CPU."""
    pod, first = request.pod, request.container
    users = (first, *reusing_containers(pod, first, request.resource))
    return future_container(node, pod, max(reversed(users), key=lambda c: c.requests.get(CPU, 0)))


def choose_gpus(
    node: NodeState, container: Container | None, offer: PreferredRequest, choose: Chooser
) -> list[str]:
    """Narrow an offer to the GPUs with free CPUs nearby, and let `choose` decide among equals.

    If the container is unknown, the GPUs with the most free CPUs near them are the most local.
    """
    inventory, policy = node.inventory, node.cpu_policy
    anywhere = choose(offer)
    distinct = len(_gpus(inventory, anywhere))
    for groups in _tiers(policy.state.layout, inventory, offer):
        picks = [(group, choose(_within(offer, group))) for group in groups]
        # Locality is no reason to give one GPU twice where the policy would not.
        picks = [
            (g, ids)
            for g, ids in picks
            if len(ids) == offer.size and len(_gpus(inventory, ids)) >= distinct
        ]
        if len(picks) == 1:
            return picks[0][1]
        if picks:
            # A score takes a whole decision, so first try the pick that would win any tie.
            favourite = _break_tie(inventory, picks, offer, choose)
            own = _score(policy, container, _gpus(inventory, favourite))
            if own == _BEST_SCORE:
                return favourite
            scores = [
                own if ids is favourite else _score(policy, container, _gpus(inventory, ids))
                for _, ids in picks
            ]
            best = [pick for pick, score in zip(picks, scores, strict=True) if score == min(scores)]
            return _break_tie(inventory, best, offer, choose)
    return anywhere


def _break_tie(
    inventory: Inventory, picks: list[_Pick], offer: PreferredRequest, choose: Chooser
) -> list[str]:
    """Take a preferred card, then the smallest group, then where the policy would start."""
    if preferred := inventory.labels.preferred:
        picks = [one for one in picks if preferred.intersection(map(card_of, one[1]))] or picks
    sizes = [_whole_cards(inventory, group) for group, _ in picks]
    picks = [pick for pick, size in zip(picks, sizes, strict=True) if size == min(sizes)]
    if len(picks) == 1:
        return picks[0][1]
    equals = _within(offer, set().union(*(group for group, _ in picks)))
    first = choose(PreferredRequest(equals.available, (), 1))
    return next((ids for group, ids in picks if group.intersection(first)), picks[0][1])


def _gpus(inventory: Inventory, ids: Sequence[str]) -> list[Gpu]:
    return list({gpu.key: gpu for gpu in inventory.gpus_of(ids)}.values())


def _whole_cards(inventory: Inventory, group: set[str]) -> int:
    """Count a group's unshared cards. The allocation policies cannot tell those apart.

    The smallest group goes first, to leave cards side by side for a container that needs several.
    """
    return sum(inventory.healthy_shares.get(card) == 1 for card in set(map(card_of, group)))


def _within(offer: PreferredRequest, group: set[str]) -> PreferredRequest:
    return replace(offer, available=[id_ for id_ in offer.available if id_ in group])


def _tiers(
    layout: CpuLayout, inventory: Inventory, offer: PreferredRequest
) -> Iterator[list[set[str]]]:
    """Yield the available IDs grouped by NUMA node, and then by socket."""
    by_node: dict[int | None, set[str]] = defaultdict(set)
    for device_id in offer.available:
        if gpu := inventory.gpu_of(device_id):
            by_node[gpu.numa_node].add(device_id)
    by_socket: dict[int | None, set[str]] = defaultdict(set)
    for node, ids in by_node.items():
        near = layout.memory.cpus_near(node)
        by_socket[next((p.id for p in layout.machine.packages if p.cpus.bits & near), None)] |= ids
    for groups in (by_node, by_socket):
        yield [ids for ids in groups.values() if ids.issuperset(offer.must_include)]


def _score(policy: CpuPolicy, container: Container | None, gpus: list[Gpu]) -> tuple[int, ...]:
    """Make the real decision, and throw it away. A lower score is better."""
    state, layout = policy.state, policy.state.layout
    near = CpuSet.union(gpu_hint_cpus(layout, gpu) or layout.machine.cpus for gpu in gpus).bits
    if container is None:
        return (-(near & state.free).bit_count(),)
    try:
        after = policy.allocate(with_gpus(layout, container, gpus)).state
    except NotPlacedError:
        return (2,)
    placed = after.placed[container.id]
    if not is_local(after, placed):
        return 1, -(near & state.free).bit_count()
    displaced = sum(
        is_local(state, before) and not is_local(after, after.placed[id_])
        for id_, before in state.placed.items()
        if before.container.hints and after.placed.get(id_, before) is not before
    )
    warnings = placed.placement.warnings
    return 0, any(one.code in ABOUT_CLASS for one in warnings), displaced, len(warnings)


def cards_of(node: NodeState, pod_uid: str, container: str, seen: Sequence[str]) -> tuple[str, ...]:
    """Return the inventory's names for a container's cards. The runtime shows the kernel's."""
    held = [card_of(id_) for one in node.devices_of(pod_uid, container) for id_ in one.ids]
    if set(seen) == set(held):
        return tuple(seen)
    by_card = node.inventory.by_card
    names = {basename(n): card for card, gpu in by_card.items() for n in gpu.nodes}
    named = [names.get(card, card) for card in seen]
    if not (seen and held):
        return tuple(named)
    # After a renumbering, the runtime shows each of the plugin's cards under two names.
    claims = (claim for claim in node.claims.values() if pod_uid in claim.pod_uids)
    claimed = {one.share.gpu for claim in claims for one in claim.gpus}
    held += (card for card in named if card in by_card and by_card[card].key in claimed)
    return tuple(dict.fromkeys(held))
