"""The objects of Dynamic Resource Allocation, as the API resource.k8s.io/v1 has them.

Only the fields that closeknit reads or writes are here. Quantities stay text.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from closeknit.model.devices import CPU_DRIVER as CPU_DRIVER
from closeknit.model.devices import GPU_DRIVER as GPU_DRIVER

API = "resource.k8s.io/v1"
RULE_VERSIONS = ("v1", "v1beta2", "v1alpha3")  # of DeviceTaintRule

NUMA_NODE = "resource.kubernetes.io/numaNode"
PCI_ADDRESS = "resource.kubernetes.io/pciBusID"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
NET_NUMA_NODE = "dra.net/numaNode"  # what drivers aligned by before there was a standard name


class _Part(Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class Metadata(_Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}


class NodeRequirement(_Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class NodeTerm(_Part, frozen=True):
    match_expressions: tuple[NodeRequirement, ...] = ()
    match_fields: tuple[NodeRequirement, ...] = ()


class NodeSelector(_Part, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class Attribute(_Part, frozen=True):
    """One field is set, or none for a list, which closeknit does not read."""

    number: int | None = field(name="int", default=None)
    flag: bool | None = field(name="bool", default=None)
    string: str | None = None
    version: str | None = None


class ValidRange(_Part, frozen=True):
    min: str
    max: str | None = None
    step: str | None = None


class RequestPolicy(_Part, frozen=True):
    default: str | None = None
    valid_range: ValidRange | None = None
    valid_values: tuple[str, ...] = ()


class Capacity(_Part, frozen=True):
    value: str
    request_policy: RequestPolicy | None = None


class Taint(_Part, frozen=True):
    key: str
    effect: str
    value: str = ""


class Counter(_Part, frozen=True):
    value: str


class CounterSet(_Part, frozen=True):
    name: str
    counters: Mapping[str, Counter] = {}


class CounterUse(_Part, frozen=True):
    counter_set: str
    counters: Mapping[str, Counter] = {}


class Device(_Part, frozen=True):
    name: str
    attributes: Mapping[str, Attribute] = {}
    capacity: Mapping[str, Capacity] = {}
    allow_multiple_allocations: bool = False
    taints: tuple[Taint, ...] = ()
    consumes_counters: tuple[CounterUse, ...] = ()
    # These three count only in a slice with `per_device_node_selection`.
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()


class Pool(_Part, frozen=True):
    name: str
    generation: int
    resource_slice_count: int


class SliceSpec(_Part, frozen=True):
    driver: str
    pool: Pool
    node_name: str = ""
    devices: tuple[Device, ...] = ()
    shared_counters: tuple[CounterSet, ...] = ()
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    per_device_node_selection: bool = False


class ResourceSlice(_Part, frozen=True):
    metadata: Metadata
    spec: SliceSpec


class Expression(_Part, frozen=True):
    expression: str


class Selector(_Part, frozen=True):
    cel: Expression


class ClassSpec(_Part, frozen=True):
    selectors: tuple[Selector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(_Part, frozen=True):
    metadata: Metadata
    spec: ClassSpec = ClassSpec()


class Toleration(_Part, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or self.value == taint.value)
        )


class CapacityRequests(_Part, frozen=True):
    requests: Mapping[str, str] = {}


class ExactRequest(_Part, frozen=True):
    """A request's `exactly`, or one entry of its `firstAvailable`, which alone has a name."""

    device_class_name: str
    name: str = ""
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    capacity: CapacityRequests = CapacityRequests()


class Request(_Part, frozen=True):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()


class Constraint(_Part, frozen=True):
    requests: tuple[str, ...] = ()  # empty for all
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(_Part, frozen=True):
    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()


class ClaimSpec(_Part, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class Result(_Part, frozen=True):
    """One device that the scheduler has allocated."""

    request: str  # REQUEST/ALTERNATIVE if it comes from `firstAvailable`
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    share_id: str = field(name="shareID", default="")
    consumed_capacity: Mapping[str, str] = {}

    @property
    def main_request(self) -> str:
        """The name by which a container and the kubelet know the request."""
        return self.request.partition("/")[0]


class Opaque(_Part, frozen=True):
    driver: str
    parameters: Any = None


class DeviceConfig(_Part, frozen=True):
    source: str = ""  # FromClass or FromClaim
    requests: tuple[str, ...] = ()  # empty for all
    opaque: Opaque | None = None


class AllocatedDevices(_Part, frozen=True):
    results: tuple[Result, ...] = ()
    config: tuple[DeviceConfig, ...] = ()


class Allocation(_Part, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()
    node_selector: NodeSelector | None = None  # None if every node reaches the devices


class Consumer(_Part, frozen=True):
    resource: str
    name: str
    uid: str


class ClaimStatus(_Part, frozen=True):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(_Part, frozen=True):
    metadata: Metadata
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()

    @property
    def title(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def results(self) -> tuple[Result, ...]:
        """The allocated devices, or none before the claim is allocated."""
        return self.status.allocation.devices.results if self.status.allocation else ()

    @property
    def pod_uids(self) -> tuple[str, ...]:
        """The pods that it is reserved for. Another kind of consumer is left out."""
        return tuple(one.uid for one in self.status.reserved_for if one.resource == "pods")

    def results_of(self, driver: str, pool: str) -> list[Result]:
        return [one for one in self.results if (one.driver, one.pool) == (driver, pool)]


class TaintSelector(_Part, frozen=True):
    driver: str = ""
    pool: str = ""
    device: str = ""
    # Only 1.34 has these two.
    device_class_name: str = ""
    selectors: tuple[Selector, ...] = ()


class TaintRuleSpec(_Part, frozen=True):
    taint: Taint
    device_selector: TaintSelector | None = None  # None selects nothing


class DeviceTaintRule(_Part, frozen=True):
    metadata: Metadata
    spec: TaintRuleSpec


class Node(Struct, frozen=True):
    name: str
    labels: Mapping[str, str] | None = None  # None if unknown
    allocatable: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    is_cordoned: bool = False


class DraObjects(Struct, frozen=True):
    """What the scheduler allocates from, as files or a cluster have it."""

    claims: tuple[ResourceClaim, ...] = ()
    templates: tuple[ResourceClaim, ...] = ()  # each as the claim that it makes
    classes: tuple[DeviceClass, ...] = ()
    slices: tuple[ResourceSlice, ...] = ()
    taint_rules: tuple[DeviceTaintRule, ...] = ()
    nodes: tuple[Node, ...] = ()

    def updated(self, later: "DraObjects") -> "DraObjects":
        """Add the later objects. Each replaces the earlier one of its name."""

        def merged(kind: str) -> tuple[Any, ...]:
            both = (*getattr(self, kind), *getattr(later, kind))
            return tuple({_identity(one): one for one in both}.values())

        return DraObjects(*map(merged, self.__struct_fields__))


def _identity(one: Any) -> object:
    if isinstance(one, Node):
        return one.name
    return (one.metadata.namespace, one.metadata.name) if one.metadata.name else id(one)


class Features(Struct, frozen=True, kw_only=True):
    """What a cluster keeps of a slice, and schedules correctly."""

    consumable_capacity: bool = False
    taints: bool = False
    # A 1.34 scheduler passes over every device once the slice's first device is full.
    needs_emptiest_first: bool = False
