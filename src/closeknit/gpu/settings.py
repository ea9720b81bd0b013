"""How the operator wants the node's GPUs to be offered."""

from enum import StrEnum

from msgspec import Struct

from closeknit.model.gpu import GpuKind

NAMESPACE = "gpu.intel.com"
CDI_KIND = "intel.cdi.k8s.io/gpu"
MAX_SHARES = 100_000  # one GPU's IDs then nearly fill the largest message that a kubelet takes


class Policy(StrEnum):
    NONE = "none"
    BALANCED = "balanced"
    PACKED = "packed"


class Monitoring(StrEnum):
    SINGLE = "single"
    SPLIT = "split"


class ByPath(StrEnum):
    SINGLE = "single"
    NONE = "none"
    ALL = "all"
    LINKS = "links"  # a folder of real links, for the granted GPUs alone


class LabelTarget(StrEnum):
    AUTO = "auto"  # NFD's feature file if its folder is there, else the node
    NFD = "nfd"
    NODE = "node"
    NONE = "none"


class PoolMatch(Struct, frozen=True, kw_only=True):
    """Every field that is given must hold, by any one of its values."""

    kind: GpuKind | None = None
    models: tuple[str, ...] = ()  # globs, in any case
    device_ids: frozenset[int] = frozenset()
    addresses: frozenset[str] = frozenset()
    drivers: frozenset[str] = frozenset()


class GpuPool(Struct, frozen=True, kw_only=True):
    name: str  # a whole resource name, such as gpu.intel.com/igpu
    match: PoolMatch = PoolMatch()
    shares: int = 1
    policy: Policy = Policy.NONE
    distinct: bool = False  # refuse to give one container the same GPU twice


class HealthSettings(Struct, frozen=True, kw_only=True):
    """Limits are in degrees Celsius. The kernel's own signals count whenever health is on."""

    temp_limit: int = 100
    gpu_temp_limit: int = 100
    memory_temp_limit: int = 100
    level_zero_socket: str | None = None
    xpumd_socket: str | None = None


class GpuSettings(Struct, frozen=True, kw_only=True):
    shares: int = 1
    policy: Policy = Policy.NONE
    monitoring: Monitoring | None = None
    by_path: ByPath = ByPath.SINGLE
    allowed_ids: frozenset[int] = frozenset()
    denied_ids: frozenset[int] = frozenset()
    path_prefix: str = ""  # goes in front of every path that is handed out
    distinct: bool = False
    pools: tuple[GpuPool, ...] = ()  # the first that matches; without one, a GPU's driver names it
    fractions: bool = False
    non_root_access: bool = False
    health: HealthSettings | None = None
    labels: LabelTarget = LabelTarget.AUTO
