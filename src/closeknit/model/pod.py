"""A pod as the kubelet sees it, after the API server's defaulting."""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import StrEnum
from functools import lru_cache
from typing import TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.model import wording

CPU, MEMORY, HUGE_PAGES = "cpu", "memory", "hugepages-"
MILLI = 1000
CONFIG_SOURCE = "kubernetes.io/config.source"  # an annotation that the kubelet always overwrites
STATIC_SOURCES = ("file", "http")

# Resource name -> amount: millicores for `cpu`, else whole bytes or pieces, rounded up.
Amounts: TypeAlias = Mapping[str, int]


class Role(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"  # an init container that keeps running
    APP = "app"


class Qos(StrEnum):
    GUARANTEED = "Guaranteed"
    BURSTABLE = "Burstable"
    BEST_EFFORT = "BestEffort"


class ForeignValue(Struct, frozen=True):
    """A key of another object in the pod's namespace."""

    kind: str  # ConfigMap or Secret
    name: str
    key: str


class PodClaim(Struct, frozen=True):
    """An entry of `spec.resourceClaims`."""

    name: str  # what the pod's containers call it
    claim: str = ""  # the ResourceClaim; from a template, only once it has been created
    template: str = ""


class ClaimUse(Struct, frozen=True):
    """An entry of a container's `resources.claims`."""

    name: str  # of a PodClaim
    request: str = ""  # empty for all of the claim's requests


class ContainerSpec(Struct, frozen=True, kw_only=True):
    name: str
    role: Role = Role.APP
    is_privileged: bool = False
    requests: Amounts = field(default_factory=dict)
    limits: Amounts = field(default_factory=dict)
    claims: tuple[ClaimUse, ...] = ()
    allocated: Amounts | None = None  # from the status of a pod that already runs
    # Where ZE_FLAT_DEVICE_HIERARCHY may come from, the strongest first: its value, or a place that
    # may define it. Nothing else of the environment is kept.
    tile_hierarchy: tuple[str | ForeignValue, ...] = ()

    @property
    def in_force(self) -> Amounts:
        """During a resize, what was allocated stands in for what is requested."""
        return self.requests if self.allocated is None else self.allocated


class Pod(Struct, frozen=True, kw_only=True):
    name: str
    namespace: str = "default"
    uid: str = ""  # empty until the API server has seen it
    containers: tuple[ContainerSpec, ...]  # in admission order: init containers and sidecars first
    pod_requests: Amounts = field(default_factory=dict)  # `spec.resources`
    pod_limits: Amounts = field(default_factory=dict)
    claims: tuple[PodClaim, ...] = ()
    extended_claim: str = ""  # that the scheduler has made for extended resources of a DeviceClass
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    phase: str = "Pending"
    is_terminating: bool = False
    # Only the scheduler reads these three.
    priority: int = 0
    may_preempt: bool = True
    has_neighbour_rules: bool = False  # more than amounts decides which pods it can run beside

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def has_finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def has_pod_level_resources(self) -> bool:
        return bool(self.pod_requests or self.pod_limits)

    @property
    def is_static(self) -> bool:
        return self.annotations.get(CONFIG_SOURCE) in STATIC_SOURCES

    @property
    def qos(self) -> Qos:
        """Only CPU and memory count, and an amount of 0 counts as none."""
        parts = [(container.requests, container.limits) for container in self.containers]
        if self.has_pod_level_resources:
            parts = [(self.pod_requests, self.pod_limits)]
        pairs = [
            (requests.get(name, 0), limits.get(name, 0))
            for requests, limits in parts
            for name in (CPU, MEMORY)
        ]
        if not any(request or limit for request, limit in pairs):
            return Qos.BEST_EFFORT
        is_guaranteed = all(0 < limit == request for request, limit in pairs)
        return Qos.GUARANTEED if is_guaranteed else Qos.BURSTABLE

    def without(self, resources: Collection[str]) -> "Pod":
        """Return the pod as the device manager sees it, if claims serve these resources."""

        def rest(amounts: Amounts) -> Amounts:
            return {name: amount for name, amount in amounts.items() if name not in resources}

        containers = (
            replace(one, requests=rest(one.requests), limits=rest(one.limits))
            for one in self.containers
        )
        return replace(self, containers=tuple(containers)) if resources else self

    def total(self, amount_of: Callable[[ContainerSpec], int]) -> int:
        return peak((container.role, amount_of(container)) for container in self.containers)


def peak(amounts: Iterable[tuple[Role, int]]) -> int:
    """Return the most that a pod needs at once, while it runs or during an init container."""
    running = most = 0
    for role, amount in amounts:
        if role is Role.INIT:
            most = max(most, running + amount)
        else:
            running += amount
    return max(running, most)


def is_memory(resource: str) -> bool:
    return resource == MEMORY or resource.startswith(HUGE_PAGES)


def is_extended(resource: str) -> bool:
    """Whether the name has a vendor's domain, as a device plugin's resource does."""
    return "/" in resource and "kubernetes.io/" not in resource


@lru_cache(maxsize=16)  # every NUMA node has the same few sizes
def huge_pages_name(page_bytes: int) -> str:
    """Return the resource name for a page size, such as hugepages-2Mi."""
    return HUGE_PAGES + wording.binary_quantity(page_bytes)


def is_alive(pod: Pod | None) -> bool:
    return pod is not None and not pod.has_finished
