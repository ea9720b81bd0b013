"""Pods and containers as the container runtime shows them, and what it is told in return."""

from collections.abc import Mapping

from msgspec import Struct, field

from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.pod import Qos
from closeknit.model.policy import SchedulingClass


class Cgroup(Struct, frozen=True, kw_only=True):
    """None is a value that the runtime left out."""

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
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)  # only the CPU policy's


class DeviceNode(Struct, frozen=True):
    path: str
    block: bool
    major: int
    minor: int


class BindMount(Struct, frozen=True):
    source: str
    destination: str


class RuntimeContainer(Struct, frozen=True, kw_only=True):
    """Its environment is left behind in the adapter: it may hold secrets."""

    id: str
    name: str
    pod: RuntimePod
    started: bool = False
    created_at: int = 0  # 0 before NRI 0.10
    labels: Mapping[str, str] = field(default_factory=dict)
    cgroup: Cgroup = Cgroup()
    cpus: CpuSet = EMPTY  # empty when it is not pinned
    mems: NodeSet = EMPTY
    devices: tuple[DeviceNode, ...] = ()  # those that it may write to
    mounts: tuple[BindMount, ...] = ()  # likewise


class Pinning(Struct, frozen=True):
    """None leaves a setting as it is."""

    cpus: CpuSet | None = None
    mems: NodeSet | None = None
    shares: int | None = None


class Adjustment(Struct, frozen=True):
    """For a container that is being created."""

    pinning: Pinning
    read_only_mount: BindMount | None = None
    scheduling: SchedulingClass | None = None
