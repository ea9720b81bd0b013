"""Describes the state for output: each container with its reasons, and a map of the CPUs."""

from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, field

from closeknit.allocator.holders import cpus_of
from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.container import Container, Placement
from closeknit.cpupolicy.locality import judge, with_current_locality
from closeknit.cpupolicy.pinning import pinning_of, shared_cpus
from closeknit.cpupolicy.policy import CpuState
from closeknit.cpupolicy.reasons import Why
from closeknit.gpu.fractions.allocation import DeviceAllocation
from closeknit.gpu.inventory import card_of
from closeknit.model.devices import DeviceLocality, DeviceType, Locality, locality_of
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.reason import Code, Reason

# A claim's holder is placed with a strict hint to its NUMA node, so these tell a user nothing.
_SETTLED_BY_SCHEDULER = (
    Why.CLAIM_OWNS,
    Why.POOL,
    Why.POOL_NEAR,
    Why.BREAKS_STRICT_HINTS,
    Why.FARTHER_FROM_DEVICES,
    Why.MORE_NUMA_NODES,
    Why.FOUND_RUNNING,
)


class ClaimedWhy(Code):
    ALLOCATED_NUMA_NODE = (
        "The scheduler gave the request {request} NUMA node {numa}, where it has {cpus}{of_class}."
    )


class ContainerPlan(Struct, frozen=True, kw_only=True):
    name: str
    pool: str = ""
    cpus: CpuSet = EMPTY
    exclusive_cpus: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    cpu_class: str | None = None
    gpus: tuple[str, ...] = ()
    devices: tuple[DeviceLocality, ...] = ()  # of every type, GPUs first
    env: dict[str, str] = field(default_factory=dict)
    why: tuple[str, ...] = ()  # ends with `unmet`
    unmet: tuple[str, ...] = ()
    is_on_claims: bool = False  # in an Occupancy, where its claims own the CPUs that it runs on

    @property
    def shared_cpus(self) -> CpuSet:
        return self.cpus - self.exclusive_cpus

    @property
    def locality(self) -> Locality | None:
        """None for a container without devices."""
        return locality_of(self.devices)


class DevicePlan(Struct, frozen=True, kw_only=True):
    """One device of one of a pod's claims."""

    claim: str
    request: str  # with the alternative that was chosen
    driver: str
    device: str
    containers: tuple[str, ...]
    holds: str  # in words
    capacity: dict[str, str]  # what a share takes, as the scheduler counts it
    # Only closeknit's own drivers tell these.
    gpu: str | None = None
    tiles: tuple[int, ...] = ()
    cpus: CpuSet | None = None


class PodPlan(Struct, frozen=True, kw_only=True):
    name: str
    placed: bool
    error: str | None = None
    containers: tuple[ContainerPlan, ...] = ()
    undecided: bool = False  # then it is not placed, and `error` says what is unknown
    claims: tuple[DevicePlan, ...] = ()
    why: tuple[str, ...] = ()  # about its claims


class Occupancy(Struct, frozen=True, kw_only=True):
    """What each CPU is used for. A CPU is shared if it is not listed here and is not exclusive."""

    occupants: tuple[ContainerPlan, ...] = ()  # named pod/container, and without their reasons
    reserved: CpuSet = EMPTY
    free_isolated: CpuSet = EMPTY
    idle: CpuSet = EMPTY  # siblings of exclusive CPUs, which no container may use
    unavailable: CpuSet = EMPTY
    has_balloons: bool = False  # then the other CPUs are idle


def describe(
    node: NodeState, pod_uid: str, name: str, claimed: Iterable[str] = ()
) -> ContainerPlan:
    """Describe one container of a pod. Unpinned CPUs and memory show as the whole machine.

    Only a container's spec tells which cards it has `claimed`, unless the CPU policy has placed it.
    """
    devices = node.devices_of(pod_uid, name)
    placed = node.cpus.find(pod_uid, name) if node.policy else None
    parts: list[DeviceAllocation | Placement] = [*devices]
    if placed:
        parts.append(with_current_locality(node.cpus, placed))
    unmet = tuple(str(reason) for part in parts for reason in part.warnings)
    reasons = [reason for part in parts for reason in part.why]
    if placed and placed.container.claims:
        reasons += _about_claimed_cpus(node, placed.container.claims)
    why = (*map(str, reasons), *unmet)
    if placed is None:
        cards = dict.fromkeys((*(card_of(id_) for one in devices for id_ in one.ids), *claimed))
        unpinned = (DeviceLocality(card, DeviceType.GPU, EMPTY, Locality.UNKNOWN) for card in cards)
        return ContainerPlan(
            name=name, gpus=tuple(cards), devices=tuple(unpinned), why=why, unmet=unmet
        )
    layout, placement, pinning = node.cpus.layout, placed.placement, pinning_of(node.cpus, placed)
    return ContainerPlan(
        name=name,
        pool=placement.pool,
        cpus=pinning.cpus or layout.machine.cpus,
        exclusive_cpus=node.cpus.own_cpus(placed) | placement.claimed if pinning.cpus else EMPTY,
        mems=pinning.mems or layout.memory.unpinned,
        cpu_class=placement.cpu_class,
        gpus=placed.container.gpus,
        devices=judge(node.cpus, placed),
        why=why,
        unmet=unmet,
    )


def _about_claimed_cpus(node: NodeState, holder_ids: Collection[str]) -> Iterator[Reason]:
    """Say why a container's claims have the CPUs that they have."""
    devices = (item for claim in node.claims.values() for item in cpus_of(claim).items())
    for id_, device in devices:
        if id_ in holder_ids and (holder := node.cpus.placed.get(id_)):
            placement = holder.placement
            is_isolated = (
                placement.exclusive and not placement.exclusive - node.cpus.layout.isolated
            )
            yield ClaimedWhy.ALLOCATED_NUMA_NODE(
                request=device.request,
                numa=device.numa,
                cpus=f"{'isolated ' * bool(is_isolated)}CPUs {placement.exclusive or 'none'}",
                of_class=f" of the class {placement.cpu_class}" if placement.cpu_class else "",
            )
            yield from (one for one in placement.why if one.code not in _SETTLED_BY_SCHEDULER)


def occupancy_of(cpu_state: CpuState) -> Occupancy:
    layout = cpu_state.layout
    occupants = tuple(
        ContainerPlan(
            name=_short_title(placed.container),
            exclusive_cpus=placed.placement.exclusive,
            cpus=placed.placement.exclusive | shared_cpus(cpu_state, placed),
            gpus=placed.container.gpus,
            devices=judge(cpu_state, placed),
            is_on_claims=bool(placed.placement.claimed),
        )
        for placed in cpu_state.placed.values()
    )
    if not layout.settings.pin_cpu:
        unpinned = (
            ContainerPlan(name=one.name, gpus=one.gpus, devices=one.devices) for one in occupants
        )
        return Occupancy(occupants=tuple(unpinned))
    return Occupancy(
        occupants=occupants,
        reserved=layout.reserved,
        free_isolated=layout.isolated - CpuSet(cpu_state.taken),
        idle=CpuSet.union(placed.placement.idle for placed in cpu_state.placed.values()),
        unavailable=layout.machine.cpus - layout.allowed,
        has_balloons=bool(layout.settings.balloons),
    )


def _short_title(container: Container) -> str:
    if container.is_balloon:
        return f"balloon {container.pod_name}"
    return f"{'claim ' * container.is_claim}{container.pod_name}/{container.name}"
