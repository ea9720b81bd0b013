"""Prepares the claims of the driver dra.cpu. A claim owns its CPUs until it is unprepared."""

from collections.abc import Sequence

from msgspec.structs import replace

from closeknit.allocator import containers, holders, promises
from closeknit.allocator.claims import (
    ClaimConflictError,
    ClaimedCpus,
    NotPreparedError,
    PreparedClaim,
)
from closeknit.allocator.cpu_offer import free_cpus
from closeknit.allocator.cpu_slice import CPU_CAPACITY, MEMORY_CAPACITY, free_memory, numa_of
from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.annotations import read_preferences
from closeknit.cpupolicy.claims import used_claims
from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.demand import demand_of
from closeknit.cpupolicy.permissions import check_class
from closeknit.model.dra import CPU_DRIVER, ResourceClaim, Result
from closeknit.model.errors import NotPlacedError
from closeknit.model.idset import EMPTY, CpuSet
from closeknit.model.pod import CPU, MEMORY, MILLI
from closeknit.model.reason import Code, Reason
from closeknit.parse.quantity import parse_amount


class CpuClaimWhy(Code):
    CPU_CLAIMS_NEED_NRI = "dra.cpu cannot pin CPUs until the CPU policy has reached the runtime."
    CPU_CLAIMS_NEED_PINNING = (
        "dra.cpu gives no CPUs, since pinCPU is off or another program is pinning on this node."
    )
    CPU_DEVICE_UNKNOWN = (
        "The request {request} was allocated {device}, which is not one of this node's NUMA nodes. "
        "Recreate the claim, and select by resource.kubernetes.io/numaNode."
    )
    CPU_AMOUNT_MISSING = (
        "The request {request} was allocated no amount of dra.cpu/cpu. Switch on the feature gate "
        "DRAConsumableCapacity, and recreate the claim."
    )
    CPU_AMOUNT_NOT_WHOLE = (
        "The request {request} asks for {amount} of dra.cpu/cpu. Ask for a whole number of CPUs, "
        "such as {count}."
    )
    CPU_AMOUNT_SPLITS_CORE = (
        "The request {request} asks for {count:CPU}, and gets only whole cores of {threads}. "
        "Ask for {instead} of dra.cpu/cpu."
    )
    CPU_CLAIM_REFUSED = "The request {request} cannot be served: {cause}."
    CPUS_TAKEN = (
        "The request {request} needs {count:CPU} on NUMA node {numa}, and other pods have left "
        "{free}. Wait for one of them to end, or recreate this pod to have it scheduled anew."
    )
    MEMORY_TAKEN = (
        "The request {request} needs {size:needed} on NUMA node {numa}, and other pods have left "
        "{free:free}. Wait for one of them to end, or recreate this pod to have it scheduled anew."
    )
    CPU_CAPACITY_NOT_KEPT = "dra.cpu publishes no CPUs, since this cluster cannot divide a device."


def prepare(
    node: NodeState, claim: ResourceClaim, results: Sequence[Result], *, is_running: bool = False
) -> NodeState:
    """Choose the claim's CPUs, and move the sharing containers off them. Raise NotPreparedError.

    A claim that `is_running` keeps the CPUs that its containers show, and else gets any.
    """
    if node.policy is None or not node.synchronized:
        raise NotPreparedError(CpuClaimWhy.CPU_CLAIMS_NEED_NRI())
    if not (is_running or node.cpus.layout.settings.pin_cpu):
        raise NotPreparedError(CpuClaimWhy.CPU_CLAIMS_NEED_PINNING())
    prepared = PreparedClaim.of(claim, CPU_DRIVER, (_asked(node, claim, one) for one in results))
    if is_running or any(_shown_cpus(one.container, prepared) for one in node.cpus.placed.values()):
        prepared = _with_shown_cpus(node, prepared)
    else:
        # CPUs that wait beside the pod's GPUs are needless now, but those of tokens come first.
        needless = [
            id_ for id_, one in node.reservations.items() if one.pod_uid in prepared.pod_uids
        ]
        node = promises.settle(containers.release(node, needless))
        for holder, device in holders.holders_of(node.cpus.layout, prepared):
            preferences = read_preferences(claim.metadata.annotations, device.request)
            node = _hold(node, holder, device, isolation_required=preferences.isolation_required)
    return containers.follow_claims(holders.with_current_cpus(node.with_claim(prepared)))


def unprepare(node: NodeState, claim: PreparedClaim) -> NodeState:
    """A container that outlasts its claim is placed like any other."""
    node = node.without_claim(claim.key)
    if node.policy is None:
        return node
    ids = holders.cpus_of(claim).keys()
    if ids.isdisjoint(used_claims(one.container for one in node.cpus.placed.values())):
        node = containers.release(node, ids)
    return promises.settle(containers.follow_claims(node))


