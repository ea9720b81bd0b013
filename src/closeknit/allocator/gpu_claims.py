"""Prepares and unprepares the claims of the driver gpu.intel.com."""

from collections import Counter
from collections.abc import Collection, Sequence
from enum import unique

from msgspec.structs import replace

from closeknit.allocator.claim_masks import gpus_used
from closeknit.allocator.claims import (
    ClaimConflictError,
    ClaimedGpu,
    ClaimKey,
    NotPreparedError,
    PreparedClaim,
)
from closeknit.allocator.containers import reserve
from closeknit.allocator.gpu_shares import shares_of
from closeknit.allocator.state import NodeState
from closeknit.gpu.fractions.allocation import GpuShare, ShareRequest, available_on
from closeknit.gpu.inventory import DeviceRequest, share_ids
from closeknit.gpu.settings import pool_of
from closeknit.gpu.slice_devices import (
    MEMORY,
    MILLICORES,
    SHARES,
    TILES,
    address_and_copy,
    device_name,
)
from closeknit.model.dra import CPU_DRIVER, GPU_DRIVER, ExactRequest, ResourceClaim, Result
from closeknit.model.gpu import Gpu
from closeknit.model.pod import MILLI, Pod, Role
from closeknit.model.reason import Code
from closeknit.parse.quantity import parse_milli

_VFIO_CLASS = "gpu-vfio.intel.com"


@unique
class GpuClaimWhy(Code):
    GPU_CLAIM_NOT_OFFERED = (
        "Request {request} was allocated the GPU {device}, which this node does not offer now. "
        "Bring the GPU back, or recreate the pod"
    )
    GPU_CLAIM_UNHEALTHY = (
        "Request {request} was allocated {card}, which has become unhealthy. Recreate the pod"
    )
    GPU_CLAIM_DISABLED = (
        "Request {request} was allocated {card}, which the node's label {label} disables. "
        "Recreate the pod, or remove the label"
    )
    GPU_CLAIM_FOR_VFIO = (
        "Request {request} is of the class gpu-vfio.intel.com, but closeknit does not bind GPUs "
        "to VFIO. Use the class gpu.intel.com"
    )
    GPU_CLAIM_NO_SHARE = (
        "Request {request} asks for 0 shares, which only adminAccess allows. "
        "Ask for 1 or more, or leave shares out"
    )
    GPU_CLAIM_NOT_WHOLE = (
        "Request {request} asks for {amount} {capacity}. Ask for a whole number, such as {example}"
    )
    GPU_CLAIM_NOT_DISTINCT = (
        "Request {request} was allocated {card} more than once, and distinctGPUs forbids that. "
        "Add the constraint distinctAttribute: resource.kubernetes.io/pciBusID"
    )
    GPU_CLAIM_TAKEN = (
        "Request {request} needs {needed} of {card}, which has {left} left: {holders} took it "
        "first. The pod starts once that is free; recreate it to get another GPU"
    )
    GPU_CLAIMS_OUTDATED = (
        "{cards:Subject} cannot be offered to new claims: the sharing has changed under the "
        "present claims, or their tiles are unknown."
    )
    GPU_CLAIM_MASK_PARTIAL = (
        "Its tile mask covers only one of its requests for GPUs, so it may use the wrong tiles."
    )
    GPU_CLAIM_LOST = "The node has lost the container's claimed GPU at {addresses}."
    LABELS_NOT_READ = "The node's labels, which may disable a GPU, have not been read yet"
    GPUS_NOT_COUNTED = "The GPUs and their users have not been read yet"


