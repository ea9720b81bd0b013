"""A pod's claims, from their preparation until the last pod that uses them has gone."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from closeknit.allocator import cpu_claims, gpu_claims
from closeknit.allocator.claim_masks import gpus_used
from closeknit.allocator.claims import ClaimedGpu, ClaimKey, PreparedClaim
from closeknit.allocator.state import NodeState
from closeknit.model.dra import CPU_DRIVER, GPU_DRIVER, ClaimStatus, Consumer, ResourceClaim
from closeknit.model.pod import ContainerSpec, Pod
from closeknit.model.runtime import NamedClaim


def claim_titles(pod: Pod) -> tuple[str, ...]:
    """Name the pod's claims as namespace/name, without those that are yet to be created."""
    names = (*(one.claim for one in pod.claims), pod.extended_claim)
    return tuple(f"{pod.namespace}/{name}" for name in names if name)


def is_used_by(claim: ResourceClaim, pod_uid: str, titles: Collection[str]) -> bool:
    """The pod's status may not yet name the claim that stands for its extended resources."""
    return claim.title in titles or pod_uid in claim.pod_uids


def join_claims(node: NodeState, pod: Pod) -> NodeState:
    """Make the pod a user of those of its claims that are prepared already."""
    titles = claim_titles(pod)
    for key, claim in node.claims.items():
        if claim.title in titles and pod.uid not in claim.pod_uids:
            node = node.with_claim_users(key, (*claim.pod_uids, pod.uid))
    return node


def prepare_claim(
    node: NodeState, pod: Pod, claim: ResourceClaim, drivers: Collection[str]
) -> NodeState:
    """Call each of these drivers as the kubelet would for this pod. Raise NotPreparedError."""
    allocation = claim.status.allocation
    claim = replace(claim, status=ClaimStatus(allocation, (Consumer("pods", pod.name, pod.uid),)))
    for driver in sorted(drivers):  # the CPUs come first, so that none are reserved for the GPUs
        results = [one for one in claim.results if one.driver == driver]
        if not results or ClaimKey(claim.metadata.uid, driver) in node.claims:
            continue
        if driver == CPU_DRIVER:
            node = cpu_claims.prepare(node, claim, results)
        elif driver == GPU_DRIVER:
            node = gpu_claims.prepare(node, claim, results, [pod])
    return node


def leave_claims(node: NodeState, pod_uids: Collection[str]) -> NodeState:
    """Unprepare the claims that only these pods use. A claim with no known user stays."""
    for key, claim in node.claims.items():
        left = tuple(uid for uid in claim.pod_uids if uid not in pod_uids)
        if left == claim.pod_uids:
            continue
        if left:
            node = node.with_claim_users(key, left)
        elif key.driver == CPU_DRIVER:
            node = cpu_claims.unprepare(node, claim)
        else:
            node = gpu_claims.unprepare(node, key)
    return node


def claimed_gpus(
    node: NodeState, pod: Pod, spec: ContainerSpec
) -> Iterator[tuple[PreparedClaim, ClaimedGpu]]:
    for claim in node.claims.values():
        used = gpus_used(claim, pod, spec)
        yield from ((claim, one) for one in used if one.share.gpu in node.inventory.by_key)


def named_claims(node: NodeState, pod: Pod, spec: ContainerSpec) -> tuple[NamedClaim, ...]:
    """Return the claims for CPUs that the runtime will show in the container."""
    names = {one.name: one.claim for one in pod.claims}
    return tuple(
        NamedClaim(claim.key.uid, use.request)
        for use in spec.claims
        for claim in node.claims.values()
        if claim.key.driver == CPU_DRIVER and claim.name == names.get(use.name)
        if pod.uid in claim.pod_uids
        if any(use.request in ("", one.request) and not one.is_admin for one in claim.devices)
    )
