"""Divides each card's shares between the device plugin and claims, so that none is given twice."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from closeknit.allocator.state import NodeState
from closeknit.gpu.fractions.allocation import DeviceAllocation, GpuShare, available_on, taken
from closeknit.gpu.inventory import card_of
from closeknit.gpu.settings import full_name
from closeknit.model.devices import Resource
from closeknit.model.kubelet import Assignments
from closeknit.model.pod import Role


class Shares(Struct, frozen=True):
    """Who holds one card's `sharedDevNum` shares."""

    total: int
    by_plugin: int
    by_claims: int

    @property
    def free(self) -> int:
        """Negative if the card is over-committed."""
        return self.total - self.by_plugin - self.by_claims


def shares_of(node: NodeState, busy: Iterable[str] = ()) -> dict[str, Shares]:
    """Return the shares of each offered card, by its name.

    `busy` has the plugin's IDs that are in use beyond those in the node's allocations.
    """
    inventory = node.inventory
    by_plugin, shares = Counter(map(card_of, _held_ids(node, busy))), {}
    claimed = node.booked_gpus
    for device in (one for resource in inventory.resources.values() for one in resource.devices):
        total, key = len(device.ids), inventory.by_card[device.name].key
        by_claims = sum(one.shares or total for one in claimed if one.share.gpu == key)
        shares[device.name] = Shares(total, by_plugin[device.name], by_claims)
    return shares


class ShareHolder(Struct, frozen=True, kw_only=True):
    """A container or a claim. It has no name until the kubelet says whom it gave the shares."""

    pod: str | None = None
    container: str | None = None
    claim: str | None = None
    shares: int = 0


def holders_of(node: NodeState, card: str, key: str, total: int) -> tuple[ShareHolder, ...]:
    """Return who holds a card's shares. They add up to what `shares_of` counts.

    The caller describes the card, because the state in a node's report may have no inventory.
    """
    holder_of: dict[str, ShareHolder] = {}  # by ID; an app container reuses an init container's
    for one in sorted(node.devices.values(), key=lambda a: (a.has_owner, a.role is not Role.INIT)):
        named = ShareHolder(pod=one.pod, container=one.key.container)
        ids = (id_ for id_ in one.ids if card_of(id_) == card)
        holder_of |= dict.fromkeys(ids, named if one.has_owner else ShareHolder())
    counts = Counter(holder_of.values())
    for claim in node.claims.values():
        for gpu in (one for one in claim.booked_gpus if one.share.gpu == key):
            counts[ShareHolder(claim=claim.title)] += gpu.shares or total
    holders = (replace(holder, shares=count) for holder, count in counts.items())
    return tuple(sorted(holders, key=lambda h: (h.claim or "", h.pod or "", h.container or "")))


def withheld_ids(node: NodeState, busy: Collection[str] = ()) -> frozenset[str]:
    """Return the plugin's IDs that stand for what claims hold, and those of disabled cards.

    The kubelet sees them as unhealthy. They are free IDs, because a pod with an unhealthy ID would
    not survive a kubelet's restart, and would count against the node's other cards.
    """
    disabled = node.inventory.labels.disabled
    if not (node.claims or disabled):
        return frozenset()
    held, shares, withheld = _held_ids(node, busy), shares_of(node, busy), list[str]()
    for resource in node.inventory.resources.values():
        for device in resource.devices:
            own = shares[device.name]
            if count := own.total if device.name in disabled else own.by_claims:
                withheld += [id_ for id_ in device.ids if id_ not in held][-count:]
    return frozenset(withheld)


def not_bookable(node: NodeState) -> list[DeviceAllocation]:
    """Return what the node's totals of fractions leave out: claims, and what labels disable.

    What pods hold of that stays in the totals, or a restarted kubelet would refuse those pods.
    """
    inventory, claimed = node.inventory, node.claimed_gpus
    left = available_on(inventory.gpus, [*node.devices.values(), *claimed])
    labels, shares = inventory.labels, []
    for card, gpu in inventory.by_card.items():
        free = left[gpu.key]
        if card in labels.disabled:
            amounts = max(free.millicores, 0), max(free.memory or 0, 0)
            shares.append(GpuShare(gpu.key, *amounts, free.tiles))
        elif tiles := labels.disabled_tiles.get(card):
            shares.append(GpuShare(gpu.key, tiles=tuple(filter(tiles.__contains__, free.tiles))))
    return [*claimed, taken(shares)]


def plugin_offer(node: NodeState, *, is_retired: bool = False) -> tuple[Resource, ...]:
    """Return what the device plugin lists.

    A plugin that `is_retired` takes no more pods, and lists a resource only while pods hold it.
    """
    inventory, withheld = node.inventory, withheld_ids(node)
    if not (withheld or is_retired):
        return inventory.offered
    held, offered = _held_ids(node, ()), []
    for resource in inventory.offered:
        if is_retired and full_name(resource.name) in inventory.resources:
            if held.isdisjoint(resource.ids):
                continue
            withheld |= resource.ids - held
        devices = (replace(d, withheld=withheld.intersection(d.ids)) for d in resource.devices)
        offered.append(Resource(resource.name, tuple(devices)))
    return tuple(offered)


def _held_ids(node: NodeState, busy: Iterable[str]) -> set[str]:
    return {id_ for one in node.devices.values() for id_ in one.ids}.union(busy)


def held_devices(assignments: Assignments) -> Mapping[str, frozenset[str]]:
    held: dict[str, frozenset[str]] = {}
    for resources in assignments.devices.values():
        for resource, ids in resources.items():
            held[resource] = ids.union(held.get(resource, ()))
    return held


def withheld_from(assignments: Assignments, node: NodeState) -> Mapping[str, frozenset[str]]:
    """Return by resource the free IDs that the GPU plugin withholds for the node's claims."""
    held, resources = held_devices(assignments), node.inventory.resources
    ids = withheld_ids(node, [id_ for name in resources for id_ in held.get(name, ())])
    return {name: own for name, one in resources.items() if (own := ids & one.ids)}
