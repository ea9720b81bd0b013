"""A container as the CPU policy sees it, and the place that it is given."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct, field

from closeknit.model.errors import CloseknitError
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.pod import Qos
from closeknit.model.runtime import Cgroup
from closeknit.model.wishes import HintKind, Wishes


class NotPlacedError(CloseknitError):
    """The container cannot be created or resized. The kubelet shows this text."""


class Resources(Struct, frozen=True, kw_only=True):
    """Millicores and bytes; 0 is "not set"."""

    cpu: int = 0
    cpu_limit: int = 0
    memory: int = 0
    memory_limit: int = 0
    huge_pages: Mapping[int, int] = field(default_factory=dict)  # page size -> bytes


class DeviceHint(Struct, frozen=True):
    kind: HintKind
    source: str  # a path, or a resource's name
    cpus: CpuSet  # those near it


class Workload(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    pod_id: str
    pod_name: str
    pod_uid: str
    namespace: str
    qos: Qos
    resources: Resources
    cgroup: Cgroup = Cgroup()  # as the kubelet asked for it, before any change of ours
    labels: Mapping[str, str] = field(default_factory=dict)
    pod_labels: Mapping[str, str] = field(default_factory=dict)
    wishes: Wishes = Wishes()
    hints: tuple[DeviceHint, ...] = ()
    gpus: tuple[str, ...] = ()  # cardN

    @property
    def is_hold(self) -> bool:
        """It stands in for a container that the runtime has yet to create."""
        return not self.pod_id

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.pod_name}/{self.name}"


class Sharing(StrEnum):
    """Which CPUs a container has besides its exclusive ones."""

    NONE = "none"
    POOL = "pool"
    RESERVED = "reserved"
    PRESERVED = "preserved"  # whichever it came with


class Placement(Struct, frozen=True, kw_only=True):
    pool: str
    sharing: Sharing
    millicores: int = 0  # its claim on the CPUs that it shares
    exclusive: CpuSet = EMPTY
    idle: CpuSet = EMPTY  # siblings of those that nobody may use
    mems: NodeSet = EMPTY
    cpu_class: str | None = None
    why: tuple[str, ...] = ()
    unmet: tuple[str, ...] = ()  # a sentence for each wish that could not be met


class Placed(Struct, frozen=True):
    workload: Workload
    placement: Placement
