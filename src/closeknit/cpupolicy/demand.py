"""Decides which kinds of CPUs and memory a container gets, before a pool is chosen."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

from msgspec import Struct

from closeknit.cpupolicy.container import (
    NO_PREFERENCES,
    Container,
    CpuAllocation,
    DeviceHint,
    HintKind,
    Placement,
    Sharing,
)
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.memory_map import KINDS, ORDINARY
from closeknit.cpupolicy.permissions import (
    class_of,
    class_warnings,
    denied_cpus,
    irq_warnings,
    is_preserved,
    may_use_isolated,
    may_use_reserved,
)
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.scheduling import control_warnings, scheduling_warnings
from closeknit.cpupolicy.settings import Priority
from closeknit.model import wording
from closeknit.model.idset import CpuSet, NodeSet
from closeknit.model.machine import MemoryKind
from closeknit.model.pod import MILLI, Qos
from closeknit.model.reason import Reason
from closeknit.model.runtime import CLAIM_VARIABLE

_USUAL_MEMORY = frozenset([MemoryKind.DRAM, MemoryKind.PMEM])
_BEST_EFFORT_WIDTH = 2
_BURSTABLE_WIDTH = 4


class Anchor(IntEnum):
    """How strongly a container that shares CPUs resists a move to a wider pool."""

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
    unconfined: bool = False
    isolated: bool = False
    full_cores: bool = False
    priority: Priority = Priority.NONE
    cpu_class: str | None = None
    keep_off: tuple[int, ...] = ()  # CPUs to leave to others; each set contains the previous set
    keep: int = 0  # exclusive CPUs that it has, and must not lose to any preference
    because: Reason

    def __str__(self) -> str:
        parts = [wording.count(self.exclusive, "exclusive CPU")] if self.exclusive else []
        parts += [f"{self.millicores}m of shared CPU"] if self.millicores or not parts else []
        return wording.listing(parts)


def demand_of(layout: CpuLayout, container: Container) -> Demand:
    preferences, settings, cpu = container.preferences, layout.settings, container.resources.cpu
    namespace = container.namespace
    if container.claims:  # the policy names them, once it has looked them up
        return Demand(sharing=Sharing.NONE, because=Why.CLAIMED(claims=()))
    if is_preserved(layout, container):
        return Demand(sharing=Sharing.PRESERVED, because=Why.PRESERVED())
    if cause := _why_unconfined(layout, container):
        because = Why.SHARES_ALL(cause=cause)
        return Demand(sharing=Sharing.POOL, millicores=cpu, unconfined=True, because=because)
    if _is_reserved(layout, container):
        asks = preferences.reserved_cpus
        because = Why.ASKS_FOR_RESERVED() if asks else Why.RESERVED_NAMESPACE(namespace=namespace)
        return Demand(sharing=Sharing.RESERVED, millicores=cpu, because=because)
    if why := _why_shared(layout, container):
        return Demand(sharing=Sharing.POOL, millicores=cpu, because=why)
    count, fraction = divmod(cpu, MILLI)
    # The kernel moves no thread to or from an isolated CPU, so by default such a CPU comes alone.
    isolated = _said_or(preferences.isolated_cpus, settings.prefer_isolated and cpu == MILLI)
    cpu_class = class_of(layout, container)
    whole_cores = layout.classes and cpu_class and layout.classes.needs_whole_cores(cpu_class)
    why = Why.MIXED(count=count, millicores=fraction) if fraction else Why.EXCLUSIVE(count=count)
    if container.is_claim:
        why = Why.CLAIM_OWNS(count=count)
    return Demand(
        sharing=Sharing.POOL if fraction else Sharing.NONE,
        exclusive=count,
        millicores=fraction,
        isolated=(isolated or preferences.isolation_required)
        and may_use_isolated(layout, namespace),
        full_cores=settings.full_cores_only or bool(whole_cores),
        cpu_class=cpu_class,
        priority=preferences.priority or settings.default_priority,
        because=why,
    )


def _is_reserved(layout: CpuLayout, container: Container) -> bool:
    if (asks := container.preferences.reserved_cpus) is None:
        return layout.is_reserved_namespace(container.namespace)
    return asks and may_use_reserved(layout, container.namespace)


def _why_unconfined(layout: CpuLayout, container: Container) -> str | None:
    if is_preserved(layout, container):
        return None
    if container.is_own:
        return "it belongs to closeknit"
    if container.preferences.preserve_cpus:
        return "it may not be left unpinned"
    if not _is_reserved(layout, container):
        return None
    if layout.kept:
        return "no CPUs are reserved for it"
    # An amount that suits a worker would put etcd and the API server on one thread.
    if container.is_static and isinstance(layout.settings.reserved, int):
        return "it is in a static pod"
    return None


def cpus_beyond_pools(layout: CpuLayout, container: Container) -> CpuSet:
    """Return the CPUs that an unconfined container runs on, besides the free CPUs."""
    cpus = layout.reserved if may_use_reserved(layout, container.namespace) else CpuSet()
    if container.preferences.preserve_cpus:
        cpus |= layout.machine.cpus - layout.allowed - layout.machine.isolated_cpus
    return cpus


def may_keep(layout: CpuLayout, container: Container, had: Placement) -> bool:
    """Whether the settings still let a running container have the kind of CPUs that it has."""
    if had.claimed or container.claims:
        return bool(had.claimed and container.claims)
    if had.exclusive:
        return True
    if had.sharing is Sharing.PRESERVED:
        return is_preserved(layout, container)
    if had.unconfined != bool(_why_unconfined(layout, container)):
        return False
    if had.sharing is Sharing.RESERVED:
        return may_use_reserved(layout, container.namespace) and not layout.kept
    return True


def ignored_preferences(
    layout: CpuLayout, container: Container, is_exclusive: bool
) -> Iterator[Reason]:
    """Warn of the preferences that have no effect, wherever the container is placed."""
    asks = container.preferences is not NO_PREFERENCES or container.named_claims
    if not (asks or layout.settings.scheduling_classes):  # the settings may give it such a class
        return
    yield from denied_cpus(layout, container)
    yield from class_warnings(layout, container, is_exclusive)
    yield from irq_warnings(layout, container, is_exclusive)
    yield from container.preferences.ignored
    if container.preferences.balloon_type is not None and not layout.settings.balloons:
        yield Why.OTHER_POLICYS(names=("balloon.balloons",), policy="topology-aware")
    yield from scheduling_warnings(layout, container)
    yield from control_warnings(layout.settings, container)
    if container.named_claims and not container.claims:
        names = {CLAIM_VARIABLE + one.uid: None for one in container.named_claims}
        yield Why.CLAIM_IGNORED(variables=tuple(names))
    is_strict = anchor_of(container) is Anchor.FIXED and not container.is_claim
    if is_strict and not container.resources.memory_limit:
        yield Why.STRICT_WITHOUT_LIMIT()


def _said_or(preference: bool | None, default: bool) -> bool:
    return default if preference is None else preference


def _why_shared(layout: CpuLayout, container: Container) -> Reason | None:
    cpu, asks = container.resources.cpu, container.preferences.shared_cpus
    if container.qos is not Qos.GUARANTEED:
        return Why.NOT_GUARANTEED(qos=container.qos.value)
    if container.is_guest:
        return Why.POD_HAS_CPUS()
    if cpu < MILLI:
        return Why.LESS_THAN_ONE_CPU()
    if _said_or(asks, layout.settings.prefer_shared):
        return Why.ASKS_TO_SHARE() if asks else Why.SHARING_PREFERRED()
    if cpu > 2 * MILLI and cpu % MILLI and asks is None:
        return Why.NOT_WHOLE(millicores=cpu)
    return None


def useful_width(container: Container) -> int:
    """Return how many CPUs a container on shared CPUs should be able to run on.

    That is twice its request and at least a few CPUs, but no more than its limit. A container with
    a device counts its request only once, since staying near the device is worth more.
    """
    if container.qos is Qos.BEST_EFFORT:
        return _BEST_EFFORT_WIDTH
    resources = container.resources
    burst = resources.cpu if device_hints(container) else 2 * resources.cpu
    millicores = max(burst, _BURSTABLE_WIDTH * MILLI)
    return -(-min(millicores, resources.cpu_limit or millicores) // MILLI)


def device_hints(container: Container) -> tuple[DeviceHint, ...]:
    if not container.hints:
        return ()
    return tuple([hint for hint in container.hints if hint.kind is not HintKind.MOUNT])


def leading_hints(container: Container) -> tuple[DeviceHint, ...]:
    """Return the hints that count. A volume's disk must not pull a container away from its GPU."""
    if container.preferences.strict_hints:
        return container.hints
    return device_hints(container) or container.hints


