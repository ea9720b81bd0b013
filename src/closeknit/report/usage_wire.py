"""The usage in a node report. Names, order and defaults are fixed: see `wire`."""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import field
from msgspec.structs import asdict, replace

from closeknit.allocator.claims import ClaimedCpus, ClaimedGpu, ClaimKey, PreparedClaim
from closeknit.cpupolicy.container import (
    UNKNOWN_AFFINITY,
    Container,
    CpuAllocation,
    DeviceHint,
    HintKind,
    Placement,
    Preferences,
    Resources,
    Sharing,
)
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import Level, Operator, Priority
from closeknit.cpupolicy.topology_aware.sharers import moved_from
from closeknit.gpu.fractions.allocation import AllocationKey, DeviceAllocation, GpuShare
from closeknit.model.devices import DeviceType
from closeknit.model.idset import EMPTY, IdSet
from closeknit.model.kubelet import Assignments, MemoryBlock, NodeMemory, Owner
from closeknit.model.machine import MemoryKind
from closeknit.model.pod import Qos, Role
from closeknit.model.runtime import Cgroup
from closeknit.model.tokens import HeldTokens
from closeknit.report.node import NodeUsage
from closeknit.report.wire import Wire, convert


class _MemoryBlock(Wire, frozen=True):
    nodes: IdSet
    resource: str
    size: int


class _NodeMemory(Wire, frozen=True):
    allocatable: Mapping[str, int]
    free: Mapping[str, int]
    assignments: int
    group: IdSet


class _Assignments(Wire, frozen=True):
    devices: Mapping[Owner, Mapping[str, frozenset[str]]] = {}
    cpus: Mapping[Owner, IdSet] = {}
    memory: Mapping[Owner, tuple[_MemoryBlock, ...]] = {}
    node_memory: Mapping[int, _NodeMemory] = {}


class _Resources(Wire, frozen=True):
    cpu: int = 0
    cpu_limit: int = 0
    memory: int = 0
    memory_limit: int = 0
    huge_pages: Mapping[int, int] = {}


class _Cgroup(Wire, frozen=True):
    shares: int | None = None
    quota: int | None = None
    period: int | None = None
    memory_limit: int | None = None
    huge_pages: Mapping[int, int] = {}
    oom_score_adj: int | None = None


class _Expression(Wire, frozen=True):
    keys: tuple[str, ...]
    operator: Operator


class _AffinityRule(Wire, frozen=True):
    scope: _Expression | None
    match: _Expression
    weight: int


class _Preferences(Wire, frozen=True):
    shared_cpus: bool | None = None
    isolated_cpus: bool | None = None
    isolation_required: bool = False
    reserved_cpus: bool | None = None
    priority: Priority | None = None
    hide_hyperthreads: bool | None = None
    unlimited_burstable: Level | None = None
    preserve_cpus: bool = False
    preserve_memory: bool = False
    memory_kinds: frozenset[MemoryKind] | None = None
    cold_start_seconds: float = 0
    cpu_class: str | None = None
    cpu_class_names_container: bool = False
    hint_kinds: frozenset[HintKind] = frozenset(
        [HintKind.DEVICE, HintKind.MOUNT, HintKind.POD_RESOURCE]
    )
    strict_hints: bool = False
    pick_by_hints: bool = False
    affinity: tuple[_AffinityRule, ...] = ()


class _DeviceHint(Wire, frozen=True):
    kind: HintKind
    source: str
    cpus: IdSet
    device: str = ""
    type: DeviceType = DeviceType.OTHER


class _Container(Wire, frozen=True):
    id: str
    name: str
    pod_id: str
    pod_name: str
    pod_uid: str
    namespace: str
    qos: Qos
    resources: _Resources
    cgroup: _Cgroup = _Cgroup()
    preferences: _Preferences = field(default=_Preferences(), name="wishes")
    hints: tuple[_DeviceHint, ...] = ()
    gpus: tuple[str, ...] = ()
    pod_resources: _Resources | None = None
    is_privileged: bool = False
    is_static: bool = False
    is_own: bool = False
    claims: tuple[str, ...] = ()
    claimed_memory: int = 0


