"""What a pod's annotations ask for one of its containers. None is "not said"."""

from enum import StrEnum

from msgspec import Struct

from closeknit.model.machine import MemoryKind
from closeknit.model.policy import Level, Priority


class HintKind(StrEnum):
    DEVICE = "devices"
    MOUNT = "mounts"
    POD_RESOURCE = "pod-resources"


class PathRule(Struct, frozen=True):
    glob: bool  # otherwise prefixes
    paths: tuple[str, ...]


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


class AffinityRule(Struct, frozen=True):
    scope: Expression | None  # None is the container's own pod
    match: Expression
    weight: int  # negative for anti-affinity


class Wishes(Struct, frozen=True, kw_only=True):
    shared_cpus: bool | None = None
    isolated_cpus: bool | None = None
    isolation_required: bool = False
    reserved_cpus: bool | None = None
    priority: Priority | None = None
    hide_hyperthreads: bool = False
    unlimited_burstable: Level | None = None
    preserve_cpus: bool = False
    preserve_memory: bool = False
    memory_kinds: frozenset[MemoryKind] | None = None  # of DRAM, PMEM and HBM
    cold_start_seconds: float = 0
    cpu_class: str | None = None  # empty overrides the default with no class
    cpu_class_names_container: bool = False
    scheduling_class: str | None = None
    hint_kinds: frozenset[HintKind] = frozenset(HintKind)
    allowed_hint_paths: PathRule | None = None
    denied_hint_paths: PathRule | None = None
    strict_hints: bool = False
    pick_by_hints: bool = False
    affinity: tuple[AffinityRule, ...] = ()
    ignored: tuple[str, ...] = ()  # a sentence for each annotation that had no effect
    errors: tuple[str, ...] = ()  # the same for those that fail the container's creation