def hinted_cpus(container: Container) -> int:
    cpus = 0
    for hint in leading_hints(container):
        cpus |= hint.cpus.bits
    return cpus


def anchor_of(container: Container) -> Anchor:
    if container.hints and container.preferences.strict_hints:
        return Anchor.FIXED
    is_drawn = device_hints(container) or container.preferences.affinity
    return Anchor.DRAWN if is_drawn else Anchor.LOOSE


def is_tied(placed: CpuAllocation) -> bool:
    """Whether a container could lose something by being placed anew."""
    container = placed.container
    has_own = placed.placement.exclusive or container.resources.huge_pages
    if placed.placement.sharing is Sharing.BALLOON and placed.placement.millicores >= MILLI:
        return True
    return bool(has_own) or (anchor_of(container) is not Anchor.LOOSE and not container.claims)


def memory_amounts(layout: CpuLayout, container: Container) -> dict[int, int]:
    """Return bytes by page size. A limit counts, since a container may use all of it.

    Without a limit the request counts, since pages stay near their CPUs while there is room. The
    balloons policy counts only limits, as upstream's does.
    """
    resources = container.resources
    size = resources.memory_limit or (0 if layout.settings.balloons else resources.memory)
    amounts = {ORDINARY: _beyond_claims(container, size)}
    if pages := resources.huge_pages:
        amounts |= {s: n for s, n in pages.items() if s in layout.memory.page_sizes}
    return amounts


