"""Corrects the allocations against the kubelet's checkpoint and the node's pods."""

from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from closeknit.gpu.fractions.allocation import AllocationKey, DeviceAllocation, unowned
from closeknit.gpu.fractions.annotations import make_request
from closeknit.gpu.fractions.booking import book
from closeknit.gpu.fractions.reasons import GpuWhy
from closeknit.gpu.inventory import DeviceRequest, Inventory
from closeknit.model.pod import Pod, is_alive

Allocations = Mapping[AllocationKey, DeviceAllocation]


def reconcile(
    inventory: Inventory,
    allocations: Allocations,
    checkpoint: Mapping[AllocationKey, tuple[str, ...]] | None,
    pods: Mapping[str, Pod] | None,
    recent: Collection[AllocationKey],
    mask_of: Callable[[AllocationKey], str] = lambda _: "",
    claimed: Sequence[DeviceAllocation] = (),
) -> dict[AllocationKey, DeviceAllocation]:
    """Return the allocations that the kubelet's checkpoint has for live pods, plus `recent`.

    `checkpoint` and `pods` are None while unknown. The kubelet may not have saved `recent` yet.
    """
    kept = {
        key: one
        for key, one in allocations.items()
        if (pods is None or is_alive(pods.get(key.pod_uid)) if one.has_owner else key in recent)
    }
    if checkpoint is None:
        return kept
    confirmed = {
        key: replace(one, confirmed=True)
        for key, one in kept.items()
        if checkpoint.get(key) == one.ids
        and (pods is None or _is_complete(inventory, one, pods[key.pod_uid]))
    }
    unconfirmed = {
        (key.resource, one.ids): one for key, one in kept.items() if key not in confirmed
    }
    missing = [
        (request, mask_of(key))
        for key, ids in checkpoint.items()
        if key not in confirmed and key.resource in inventory.resources and inventory.gpus_of(ids)
        for request in _request_of(key, pods or {})
    ]
    for request, mask in sorted(missing, key=lambda one: not one[1]):  # a mask's tiles are certain
        key, ids = request.key, checkpoint[request.key]
        # A mask outranks the claims, since a claim's release may not have been saved.
        others = [*confirmed.values(), *(() if mask else claimed)]
        allocation = book(inventory, others, request, ids, already_running=True, mask=mask)
        # The call was attributed to another container, so this one uses the tiles of that reply.
        mistaken = unconfirmed.pop((key.resource, ids), None)
        if mistaken and mistaken.has_owner and not mistaken.confirmed:
            if _amounts(mistaken) == _amounts(allocation):
                allocation = replace(allocation, shares=mistaken.shares, why=mistaken.why)
            else:
                allocation = replace(allocation, warnings=(*allocation.warnings, GpuWhy.MISTAKEN()))
        confirmed[key] = replace(allocation, confirmed=True)
    waiting = {
        one.key: one for one in unconfirmed.values() if one.key in recent and not one.confirmed
    }
    return waiting | confirmed


def unknown_holders(
    inventory: Inventory,
    allocations: Allocations,
    checkpoint: Mapping[AllocationKey, tuple[str, ...]],
    pods: Mapping[str, Pod] | None,
    ended: Collection[str],
) -> dict[AllocationKey, DeviceAllocation]:
    """Return what else the checkpoint has for pods that are not known to have ended.

    The kubelet keeps these IDs from the plugin's other pods, but nobody keeps them from claims.
    """
    found = (
        unowned(key.resource, ids)
        for key, ids in checkpoint.items()
        if key not in allocations and key.pod_uid not in ended and inventory.gpus_of(ids)
        if (pod := (pods or {}).get(key.pod_uid)) is None or is_alive(pod)
    )
    return {one.key: one for one in found}


def _is_complete(inventory: Inventory, allocation: DeviceAllocation, pod: Pod) -> bool:
    """An allocation is incomplete if it was made while a GPU was absent or fractions were off."""
    if len(allocation.shares) < len(inventory.gpus_of(allocation.ids)):
        return False
    if any(share.millicores or share.memory or share.tiles for share in allocation.shares):
        return True
    _, name, resource = allocation.key
    specs = (one for one in pod.containers if one.name == name and resource in inventory.resources)
    return not any(any(inventory.needs_of(spec, resource)) for spec in specs)


def _request_of(key: AllocationKey, pods: Mapping[str, Pod]) -> list[DeviceRequest]:
    if not ((pod := pods.get(key.pod_uid)) and is_alive(pod)):
        return []
    specs = (one for one in pod.containers if one.name == key.container)
    return [make_request(pod, spec, key.resource) for spec in specs]


def _amounts(allocation: DeviceAllocation) -> list[tuple[str, int, int, int]]:
    return sorted((s.gpu, s.millicores, s.memory, len(s.tiles)) for s in allocation.shares)