class _Placement(Wire, frozen=True):
    pool: str
    sharing: Sharing
    millicores: int = 0
    exclusive: IdSet = EMPTY
    idle: IdSet = EMPTY
    mems: IdSet = EMPTY
    cpu_class: str | None = None
    unmet: tuple[str, ...] = ()  # the names of the warnings' codes
    unconfined: bool = False
    claimed: IdSet = EMPTY
    group: str = ""
    moved_from: str = ""  # the pool that it returns to when there is room


class _CpuAllocation(Wire, frozen=True):
    container: _Container = field(name="workload")
    placement: _Placement


class _GpuShare(Wire, frozen=True):
    gpu: str
    millicores: int = 0
    memory: int = 0
    tiles: tuple[int, ...] = ()


class _DeviceAllocation(Wire, frozen=True):
    key: AllocationKey
    pod: str
    role: Role
    position: int
    ids: tuple[str, ...]
    shares: tuple[_GpuShare, ...]
    confirmed: bool = False


class _HeldTokens(Wire, frozen=True):
    ids: frozenset[str]
    pod: str = ""
    is_init: bool = False
    was_created: bool = False


class _ClaimedGpu(Wire, frozen=True, kw_only=True):
    request: str
    name: str
    is_admin: bool = False
    share: _GpuShare
    shares: int | None


class _ClaimedCpus(Wire, frozen=True, kw_only=True):
    request: str
    name: str
    is_admin: bool = False
    numa: int
    count: int
    cpus: IdSet
    memory: int = 0
    cpu_class: str | None = None
    isolated: bool | None = None
    priority: str | None = None


class _PreparedClaim(Wire, frozen=True):
    key: ClaimKey
    namespace: str
    name: str
    pod_uids: tuple[str, ...]
    gpus: tuple[_ClaimedGpu, ...] = ()
    cpus: tuple[_ClaimedCpus, ...] = ()


class Usage(Wire, frozen=True):
    assignments: _Assignments = _Assignments()
    pod_names: Mapping[str, str] = {}
    placed: tuple[_CpuAllocation, ...] = ()
    allocations: tuple[_DeviceAllocation, ...] = field(default=(), name="claims")
    tokens: tuple[tuple[Owner, _HeldTokens], ...] = ()
    claims: tuple[_PreparedClaim, ...] = field(default=(), name="prepared")  # since format 2


_UNKNOWN_AFFINITY = tuple(convert(rule, _AffinityRule) for rule in UNKNOWN_AFFINITY)


def to_wire(usage: NodeUsage) -> Usage:
    return Usage(
        assignments=convert(usage.assignments, _Assignments),
        pod_names=usage.pod_names,
        placed=tuple(map(_without_pod_text, usage.placed)),  # unsorted: their order breaks ties
        allocations=tuple(
            convert(allocation, _DeviceAllocation)
            for allocation in sorted(usage.allocations, key=lambda allocation: allocation.key)
        ),
        tokens=tuple((owner, convert(one, _HeldTokens)) for owner, one in usage.tokens.items()),
        claims=tuple(map(_claim_to_wire, usage.claims)),
    )


def _claim_to_wire(claim: PreparedClaim) -> _PreparedClaim:
    gpus = (convert(one, _ClaimedGpu) for one in claim.devices if isinstance(one, ClaimedGpu))
    cpus = (convert(one, _ClaimedCpus) for one in claim.devices if isinstance(one, ClaimedCpus))
    return replace(convert(claim, _PreparedClaim), gpus=tuple(gpus), cpus=tuple(cpus))


def _without_pod_text(placed: CpuAllocation) -> _CpuAllocation:
    """Text that a pod's author wrote stays on the node.

    To predict which containers move, the scheduler only has to know that a container has affinity
    rules, hints or warnings, and where it was moved from.
    """
    container = convert(placed.container, _Container)
    preferences = container.preferences
    if preferences.affinity:
        preferences = replace(preferences, affinity=_UNKNOWN_AFFINITY)
    hints = dict.fromkeys(
        replace(hint, source="") if hint.kind is HintKind.MOUNT else hint
        for hint in container.hints
    )
    unmet = tuple(warning.code.name for warning in placed.placement.warnings)
    placement = convert(placed.placement, _Placement)
    return _CpuAllocation(
        replace(container, preferences=preferences, hints=tuple(hints)),
        replace(placement, unmet=unmet, moved_from=moved_from(placed.placement)),
    )


