"""How the operator wants the node's GPUs to be offered."""

from enum import StrEnum

from msgspec import Struct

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


class GpuSettings(Struct, frozen=True, kw_only=True):
    shares: int = 1
    policy: Policy = Policy.NONE
    monitoring: Monitoring | None = None
    by_path: ByPath = ByPath.SINGLE
    allowed_ids: frozenset[int] = frozenset()
    denied_ids: frozenset[int] = frozenset()
    path_prefix: str = ""  # goes in front of every path that is handed out