def prepare(
    node: NodeState,
    claim: ResourceClaim,
    results: Sequence[Result],
    pods: Collection[Pod] = (),
    *,
    is_running: bool = False,
) -> NodeState:
    """Book a claim's GPUs, and reserve CPUs beside them for the `pods` that use the claim.

    Raise NotPreparedError, unless the claim `is_running`. A prepared claim stays as it is.
    """
    prepared = PreparedClaim.of(claim, GPU_DRIVER)
    if prepared.key in node.claims:
        return node
    for result in results:
        so_far = node.with_claim(prepared)
        device = _take_over(so_far, result) if is_running else _book(so_far, claim, result)
        prepared = replace(prepared, devices=(*prepared.devices, device))
    if not is_running:
        _check_distinct(node, prepared)
    node = node.with_claim(prepared)
    if is_running or not node.aligns or any(one.driver == CPU_DRIVER for one in claim.results):
        return node
    for pod in pods:
        node = _reserve_cpus(node, prepared, pod)
    return node


def unprepare(node: NodeState, key: ClaimKey) -> NodeState:
    """A claim's entry is all that books its GPUs."""
    return node.without_claim(key)


def _claimed(result: Result, share: GpuShare, shares: int | None) -> ClaimedGpu:
    return ClaimedGpu(
        request=result.main_request,
        name=result.device,
        share_id=result.share_id,
        is_admin=result.admin_access,
        share=share,
        shares=shares,
    )


def _book(node: NodeState, claim: ResourceClaim, result: Result) -> ClaimedGpu:
    inventory, name, request = node.inventory, result.request, _request_of(claim, result)
    if request.device_class_name == _VFIO_CLASS:
        raise NotPreparedError(GpuClaimWhy.GPU_CLAIM_FOR_VFIO(request=name))
    address, copy = address_and_copy(result.device) or ("", 0)
    gpu = inventory.by_key.get(address)
    if not (gpu and gpu.card and device_name(gpu, copy) == result.device):
        raise NotPreparedError(
            GpuClaimWhy.GPU_CLAIM_NOT_OFFERED(request=name, device=result.device)
        )
    if result.admin_access:
        return _claimed(result, GpuShare(gpu.key), 0)
    if label := inventory.labels.disabled.get(gpu.card):  # whatever the claim tolerates
        reason = GpuClaimWhy.GPU_CLAIM_DISABLED(request=name, card=gpu.card, label=label)
        raise NotPreparedError(reason)
    if gpu.card not in inventory.healthy_shares and not request.tolerations:
        raise NotPreparedError(GpuClaimWhy.GPU_CLAIM_UNHEALTHY(request=name, card=gpu.card))
    count, need = _amounts(result)
    shares = shares_of(node)[gpu.card]
    left = available_on([gpu], node.gpu_allocations)[gpu.key]
    if count > shares.free or not left.fits(need):
        holders = ("the device plugin's pods",) * bool(shares.by_plugin)
        holders += ("other claims",) * bool(shares.by_claims)
        holders += ("a label of the node",) * (gpu.card in inventory.labels.disabled_tiles)
        lacks_shares = count > shares.free
        reason = GpuClaimWhy.GPU_CLAIM_TAKEN(
            request=name,
            needed=_shares(count) if lacks_shares else str(need),
            card=gpu.card,
            left=_shares(max(shares.free, 0)) if lacks_shares else str(left),
            holders=holders or "a change of the GPU or its settings",
        )
        raise ClaimConflictError(reason)
    tiles = sorted(inventory.labels.in_order(gpu.card, left.tiles)[: need.tiles])
    share = GpuShare(gpu.key, need.millicores, need.memory, tuple(tiles))
    # A card that had one share stays the claim's own, even if it is shared later.
    return _claimed(result, share, count if result.share_id or shares.total > 1 else None)


def _shares(count: int) -> str:
    return "1 share" if count == 1 else f"{count or 'no'} shares"