def guaranteed_memory(container: Container) -> int:
    """Only exact figures can refuse a container. A Burstable request is an estimate."""
    if container.qos is not Qos.GUARANTEED:
        return 0
    return _beyond_claims(container, container.resources.memory)


def _beyond_claims(container: Container, size: int) -> int:
    return size - container.claimed_memory if size > container.claimed_memory else 0


def usable_mems(layout: CpuLayout, placed: CpuAllocation) -> NodeSet:
    """Return a container's memory nodes, with the other nodes that it or its GPUs may need."""
    memory, container, nodes = layout.memory, placed.container, placed.placement.mems.bits
    if not container.resources.memory_limit:  # no smaller set is sure to be large enough
        nodes |= memory.of_same_kinds(nodes)
    if container.may_use_pages:
        nodes |= memory.with_pages
    return NodeSet(nodes | memory.of_gpus(container.gpus) if container.gpus else nodes)


def memory_kinds(
    layout: CpuLayout,
    container: Container,
    cold: bool = False,
    usual: frozenset[MemoryKind] = _USUAL_MEMORY,
) -> frozenset[MemoryKind]:
    """Return the kinds of memory to use. A preferred kind that the machine lacks is skipped."""
    memory = layout.memory
    kinds = (container.preferences.memory_kinds or usual) & memory.kinds
    kinds = kinds or _USUAL_MEMORY & memory.kinds or frozenset(KINDS)
    pmem = MemoryKind.PMEM
    if cold and pmem in kinds and not memory.of_kinds([pmem]) & memory.movable_only:
        return kinds - {MemoryKind.DRAM}
    return kinds


def lacking_memory(layout: CpuLayout, wanted: Iterable[MemoryKind]) -> Iterator[Reason]:
    if lacking := [kind for kind in wanted if kind not in layout.memory.kinds]:
        yield Why.NO_SUCH_MEMORY(kinds=wording.listing(sorted(lacking), "or"))


def card_users(among: Iterable[CpuAllocation], cards: set[str]) -> Counter[str]:
    """Count each card's users. A container with all of several cards is most often a monitor."""
    lists = (placed.container.gpus for placed in among if placed.container.gpus)
    return Counter(c for gpus in lists if len(gpus) < 2 or cards.difference(gpus) for c in gpus)


def beside_gpus(
    layout: CpuLayout, among: Iterable[CpuAllocation], sites: Sequence[GpuSite], is_exclusive: bool
) -> tuple[int, ...]:
    """Return the CPUs that a container without a GPU leaves: by idle GPUs, then by any free share.

    Exclusive CPUs do not move when a GPU becomes free, so they also avoid busy GPUs.
    """
    users = card_users(among, {site.card for site in sites})
    idle = open_ = every = 0
    for site in sites:
        idle |= site.cpus if not users[site.card] else 0
        open_ |= site.cpus if users[site.card] < site.shares else 0
        every |= site.cpus
    if not (is_exclusive and layout.sharable.bits & ~every):
        every = open_
    return (idle, open_, every) if every else ()