def _asked(node: NodeState, claim: ResourceClaim, result: Result) -> ClaimedCpus:
    request, numa = result.main_request, numa_of(result.device)
    if numa is None or all(one.id != numa for one in node.cpus.layout.machine.numa_nodes):
        device = result.device
        raise NotPreparedError(CpuClaimWhy.CPU_DEVICE_UNKNOWN(request=request, device=device))
    none = ClaimedCpus(
        request=request,
        name=result.device,
        share_id=result.share_id,
        is_admin=result.admin_access,
        numa=numa,
        count=0,
        cpus=EMPTY,
    )
    if result.admin_access:
        return none
    if (amount := result.consumed_capacity.get(CPU_CAPACITY)) is None:
        raise NotPreparedError(CpuClaimWhy.CPU_AMOUNT_MISSING(request=request))
    preferences = read_preferences(claim.metadata.annotations, request)
    if preferences.errors:
        raise _refusal(request, preferences.errors[0])
    try:
        count, fraction = divmod(parse_amount(CPU, amount), MILLI)
        memory = parse_amount(MEMORY, result.consumed_capacity.get(MEMORY_CAPACITY, "0"))
    except ValueError as error:
        raise _refusal(request, str(error)) from None
    if fraction or count < 1:
        code = CpuClaimWhy.CPU_AMOUNT_NOT_WHOLE
        raise NotPreparedError(code(request=request, amount=amount, count=max(count + 1, 1)))
    return replace(
        none,
        count=count,
        memory=max(memory, 0),
        cpu_class=preferences.cpu_class,
        isolated=preferences.isolation_required or preferences.isolated_cpus,
        priority=preferences.priority and preferences.priority.value,
    )


def _refusal(request: str, cause: Reason | str) -> NotPreparedError:
    return NotPreparedError(CpuClaimWhy.CPU_CLAIM_REFUSED(request=request, cause=cause))


def _hold(
    node: NodeState, holder: Container, device: ClaimedCpus, *, isolation_required: bool
) -> NodeState:
    layout, request, count, numa = node.cpus.layout, device.request, device.count, device.numa
    try:
        check_class(layout, holder, has_exclusive_cpus=True)
    except NotPlacedError as error:
        raise _refusal(request, error.reason) from None
    full_cores = demand_of(layout, holder).full_cores
    # An idle sibling would be a CPU that the scheduler has not counted, and may have given away.
    if full_cores and count % (threads := layout.core_step):
        instead = count + -count % threads
        code = CpuClaimWhy.CPU_AMOUNT_SPLITS_CORE
        raise NotPreparedError(code(request=request, count=count, threads=threads, instead=instead))
    without_reservations = replace(node, policy=node.cpu_policy.release(node.reservations))
    if device.memory > (left := free_memory(without_reservations, numa)):
        code = CpuClaimWhy.MEMORY_TAKEN
        raise ClaimConflictError(code(request=request, size=device.memory, numa=numa, free=left))
    # Only this choice is strict. If the CPUs go offline later, any others are better than none.
    preferences = replace(
        holder.preferences, strict_hints=True, isolation_required=isolation_required
    )
    try:
        after = containers.hold(node, replace(holder, preferences=preferences))
        if holder.hints and (after.cpus.free or layout.kept):  # the shared pool never empties
            return replace(after, policy=after.cpu_policy.resize(holder))
    except NotPlacedError as error:
        if isolation_required:
            raise _refusal(request, error.reason) from None
    free = free_cpus(node, for_claims=True, full_cores=full_cores).get(numa, 0)
    raise ClaimConflictError(
        CpuClaimWhy.CPUS_TAKEN(request=request, count=count, numa=numa, free=free)
    )


def _shown_cpus(container: Container, claim: PreparedClaim) -> CpuSet:
    if not container.named_claims or container.pod_uid not in claim.pod_uids:
        return EMPTY
    return CpuSet.union(one.cpus for one in container.named_claims if one.uid == claim.key.uid)


def _with_shown_cpus(node: NodeState, claim: PreparedClaim) -> PreparedClaim:
    """Take the CPUs from the variable that the last driver has given the claim's containers.

    A pod can write that variable, so it never costs another claim or container a CPU.
    """
    shown, others = EMPTY, 0
    for placed in node.cpus.placed.values():
        if own := _shown_cpus(placed.container, claim):
            shown |= own
        else:
            others |= placed.placement.taken
    left, devices = shown - CpuSet(others), []
    numa_cpus = {numa.id: numa.cpus for numa in node.cpus.layout.machine.numa_nodes}
    for device in claim.devices:
        assert isinstance(device, ClaimedCpus)
        cpus = CpuSet.of(list(left & numa_cpus[device.numa])[: device.count])
        devices.append(replace(device, cpus=cpus))
        left -= cpus
    return replace(claim, devices=tuple(devices))
