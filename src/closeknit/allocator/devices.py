"""The allocator's answers to the kubelet's device manager: which GPUs, and their allocation."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from closeknit.allocator.gpu_shares import shares_of, withheld_ids
from closeknit.allocator.state import NodeState
from closeknit.gpu.fractions.allocation import DeviceAllocation, unowned
from closeknit.gpu.fractions.booking import book, check_distinct, environment
from closeknit.gpu.fractions.choosing import choose, choose_shares, requested_ids
from closeknit.gpu.fractions.narrowing import narrow
from closeknit.gpu.fractions.reasons import GpuWhy
from closeknit.gpu.inventory import DeviceRequest, card_of
from closeknit.gpu.settings import full_name, pool_named
from closeknit.model.devices import Chooser, PreferredRequest, Resource
from closeknit.model.errors import NotAllocatedError
from closeknit.model.pod import Role


def prefer_devices(
    node: NodeState, resource: Resource, offer: PreferredRequest, request: DeviceRequest | None
) -> list[str]:
    """Answer GetPreferredAllocation. `request` is None if the container is unknown.

    Within the pod's constraints, the cards that it names win. Otherwise the CPUs narrow the choice,
    and the allocation policy decides among the rest. The answer is short if too few have room.
    """
    inventory, name = node.inventory, full_name(resource.name)
    # The kubelet may not have heard yet of IDs that are withheld or gone. The allocation policy
    # skips the latter itself, without unpacking them.
    if (withheld := withheld_ids(node)) or request or inventory.labels.preferred:
        usable, must = resource.ids - withheld if withheld else resource.ids, offer.must_include
        offer = replace(offer, available=[i for i in offer.available if i in usable or i in must])
    chooser: Chooser = partial(choose_shares, inventory, resource)
    if request:
        allocations = node.gpu_allocations
        chooser = partial(choose, inventory, allocations, request)
        if request.constraints:
            offer, chooser = narrow(inventory, allocations, request, offer)
        if ids := requested_ids(inventory, allocations, request, offer):
            return ids
    if not node.aligns or name not in inventory.resources:
        return chooser(offer)
    from closeknit.allocator import locality, promises  # not for the plain GPU plugin

    node = promises.without_unowned(node)  # the container's own promise must not stand in its way
    container = locality.largest_user(node, request) if request else None
    return locality.choose_gpus(node, container, offer, chooser)


def allocate_devices(
    node: NodeState,
    resource: str,
    ids: Sequence[str],
    request: DeviceRequest | None,
    *,
    is_final: bool = False,
) -> NodeState:
    """Answer Allocate: book the GPUs, and reserve CPUs beside them.

    Raise NotAllocatedError if they do not suit, unless the kubelet's choice `is_final`.
    """
    node = book_devices(node, resource, ids, request, is_final=is_final)
    # An init container gets no reservation, which would count against the containers after it.
    if not (request and node.aligns) or request.container.role is Role.INIT:
        return node
    from closeknit.allocator.containers import reserve  # not for the plain GPU plugin

    return reserve(node, request, ids)


def book_devices(
    node: NodeState,
    resource: str,
    ids: Sequence[str],
    request: DeviceRequest | None,
    *,
    is_final: bool = False,
) -> NodeState:
    """Do the part of `allocate_devices` that leaves the CPUs alone."""
    inventory = node.inventory
    if inventory.labels.disabled and not is_final:
        _check_enabled(node, ids)
    if pool_named(resource, inventory.settings).distinct and not is_final:
        check_distinct(inventory, ids, resource)
    if node.claims and not is_final:
        _check_unclaimed(node, ids, resource)
    if request:
        new = book(inventory, node.gpu_allocations, request, ids, already_running=is_final)
    else:  # the kubelet's checkpoint will name the owner
        new = unowned(resource, ids)
    return with_allocation(node, new)


def _check_enabled(node: NodeState, ids: Sequence[str]) -> None:
    for card in map(card_of, ids):
        if label := node.inventory.labels.disabled.get(card):
            raise NotAllocatedError(GpuWhy.CARD_DISABLED(card=card, label=label))


def _check_unclaimed(node: NodeState, ids: Sequence[str], resource: str) -> None:
    """Count shares, since the kubelet may have chosen its IDs before others were withheld."""
    after = shares_of(node, ids)
    for card in map(card_of, ids):
        if (shares := after.get(card)) and shares.by_claims and shares.free < 0:
            raise NotAllocatedError(GpuWhy.CLAIMED_FIRST(card=card, resource=resource))


def with_allocation(node: NodeState, allocation: DeviceAllocation) -> NodeState:
    return replace(node, devices={**node.devices, allocation.key: allocation})


def without_holders(node: NodeState, ids: Sequence[str]) -> NodeState:
    """Forget who held these IDs. The kubelet has offered them again, so those pods have ended."""
    kept = {key: one for key, one in node.devices.items() if set(ids).isdisjoint(one.ids)}
    return replace(node, devices=kept)


def tile_variables(
    node: NodeState, request: DeviceRequest, hierarchy: str | None
) -> dict[str, str]:
    """Return the variables that show a container only the tiles that it was allocated."""
    return environment(node.inventory, request, node.devices[request.key], hierarchy)
