"""The CPU policy's configuration: a TopologyAwarePolicy's or a BalloonsPolicy's `spec`."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, TypeAlias

from msgspec import Struct, field

from closeknit.cpuclass.config import ClassSettings
from closeknit.model.idset import CpuSet
from closeknit.model.machine import CoreKind, MemoryKind
from closeknit.model.pod import Qos
from closeknit.model.runtime import SchedulingClass
from closeknit.parse.schema import DERIVED, Section

Globs: TypeAlias = tuple[str, ...]

MODE_LABEL = "closeknit/cpu-policy-mode"  # on a node, it overrides `mode`
NO_RESERVATION = 0  # one core is kept from exclusive use, and no container is confined to it
RESERVED_TYPE, DEFAULT_TYPE = "reserved", "default"  # the built-in balloon types


class Mode(StrEnum):
    ENFORCE = "enforce"
    OBSERVE = "observe"  # decide as usual, and change nothing


class Level(StrEnum):
    SYSTEM = "system"
    PACKAGE = "package"
    DIE = "die"
    NUMA = "numa"
    L3 = "l3cache"


class Priority(StrEnum):
    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"
    NONE = "none"


class ClassSource(StrEnum):
    """Where a container's RDT or block I/O class comes from."""

    OFF = "off"
    ANNOTATION = "annotation"
    ANNOTATION_OR_QOS = "annotation or QoS"


class CpuChoice(Struct, frozen=True):
    """The CPUs that `cpuset:LIST` names, or that `exclude-cpuset:LIST` leaves out."""

    cpus: CpuSet
    excluded: bool = False

    def among(self, cpus: CpuSet) -> CpuSet:
        return cpus - self.cpus if self.excluded else self.cpus


class Operator(StrEnum):
    EQUALS = "Equals"
    NOT_EQUAL = "NotEqual"
    IN = "In"
    NOT_IN = "NotIn"
    MATCHES = "Matches"
    MATCHES_NOT = "MatchesNot"
    MATCHES_ANY = "MatchesAny"
    MATCHES_NONE = "MatchesNone"
    EXISTS = "Exists"
    NOT_EXIST = "NotExist"
    ALWAYS_TRUE = "AlwaysTrue"


class Expression(Struct, frozen=True):
    keys: tuple[str, ...]  # several for a joint key, such as ("pod/name", "name")
    operator: Operator
    values: tuple[str, ...] = ()
    separator: str = ":"  # joins the values of a joint key


class AllowedNamespaces(Struct, frozen=True, kw_only=True):
    """The namespaces that may use each resource. With None, or for a class left out, all may.

    The exceptions are preserved CPUs and real-time classes, which by default need privilege.
    """

    reserved_cpus: Globs | None = None
    isolated_cpus: Globs | None = None
    preserved_cpus: Globs | None = None
    interrupts: Globs | None = None
    cpu_classes: Mapping[str, Globs] = field(default_factory=dict)
    scheduling_classes: Mapping[str, Globs] = field(default_factory=dict)


@lru_cache(maxsize=1024)
def covers(globs: Globs | None, namespace: str) -> bool:
    # fnmatch makes each star an atomic group, so no pattern backtracks.
    return globs is None or any(fnmatchcase(namespace, glob) for glob in globs)


class Unit(StrEnum):
    """The parts of a machine that the balloons policy knows, the largest first."""

    SYSTEM = "system"
    PACKAGE = "package"
    DIE = "die"
    NUMA = "numa"
    L2 = "l2cache"
    CORE = "core"
    THREAD = "thread"


class IrqMode(StrEnum):
    SINK = "sink"  # the balloons take every interrupt that is not claimed
    ISOLATE = "isolate"  # they get only the interrupts that they claim


class Load(Struct, frozen=True):
    """Balloons with the same load keep off each other's cores or L2 caches."""

    name: str
    level: Unit
    overloads: bool = False  # then one balloon has only one CPU of each, too