def _take_over(node: NodeState, result: Result) -> ClaimedGpu:
    """Book a device that a pod already uses. Where its part is unknown, it has the whole card."""
    if not (parsed := address_and_copy(result.device)):
        raise NotPreparedError(
            GpuClaimWhy.GPU_CLAIM_NOT_OFFERED(request=result.request, device=result.device)
        )
    address, copy = parsed
    if result.admin_access:
        return _claimed(result, GpuShare(address), 0)
    if not result.consumed_capacity:  # copy 0 may be a peer's whole card
        return _claimed(result, GpuShare(address), 1 if copy else None)
    count, need = _amounts(result)
    # Nobody knows which tiles it runs on. These are for its containers that start from now on.
    own = [one.share for one in node.booked_gpus]
    own += (share for one in node.devices.values() for share in one.shares)
    taken = {tile for share in own if share.gpu == address for tile in share.tiles}
    gpu = node.inventory.by_key.get(address)
    free = [tile for tile in range(gpu.tiles if gpu else 0) if tile not in taken]
    # A disabled tile is the last resort, since a container without a mask would see every tile.
    disabled = node.inventory.labels.disabled_tiles.get(gpu.card or "", ()) if gpu else ()
    tiles = sorted(sorted(free, key=disabled.__contains__)[: need.tiles])
    share = GpuShare(address, need.millicores, need.memory, tuple(tiles))
    return _claimed(result, share, None if need.tiles else count)


def _request_of(claim: ResourceClaim, result: Result) -> ExactRequest:
    alternative = result.request.partition("/")[2]
    found = (
        one
        for request in claim.spec.devices.requests
        if request.name == result.main_request
        for one in (request.exactly, *request.first_available)
        if one and one.name == alternative
    )
    return next(found, ExactRequest(GPU_DRIVER))


def _amounts(result: Result) -> tuple[int, ShareRequest]:
    """Return the number of shares and the fraction that the scheduler has counted."""
    amounts = {SHARES: 1, MILLICORES: 0, MEMORY: 0, TILES: 0}
    for name in amounts.keys() & result.consumed_capacity.keys():
        text = result.consumed_capacity[name]
        try:
            amounts[name], rest = divmod(parse_milli(text), MILLI)
        except ValueError:
            rest = amounts[name] = -1
        if amounts[name] < 0 or (rest and name != MEMORY):  # 0.1Gi is no whole number of bytes
            example = {MILLICORES: "300", MEMORY: "4Gi"}.get(name, "1")
            reason = GpuClaimWhy.GPU_CLAIM_NOT_WHOLE(
                request=result.request, amount=text, capacity=name, example=example
            )
            raise NotPreparedError(reason)
    if not amounts[SHARES]:
        raise NotPreparedError(GpuClaimWhy.GPU_CLAIM_NO_SHARE(request=result.request))
    return amounts[SHARES], ShareRequest(amounts[MILLICORES], amounts[MEMORY], amounts[TILES])


def _check_distinct(node: NodeState, claim: PreparedClaim) -> None:
    inventory, given = node.inventory, ((g.request, g.share.gpu) for g in claim.booked_gpus)
    for (request, key), times in Counter(given).items():
        if times > 1 and pool_of(gpu := inventory.by_key[key], inventory.settings).distinct:
            reason = GpuClaimWhy.GPU_CLAIM_NOT_DISTINCT(request=request, card=gpu.card or key)
            raise NotPreparedError(reason)


def _reserve_cpus(node: NodeState, claim: PreparedClaim, pod: Pod) -> NodeState:
    if any(c.key.driver == CPU_DRIVER and pod.uid in c.pod_uids for c in node.claims.values()):
        return node
    for spec in (one for one in pod.containers if one.role is not Role.INIT):
        used = (one for one in gpus_used(claim, pod, spec) if not one.is_admin)
        if gpus := [node.inventory.by_key[one.share.gpu] for one in used]:
            node = reserve(node, DeviceRequest(pod, spec, GPU_DRIVER), list(map(_any_id, gpus)))
    return node


def _any_id(gpu: Gpu) -> str:
    return share_ids(gpu.card or gpu.key, 1)[0]
