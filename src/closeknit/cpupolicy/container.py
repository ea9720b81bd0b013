"""A container as the CPU policy sees it, with its annotations' preferences."""

import re
from collections.abc import Mapping
from enum import StrEnum
from fnmatch import translate

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.cpupolicy.settings import Expression, Level, Operator, Priority
from closeknit.model.devices import DeviceType
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.machine import MemoryKind
from closeknit.model.pod import Qos
from closeknit.model.reason import Reason
from closeknit.model.runtime import Cgroup, NamedClaim, shares_for


class HintKind(StrEnum):
    DEVICE = "devices"
    MOUNT = "mounts"
    POD_RESOURCE = "pod-resources"


class PathRule(Struct, frozen=True):
    glob: bool  # otherwise prefixes
    paths: tuple[str, ...]

    def matches(self, paths: tuple[str, ...]) -> bool:
        if not self.glob:
            return any(path.startswith(self.paths) for path in paths)
        return any(_fits(path, glob) for path in paths for glob in self.paths)


def _fits(path: str, glob: str) -> bool:
    """As in Go, a star stops at a slash."""
    if path.count("/") != glob.count("/"):
        return False
    # fnmatchcase would keep tens of thousands of pods' globs.
    return all(map(re.match, map(translate, glob.split("/")), path.split("/")))


class AffinityRule(Struct, frozen=True):
    scope: Expression | None  # None is the container's own pod
    match: Expression
    weight: int  # negative for anti-affinity


# Stands for the rules of a container that is known only from the journal or a node report.
UNKNOWN_AFFINITY = (AffinityRule(None, Expression((), Operator.ALWAYS_TRUE), 0),)


class IrqRequest(Struct, frozen=True):
    """Each entry is an interrupt's number, or a glob on its description."""

    claim: tuple[str, ...] = ()
    mask: tuple[str, ...] = ()
    mask_wins: bool = False  # the mode claim-first, in which the mask is applied last


class Preferences(Struct, frozen=True, kw_only=True):
    """What a pod's annotations ask for one of its containers. None means that they do not say."""

    shared_cpus: bool | None = None
    isolated_cpus: bool | None = None
    isolation_required: bool = False
    reserved_cpus: bool | None = None
    priority: Priority | None = None
    hide_hyperthreads: bool | None = None
    unlimited_burstable: Level | None = None
    preserve_cpus: bool = False
    preserve_memory: bool = False
    memory_kinds: frozenset[MemoryKind] | None = None  # of DRAM, PMEM and HBM
    cold_start_seconds: float = 0
    cpu_class: str | None = None  # empty overrides the default with no class
    cpu_class_names_container: bool = False
    scheduling_class: str | None = None
    rdt_class: str | None = None
    block_io_class: str | None = None
    balloon_type: str | None = None
    irqs: IrqRequest | None = None
    irqs_name_container: bool = False
    hint_kinds: frozenset[HintKind] = frozenset(HintKind)
    allowed_hint_paths: PathRule | None = None
    denied_hint_paths: PathRule | None = None
    strict_hints: bool = False
    pick_by_hints: bool = False
    affinity: tuple[AffinityRule, ...] = ()
    ignored: tuple[Reason, ...] = ()  # annotations that had no effect
    errors: tuple[Reason, ...] = ()  # annotations that fail the container's creation

    def allows_hint(self, *paths: str) -> bool:
        """Whether a device or volume with these names may give a hint. Allowing beats denying."""
        denied, allowed = self.denied_hint_paths, self.allowed_hint_paths
        return not (denied and denied.matches(paths)) or bool(allowed and allowed.matches(paths))


NO_PREFERENCES = Preferences()


class Resources(Struct, frozen=True, kw_only=True):
    """Amounts are in millicores and bytes, and 0 means that one is not set."""

    cpu: int = 0
    cpu_limit: int = 0
    memory: int = 0
    memory_limit: int = 0
    huge_pages: Mapping[int, int] = field(default_factory=dict)  # page size -> bytes


class DeviceHint(Struct, frozen=True):
    """Where one of a container's devices or volumes is. Each device has one hint."""

    kind: HintKind
    source: str  # a path, or a resource's name
    cpus: CpuSet  # near the device
    device: str = ""  # its name for users, such as card0 or mlx5_2; a GPU's is in `Container.gpus`
    type: DeviceType = DeviceType.OTHER


class PageNeed(Struct, frozen=True):
    """The huge pages of one size that a new container needs, and those that the kernel has free."""

    page_size: int
    size: int
    free: Mapping[int, int]  # bytes by NUMA node


