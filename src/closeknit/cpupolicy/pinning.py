"""Derives each container's cpuset, CPU shares, CPU quota and exported variables from the state."""

from collections.abc import Collection, Iterable, Iterator

from closeknit.cpupolicy.container import Container, CpuAllocation, Placement, Sharing
from closeknit.cpupolicy.demand import cpus_beyond_pools, usable_mems
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.memory_map import KINDS
from closeknit.cpupolicy.policy import CpuState
from closeknit.model.idset import CpuSet, IdSet, NodeSet
from closeknit.model.pod import MILLI
from closeknit.model.runtime import NO_QUOTA, Pinning, shares_for

UNKNOWN = Pinning()

_MEMS_VARIABLES = {f"{kind.upper()}_MEMS": kind for kind in KINDS}


def shared_cpus(state: CpuState, placed: CpuAllocation) -> CpuSet:
    """Return the CPUs that a container runs on and does not own. Its claims' CPUs are such."""
    sharing, reserved = placed.placement.sharing, state.layout.reserved
    if sharing is Sharing.BALLOON:
        return CpuSet(state.cpus_shared_by(placed))
    if sharing is not Sharing.POOL:
        return reserved if sharing is Sharing.RESERVED else placed.placement.claimed
    cpus = CpuSet(state.cpus_shared_by(placed))
    if placed.placement.unconfined:
        cpus |= cpus_beyond_pools(state.layout, placed.container)
    elif placed.container.is_guest:
        cpus = pod_cpus(state, placed.container) or cpus
    return cpus or reserved  # an empty cpuset would mean "no change"


def pod_cpus(state: CpuState, guest: Container) -> CpuSet:
    """Return the exclusive CPUs that another container holds for the whole pod."""
    hosts = (
        one.placement.exclusive
        for one in state.of_pod(guest.pod_uid)
        if one.placement.sharing is Sharing.NONE
        and (one.container.cgroup.shares or 0) >= (guest.cgroup.shares or 0)
    )
    return max(hosts, key=len, default=CpuSet())


def visible_cpus(layout: CpuLayout, cpus: CpuSet, hides_hyperthreads: bool | None) -> CpuSet:
    if not hides_hyperthreads:
        return cpus
    threads = (core & cpus.bits for core in layout.cores)
    return CpuSet(sum([bits & -bits for bits in threads]))


def pinning_of(state: CpuState, placed: CpuAllocation) -> Pinning:
    layout, container, placement = state.layout, placed.container, placed.placement
    settings = layout.settings
    mems = _pinned_mems(layout, placed) if settings.pin_memory and placement.mems.bits else None
    if not settings.pin_cpu or placement.sharing is Sharing.PRESERVED:
        return Pinning(mems=mems)
    cpus = shared_cpus(state, placed)
    if placement.exclusive.bits:
        cpus |= placement.exclusive
    cpus = visible_cpus(layout, cpus, state.hides_hyperthreads(placed))
    quota = NO_QUOTA if is_unthrottled(placed) else None
    # A pod's containers must keep their weights against each other, whichever of them came first.
    keeps_weight = container.claims or container.has_part_of_pod
    shares = container.cgroup.shares if keeps_weight else shares_of(placement)
    return Pinning(cpus, mems, shares, quota)


def _pinned_mems(layout: CpuLayout, placed: CpuAllocation) -> NodeSet | None:
    """Even preserved memory must not include another container's GPU."""
    container = placed.container
    if not container.preferences.preserve_memory:
        return usable_mems(layout, placed)
    has_every_gpu = container.is_privileged or not layout.memory.of_all_gpus
    return None if has_every_gpu else layout.memory.all_for(container.gpus)


def is_unthrottled(placed: CpuAllocation) -> bool:
    """Exclusive CPUs limit a container by themselves. A quota would only throttle it by mistake."""
    placement = placed.placement
    if placement.sharing is not Sharing.NONE:
        return False
    if placement.claimed:  # a lower limit divides them among the claim's containers
        covers = placed.container.resources.cpu_limit >= len(placement.claimed) * MILLI
        return covers and own_quota(placed.container) is not None
    return bool(placement.exclusive) and own_quota(placed.container) is not None


def own_quota(container: Container) -> int | None:
    """Return the CPU quota that the kubelet has asked for."""
    return max(container.cgroup.quota or 0, 0) or None


def shares_of(placement: Placement) -> int:
    """A container competes only for the CPUs that it shares."""
    return shares_for(placement.millicores or len(placement.exclusive) * MILLI)


def difference(
    state: CpuState, actual: Pinning, wanted: Pinning, gpus: Collection[str]
) -> Pinning | None:
    """Return the settings that are to change. A pin cannot be cleared, only widened to all."""
    if actual is UNKNOWN and wanted.cpus:
        return wanted
    cpus = wanted.cpus or (actual.cpus and state.layout.machine.cpus)
    mems = wanted.mems or (actual.mems and state.layout.memory.all_for(gpus))
    change = Pinning(
        cpus if cpus != actual.cpus else None,
        mems if mems != actual.mems else None,
        wanted.shares if wanted.shares != actual.shares else None,
        wanted.quota if wanted.quota != actual.quota else None,
    )
    return change if change.cpus or change.mems or change.shares or change.quota else None


def exported(state: CpuState, placed: CpuAllocation) -> dict[str, IdSet]:
    """Return the variables of the container's resources.sh."""
    layout, placement = state.layout, placed.placement
    mems, own = usable_mems(layout, placed), placement.claimed or placement.exclusive
    values = {
        "ALL_MEMS": mems.bits,
        "EXCLUSIVE_CPUS": own.bits & ~layout.isolated.bits,
        "ISOLATED_CPUS": own.bits & layout.isolated.bits,
        "SHARED_CPUS": shared_cpus(state, placed).bits if placement.millicores else 0,
    }
    for name, kind in _MEMS_VARIABLES.items():
        values[name] = mems.bits & layout.memory.of_kind[kind]
    return {name: IdSet(bits) for name, bits in values.items() if bits}


def exported_to_each(
    state: CpuState, container_ids: Iterable[str]
) -> Iterator[tuple[str, dict[str, IdSet]]]:
    """Yield each ID with its variables. Containers with equal placements share one result."""
    alike: dict[object, dict[str, IdSet]] = {}
    for placed in map(state.placed.__getitem__, container_ids):
        at, mems = placed.placement, usable_mems(state.layout, placed)
        beyond = cpus_beyond_pools(state.layout, placed.container) if at.unconfined else None
        shared = state.cpus_shared_by(placed)
        own = at.exclusive.bits | at.claimed.bits
        key = shared, at.sharing, at.millicores > 0, own, mems.bits, beyond
        if key not in alike:
            alike[key] = exported(state, placed)
        yield placed.container.id, alike[key]
