"""What kind of CPUs and memory a container is to have, wherever it ends up."""

from enum import IntEnum

from msgspec import Struct

from closeknit.model import wording
from closeknit.model.machine import MemoryKind
from closeknit.model.pod import MILLI, Qos
from closeknit.model.policy import Priority
from closeknit.model.wishes import HintKind
from closeknit.model.workload import DeviceHint, Sharing, Workload
from closeknit.placement.cpu_classes import class_of
from closeknit.placement.memory_map import KINDS, ORDINARY
from closeknit.placement.permissions import may_preserve, may_use_isolated, may_use_reserved
from closeknit.placement.policy import Policy

_USUAL_MEMORY = frozenset([MemoryKind.DRAM, MemoryKind.PMEM])


class Anchor(IntEnum):
    """How much a container that shares CPUs minds being moved to a wider pool."""

    LOOSE = 0
    DRAWN = 1  # by a device, or by an affinity of its own
    FIXED = 2  # by strict hints


class GpuSite(Struct, frozen=True):
    card: str
    cpus: int  # near it
    shares: int


class Demand(Struct, frozen=True, kw_only=True):
    sharing: Sharing
    exclusive: int = 0
    millicores: int = 0  # of the CPUs that it shares
    isolated: bool = False
    full_cores: bool = False
    priority: Priority = Priority.NONE
    cpu_class: str | None = None
    keep_off: tuple[int, ...] = ()  # CPUs to leave to others, each set holding the one before
    because: str


def demand_of(policy: Policy, workload: Workload) -> Demand:
    wishes, settings, cpu = workload.wishes, policy.settings, workload.resources.cpu
    namespace = workload.namespace
    if wishes.preserve_cpus and may_preserve(policy, namespace):
        return Demand(sharing=Sharing.PRESERVED, because="Its CPUs are left alone.")
    reserved = _said_or(wishes.reserved_cpus, policy.is_reserved_namespace(namespace))
    if reserved and may_use_reserved(policy, namespace):
        reason = "it asks to" if wishes.reserved_cpus else f"it is in {namespace}"
        because = f"It runs on the reserved CPUs, because {reason}."
        return Demand(sharing=Sharing.RESERVED, millicores=cpu, because=because)
    if cause := _why_shared(policy, workload):
        return Demand(sharing=Sharing.POOL, millicores=cpu, because=f"It shares CPUs: {cause}.")
    count, fraction = divmod(cpu, MILLI)
    # Several whole CPUs are isolated only on request: the kernel balances no load among them.
    isolated = _said_or(
        wishes.isolated_cpus, settings.prefer_isolated and (count == 1 or fraction > 0)
    )
    cpu_class = class_of(policy, workload)
    whole_cores = policy.classes and cpu_class and policy.classes.needs_whole_cores(cpu_class)
    rest = f" and shares {fraction}m" if fraction else ""
    return Demand(
        sharing=Sharing.POOL if fraction else Sharing.NONE,
        exclusive=count,
        millicores=fraction,
        isolated=(isolated or wishes.isolation_required) and may_use_isolated(policy, namespace),
        full_cores=settings.full_cores_only or bool(whole_cores),
        cpu_class=cpu_class,
        priority=wishes.priority or settings.default_priority,
        because=f"It is Guaranteed, and gets {wording.count(count, 'CPU')} of its own{rest}.",
    )


def _said_or(wish: bool | None, default: bool) -> bool:
    return default if wish is None else wish


def _why_shared(policy: Policy, workload: Workload) -> str | None:
    cpu, wish = workload.resources.cpu, workload.wishes.shared_cpus
    if workload.qos is not Qos.GUARANTEED:
        return f"it is {workload.qos}"
    if cpu < MILLI:
        return "it asks for less than one"
    if _said_or(wish, policy.settings.prefer_shared):
        return "it asks to" if wish else "preferSharedCPUs is set"
    if cpu > 2 * MILLI and cpu % MILLI and wish is None:
        return f"{cpu}m is more than 2 and not a whole number"
    return None


def leading_hints(workload: Workload) -> tuple[DeviceHint, ...]:
    """A volume's disk must not pull a container away from its GPU."""
    devices = tuple(hint for hint in workload.hints if hint.kind is not HintKind.MOUNT)
    return workload.hints if workload.wishes.strict_hints else devices or workload.hints


def hinted_cpus(workload: Workload) -> int:
    cpus = 0
    for hint in leading_hints(workload):
        cpus |= hint.cpus.bits
    return cpus


def anchor_of(workload: Workload) -> Anchor:
    if workload.hints and workload.wishes.strict_hints:
        return Anchor.FIXED
    drawn = workload.wishes.affinity or any(h.kind is not HintKind.MOUNT for h in workload.hints)
    return Anchor.DRAWN if drawn else Anchor.LOOSE


def memory_amounts(policy: Policy, workload: Workload) -> dict[int, int]:
    """By page size. The scheduler counts requests, so the limit only stands in for one."""
    resources = workload.resources
    pages = {s: n for s, n in resources.huge_pages.items() if s in policy.memory.page_sizes}
    return {ORDINARY: resources.memory or resources.memory_limit, **pages}


def memory_kinds(policy: Policy, workload: Workload, cold: bool = False) -> frozenset[MemoryKind]:
    """They are preferences, so a kind that the machine lacks is passed over."""
    memory = policy.memory
    present = frozenset(memory.kinds_in(memory.everything))
    kinds = (workload.wishes.memory_kinds or _USUAL_MEMORY) & present
    kinds = kinds or _USUAL_MEMORY & present or frozenset(KINDS)
    if (
        cold
        and MemoryKind.PMEM in kinds
        and not memory.of_kinds([MemoryKind.PMEM]) & memory.movable_only
    ):
        return kinds - {MemoryKind.DRAM}
    return kinds