_EXITED = " (exited)"
PROMISED = " (promised)"
CLAIMED = " (claimed)"
INFLATED = " (balloon)"


def exited_id(container_id: str) -> str:
    """Return the ID under which a container's allocation waits for its next instance."""
    return container_id.removesuffix(_EXITED) + _EXITED


class Container(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    pod_id: str
    pod_name: str
    pod_uid: str
    namespace: str
    qos: Qos
    resources: Resources
    cgroup: Cgroup = Cgroup()  # as the kubelet asked for it, before closeknit changed it
    created_with: Cgroup | None = None  # the cgroup before its first resize, if it has had one
    labels: Mapping[str, str] = field(default_factory=dict)
    pod_labels: Mapping[str, str] = field(default_factory=dict)
    preferences: Preferences = NO_PREFERENCES
    hints: tuple[DeviceHint, ...] = ()
    gpus: tuple[str, ...] = ()  # of every vendor, by the names in `hints`
    unlocated: tuple[tuple[str, DeviceType], ...] = ()  # its NICs and disks that give no hint
    page_needs: tuple[PageNeed, ...] = ()  # dropped once it is placed, as they go out of date
    may_use_pages: bool = False  # it may use huge pages that `resources` does not show
    pod_resources: Resources | None = None  # its whole pod's, until it has been given its part
    named_claims: tuple[NamedClaim, ...] = ()
    claims: tuple[str, ...] = ()  # of those, the ones that its pod has: the IDs of their holders
    claimed_memory: int = 0  # the part of its memory that they have booked already
    is_privileged: bool = False
    is_static: bool = False  # its pod is a static pod, as those of the control plane are
    is_own: bool = False  # it belongs to closeknit

    @property
    def has_part_of_pod(self) -> bool:
        """Whether it counts for less CPU than its cgroup shows, since that amount is its pod's."""
        return shares_for(self.resources.cpu) < (self.cgroup.shares or 0)

    @property
    def is_guest(self) -> bool:
        """Whether it runs on the CPUs of another container, which holds their pod's amount."""
        return not self.resources.cpu and self.qos is Qos.GUARANTEED and self.has_part_of_pod

    @property
    def is_reservation(self) -> bool:
        """Whether the runtime has yet to create the container, or its next instance."""
        return not self.pod_id or self.id.endswith(_EXITED)

    @property
    def has_exited(self) -> bool:
        return self.id.endswith(_EXITED)

    @property
    def is_promise(self) -> bool:
        """Whether it only holds the CPUs for a container's tokens of closeknit/cpus."""
        return self.id.endswith(PROMISED)

    @property
    def is_claim(self) -> bool:
        """Whether it owns a claim's CPUs and memory, for the claim's containers."""
        return self.id.endswith(CLAIMED)

    @property
    def is_balloon(self) -> bool:
        """Whether it owns the CPUs of a balloon, or of one part of it."""
        return self.id.endswith(INFLATED)

    @property
    def is_holder(self) -> bool:
        """Whether it belongs to no pod, and only owns CPUs for others."""
        return self.id.endswith((CLAIMED, INFLATED))

    def exited(self) -> "Container":
        """Return the container under an ID that no runtime knows, so that nothing is sent to it."""
        return replace(self, id=exited_id(self.id))

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.pod_name}/{self.name}"


class Sharing(StrEnum):
    """Which CPUs a container has besides its exclusive ones."""

    NONE = "none"
    POOL = "pool"
    BALLOON = "balloon"  # the one that `pool` names
    RESERVED = "reserved"
    PRESERVED = "preserved"  # the CPUs that it was created with


class Placement(Struct, frozen=True, kw_only=True):
    pool: str
    sharing: Sharing
    millicores: int = 0  # requested of the CPUs that it shares
    exclusive: CpuSet = EMPTY
    idle: CpuSet = EMPTY  # siblings of the exclusive CPUs, which no container may use
    claimed: CpuSet = EMPTY  # it runs on these, which are exclusive to its claims
    mems: NodeSet = EMPTY
    cpu_class: str | None = None
    unconfined: bool = False  # it shares the root pool, and CPUs outside the pools too
    group: str = ""  # a checksum of what its balloon type's `groupBy` gives
    why: tuple[Reason, ...] = ()
    warnings: tuple[Reason, ...] = ()  # the preferences that are not met

    @property
    def taken(self) -> int:
        """The CPUs that no other container may use."""
        return self.exclusive.bits | self.idle.bits


class CpuAllocation(Struct, frozen=True):
    container: Container
    placement: Placement
