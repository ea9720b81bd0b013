"""The GPU plugin's settings, and the pool that they put each GPU in."""

from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct, field

from closeknit.model.gpu import Gpu, GpuKind
from closeknit.parse.schema import DERIVED, Section

NAMESPACE = "gpu.intel.com"
CDI_KIND = "intel.cdi.k8s.io/gpu"
MAX_SHARES = 100_000  # one GPU's IDs then nearly fill the largest message that a kubelet takes


class AllocationPolicy(StrEnum):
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
    LINKS = "links"  # a directory of real links, for the allocated GPUs only


class LabelTarget(StrEnum):
    AUTO = "auto"  # NFD's feature file if its directory is there, else the node
    NFD = "nfd"
    NODE = "node"
    NONE = "none"


class PoolMatch(Struct, frozen=True, kw_only=True):
    """A GPU matches if it has one of the values of every field that is set."""

    kind: GpuKind | None = None
    models: tuple[str, ...] = ()  # case-insensitive globs
    device_ids: frozenset[int] = frozenset()
    addresses: frozenset[str] = frozenset()
    drivers: frozenset[str] = frozenset()


class Sharing(Section, frozen=True, kw_only=True):
    """The options that a pool inherits from the general settings, and may override."""

    shares: Annotated[int, Meta(ge=1, le=MAX_SHARES)] = field(default=1, name="sharedDevNum")
    policy: AllocationPolicy = field(
        default=AllocationPolicy.NONE, name="preferredAllocationPolicy"
    )
    # Refuse to give one container the same GPU twice.
    distinct: bool = field(default=False, name="distinctGPUs")


class GpuPool(Sharing, frozen=True, kw_only=True):
    name: str  # a full resource name, such as gpu.intel.com/igpu
    match: PoolMatch = PoolMatch()


_Celsius: TypeAlias = Annotated[int, Meta(ge=1, le=200)]


class HealthSettings(Section, frozen=True, kw_only=True):
    """What is opt-in. The driver's own verdicts, such as wedged, count without these."""

    temp_limit: _Celsius = 100
    gpu_temp_limit: _Celsius = 100
    memory_temp_limit: _Celsius = 100
    level_zero_socket: str | None = None
    xpumd_socket: str | None = None


class GpuSettings(Sharing, frozen=True, kw_only=True):
    """Each field is also a key of the file. `config` parses the keys that have their own syntax."""

    monitoring: Annotated[Monitoring | None, DERIVED] = None
    by_path: ByPath = field(default=ByPath.SINGLE, name="bypathMode")
    allowed_ids: frozenset[int] = frozenset()
    denied_ids: frozenset[int] = frozenset()
    path_prefix: Annotated[str, DERIVED] = ""  # goes in front of every path that a container gets
    withheld: Annotated[str, DERIVED] = ""  # why no GPU is offered, although labels are published
    # A GPU goes to the first pool that matches it, or else to the resource named after its driver.
    pools: Annotated[tuple[GpuPool, ...], DERIVED] = ()
    fractions: bool = field(default=False, name="resourceManager")
    non_root_access: bool = False
    health: HealthSettings | None = None
    labels: LabelTarget = LabelTarget.AUTO


def driver_of(gpu: Gpu) -> str:
    return gpu.driver or "i915"


def full_name(resource: str) -> str:
    return resource if "/" in resource else f"{NAMESPACE}/{resource}"


def pool_named(name: str, settings: GpuSettings) -> GpuPool:
    """Return the pool of a resource. A driver's resource has the general settings."""
    name = full_name(name)
    configured = (pool for pool in settings.pools if pool.name == name)
    return next(configured, None) or GpuPool(
        name=name, shares=settings.shares, policy=settings.policy, distinct=settings.distinct
    )


def pool_of(gpu: Gpu, settings: GpuSettings) -> GpuPool:
    matching = (pool for pool in settings.pools if _matches(pool.match, gpu))
    return next(matching, None) or pool_named(driver_of(gpu), settings)


def _matches(match: PoolMatch, gpu: Gpu) -> bool:
    model = (gpu.model or "").lower()
    # Arc B580, Intel Arc B580 or B580. One ID may stand for two models, as in Arc Pro A40/A50.
    names = (model, f"intel {model}", short := model.rpartition(" ")[2], *short.split("/"))
    is_named = any(fnmatchcase(name, glob.lower()) for glob in match.models for name in names)
    return (
        match.kind in (None, gpu.kind)
        and (not match.models or is_named)
        and (not match.device_ids or gpu.device in match.device_ids)
        and (not match.addresses or gpu.address in match.addresses)
        and (not match.drivers or driver_of(gpu) in match.drivers)
    )


class LabelSettings(Struct, frozen=True):
    memory_override: int = 0  # bytes, for a GPU whose amount cannot be read
    memory_reserved: int = 0  # bytes, taken off each amount that was read
    pci_grouping_level: int = 0