def from_wire(usage: Usage) -> NodeUsage:
    """The scheduler decodes usages all day, and `convert` would rebuild every map and set."""
    assigned = usage.assignments
    return NodeUsage(
        assignments=Assignments(
            devices=assigned.devices,
            cpus=assigned.cpus,
            memory={
                owner: tuple([MemoryBlock(one.nodes, one.resource, one.size) for one in blocks])
                for owner, blocks in assigned.memory.items()
            },
            node_memory={at: convert(one, NodeMemory) for at, one in assigned.node_memory.items()},
        ),
        pod_names=usage.pod_names,
        placed=tuple(
            CpuAllocation(_container(one.container), _placement(one.placement))
            for one in usage.placed
        ),
        allocations=tuple(map(_device_allocation, usage.allocations)),
        tokens={owner: convert(one, HeldTokens) for owner, one in usage.tokens},
        claims=tuple(map(_prepared_claim, usage.claims)),
    )


def _prepared_claim(wire: _PreparedClaim) -> PreparedClaim:
    gpus = (convert(one, ClaimedGpu) for one in wire.gpus)
    cpus = (convert(one, ClaimedCpus) for one in wire.cpus)
    return PreparedClaim(
        key=wire.key,
        namespace=wire.namespace,
        name=wire.name,
        pod_uids=wire.pod_uids,
        devices=(*gpus, *cpus),
    )


def _container(wire: _Container) -> Container:
    resources, cgroup = wire.resources, wire.cgroup
    return Container(
        id=wire.id,
        name=wire.name,
        pod_id=wire.pod_id,
        pod_name=wire.pod_name,
        pod_uid=wire.pod_uid,
        namespace=wire.namespace,
        qos=wire.qos,
        resources=Resources(
            cpu=resources.cpu,
            cpu_limit=resources.cpu_limit,
            memory=resources.memory,
            memory_limit=resources.memory_limit,
            huge_pages=resources.huge_pages,
        ),
        cgroup=Cgroup(
            shares=cgroup.shares,
            quota=cgroup.quota,
            period=cgroup.period,
            memory_limit=cgroup.memory_limit,
            huge_pages=cgroup.huge_pages,
            oom_score_adj=cgroup.oom_score_adj,
        ),
        preferences=_preferences(wire.preferences),
        hints=tuple([DeviceHint(h.kind, h.source, h.cpus, h.device, h.type) for h in wire.hints]),
        gpus=wire.gpus,
        pod_resources=convert(wire.pod_resources, Resources) if wire.pod_resources else None,
        is_privileged=wire.is_privileged,
        is_static=wire.is_static,
        is_own=wire.is_own,
        claims=wire.claims,
        claimed_memory=wire.claimed_memory,
    )


@lru_cache(maxsize=256)  # most containers have the same preferences, and can share them
def _preferences(wire: _Preferences) -> Preferences:
    return replace(Preferences(**asdict(wire)), affinity=UNKNOWN_AFFINITY if wire.affinity else ())


def _placement(wire: _Placement) -> Placement:
    home = wire.moved_from
    return Placement(
        pool=wire.pool,
        sharing=wire.sharing,
        millicores=wire.millicores,
        exclusive=wire.exclusive,
        idle=wire.idle,
        mems=wire.mems,
        cpu_class=wire.cpu_class,
        unconfined=wire.unconfined,
        claimed=wire.claimed,
        group=wire.group,
        why=(Why.MOVED_FROM_FULL(pool=wire.pool, before=home),) if home else (),
        warnings=tuple([Why.RECORDED(text=f"{code}.") for code in wire.unmet]),
    )


def _device_allocation(wire: _DeviceAllocation) -> DeviceAllocation:
    return DeviceAllocation(
        key=wire.key,
        pod=wire.pod,
        role=wire.role,
        position=wire.position,
        ids=wire.ids,
        shares=tuple([GpuShare(s.gpu, s.millicores, s.memory, s.tiles) for s in wire.shares]),
        confirmed=wire.confirmed,
    )