class BalloonType(Struct, frozen=True, kw_only=True):
    """One entry of `balloonTypes`, with the policy's defaults filled in."""

    name: str
    # Which containers it takes.
    namespaces: Globs = ()
    expressions: tuple[Expression, ...] = ()
    # How large and how many. A maximum of 0 is none.
    min_cpus: int = 0
    max_cpus: int = 0
    min_balloons: int = 0
    max_balloons: int = 0
    is_forbidden: bool = False
    # Which containers share a balloon.
    group_by: tuple[str | Expression, ...] = ()  # pieces of text, and keys to look up
    spreads_pods: bool = False
    per_namespace: bool = False
    prefers_new: bool = False
    components: tuple[str, ...] = ()
    balances_components: bool = False
    # Which CPUs a balloon gets.
    devices: tuple[str, ...] = ()
    prefers_isolated: bool = False
    core_kind: CoreKind | None = None
    priority: Priority = Priority.NONE
    balances: bool = False
    spreads_on_cores: bool = False
    loads: tuple[Load, ...] = ()
    # What its containers get.
    borrows_in: Unit | None = None
    hides_hyperthreads: bool = False
    pins_memory: bool = True
    memory_kinds: frozenset[MemoryKind] = frozenset()
    cpu_class: str | None = None
    scheduling_class: str | None = None
    shows_containers: bool = False
    irq_claim: Globs = ()  # numbers too
    irq_mode: IrqMode | None = None

    @property
    def steers_interrupts(self) -> bool:
        return bool(self.irq_claim or self.irq_mode)


class BalloonSettings(Struct, frozen=True, kw_only=True):
    types: tuple[BalloonType, ...]  # in the order of matching, with the two built-in types
    preserve: tuple[Expression, ...] = ()
    confines_reserved: bool = True  # False if no setting names the reserved balloon or its CPUs
    # The CPUs near each path in `devices`. The node fills them in.
    located: Mapping[str, CpuSet] = field(default_factory=dict)

    def expressions(self) -> Iterator[Expression]:
        yield from self.preserve
        for one in self.types:
            yield from one.expressions
            yield from (piece for piece in one.group_by if not isinstance(piece, str))


class PolicySettings(Section, frozen=True, kw_only=True):
    """Each field is also a key of the file. `config` parses the keys that have their own syntax."""

    mode: Mode = Mode.ENFORCE
    reserved: CpuChoice | int = NO_RESERVATION  # an int is in millicores
    available: CpuChoice | None = None
    pin_cpu: bool = True
    pin_memory: bool = True
    prefer_isolated: bool = field(default=True, name="preferIsolatedCPUs")
    prefer_shared: bool = field(default=False, name="preferSharedCPUs")
    full_cores_only: bool = False
    colocate_pods: bool = False
    colocate_namespaces: bool = False
    reserved_namespaces: Globs = ()  # in addition to kube-system
    allowed_namespaces: AllowedNamespaces = AllowedNamespaces()
    default_priority: Priority = field(default=Priority.NONE, name="defaultCPUPriority")
    unlimited_burstable: Level = Level.PACKAGE
    scheduling_classes: Mapping[str, SchedulingClass] = {}
    namespace_scheduling: Mapping[str, str] = {}
    qos_scheduling: Mapping[Qos, str] = {}
    controllable_interrupts: Globs = ()  # none stands for all
    # The descriptions of the interrupts outside those globs. The node fills them in.
    withheld_interrupts: Annotated[Mapping[int, str], DERIVED] = {}
    balloons: Annotated[BalloonSettings | None, DERIVED] = None  # None is topology-aware
    classes: Annotated[ClassSettings | None, DERIVED] = None
    rdt: Annotated[ClassSource, DERIVED] = ClassSource.OFF
    block_io: Annotated[ClassSource, DERIVED] = ClassSource.OFF
    wants_topology: Annotated[bool, DERIVED] = False  # a NodeResourceTopology, as upstream writes
    pod_resource_api: Annotated[bool, DERIVED] = True  # it stands for the checkpoint too
    http_endpoint: Annotated[str | None, DERIVED] = None
