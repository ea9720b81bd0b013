"""Pods and containers as the container runtime shows them, and what it is told in return."""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct, field

from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.pod import MILLI, Qos

OWN_LABEL = ("app.kubernetes.io/name", "closeknit")
NO_QUOTA = -1
SHARES_PER_CPU = 1024
MIN_SHARES, MAX_SHARES = 2, 262_144


@lru_cache(maxsize=256)  # each update asks, and requests are alike
def shares_for(millicores: int) -> int:
    return min(max(millicores * SHARES_PER_CPU // MILLI, MIN_SHARES), MAX_SHARES)


class Cgroup(Struct, frozen=True, kw_only=True):
    """A container's cgroup settings. None means that the runtime left a value out."""

    shares: int | None = None
    quota: int | None = None
    period: int | None = None
    memory_limit: int | None = None
    huge_pages: Mapping[int, int] = field(default_factory=dict)  # page size -> bytes, none of 0
    oom_score_adj: int | None = None


class RuntimePod(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    uid: str
    namespace: str
    qos: Qos  # from its cgroup's parent
    cgroup_parent: str = ""  # the pod's own cgroup, as a path or a systemd slice
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)  # only the CPU policy's
    cgroup: Cgroup = Cgroup()  # for all its containers together; it may predate a resize
    is_static: bool = False
    is_own: bool = False  # it has OWN_LABEL


class DeviceNode(Struct, frozen=True):
    path: str
    block: bool
    major: int
    minor: int


class DeviceName(Struct, frozen=True):
    """A device that a container is given by name, as a UUID, a PCI address or a CDI name."""

    source: str  # the variable's name, or the CDI kind
    name: str


CLAIM_VARIABLE = "DRA_CPUSET_"  # and a claim's UID; then, for one of several requests, _REQUEST


class NamedClaim(Struct, frozen=True):
    """A claim for CPUs that a container's variables name. Any pod can set such a variable."""

    uid: str
    request: str = ""  # empty for all of the claim's requests
    cpus: CpuSet = EMPTY  # as the driver that prepared it has written them


class BindMount(Struct, frozen=True):
    source: str
    destination: str


class RuntimeContainer(Struct, frozen=True, kw_only=True):
    """Of the environment, which may contain secrets, only the names of devices are kept."""

    id: str
    name: str
    pod: RuntimePod
    started: bool = False
    is_privileged: bool = False
    created_at: int = 0  # 0 before NRI 0.10
    labels: Mapping[str, str] = field(default_factory=dict)
    cgroup: Cgroup = Cgroup()
    hides_huge_pages: bool = False  # then `cgroup` has none, whatever the container asks for
    cgroups_path: str = ""  # in the form of the runtime's cgroup driver
    cpus: CpuSet = EMPTY  # empty when it is not pinned
    mems: NodeSet = EMPTY
    devices: tuple[DeviceNode, ...] = ()  # only the writable devices
    device_names: tuple[DeviceName, ...] = ()
    named_claims: tuple[NamedClaim, ...] = ()
    mounts: tuple[BindMount, ...] = ()  # only the writable mounts
    read_only_paths: tuple[str, ...] = ()  # where the other bind mounts are in the container


class RuntimeView(Struct, frozen=True):
    """What the runtime tells at Synchronize, besides its containers."""

    name: str
    sandboxes: frozenset[str]  # their IDs; stopped sandboxes may be among them
    version: tuple[int, ...] = ()  # empty if it is unknown

    @property
    def forgets_updates(self) -> bool:
        """After its own restart, CRI-O shows each container as it was created."""
        return self.name.lower() in ("cri-o", "crio")


# A name's position is its number in NRI, which is not the kernel's.
SCHEDULER_POLICIES = ("none", "other", "fifo", "rr", "batch", "iso", "idle", "deadline")

SCHEDULER_FLAGS = (
    "reset-on-fork",
    "reclaim",
    "dl-overrun",
    "keep-policy",
    "keep-params",
    "util-clamp-min",
    "util-clamp-max",
)

IO_CLASSES = ("none", "rt", "be", "idle")


class SchedulingClass(Struct, frozen=True, kw_only=True):
    """A process's scheduling settings, named as in the configuration. None changes nothing."""

    name: str
    policy: str | None = None
    priority: int | None = None
    flags: tuple[str, ...] = ()
    nice: int | None = None
    runtime: int | None = None
    deadline: int | None = None
    period: int | None = None
    io_class: str | None = None
    io_priority: int | None = None

    @property
    def is_real_time(self) -> bool:
        return self.policy in ("fifo", "rr", "deadline") or self.io_class == "rt"


class Pinning(Struct, frozen=True):
    """A container's cpuset, CPU shares and CPU quota. None leaves a setting as it is."""

    cpus: CpuSet | None = None
    mems: NodeSet | None = None
    shares: int | None = None
    quota: int | None = None


class CgroupReading(Struct, frozen=True):
    """The cpuset and CPU weight that a container was found to have."""

    cpus: CpuSet
    mems: NodeSet
    shares: int | None = None  # from cgroup v1, or from the runtime
    weight: int | None = None  # from cgroup v2


class Adjustment(Struct, frozen=True):
    """The changes to a container that is being created."""

    pinning: Pinning
    read_only_mount: BindMount | None = None
    scheduling: SchedulingClass | None = None
    env: Mapping[str, str] = {}
    rdt_class: str | None = None
    block_io_class: str | None = None


DOMAIN = "resource-policy.nri.io"  # part of the key of each preference annotation
# Finds the keys that have the domain, and those whose author may have meant it.
NEAR_DOMAIN = r"nri[.-]|[.-]nri|resources?[-_.]?(?:polic|manager)"
STATED_RESOURCES = "noderesource.dev/resources"
MAX_POLICY_KEYS = 512  # of one pod
MAX_NEAR_KEYS = 32  # that are checked for a misspelt domain
