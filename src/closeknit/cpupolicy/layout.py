"""A configuration applied to a machine: everything that no decision changes.

That includes the tree of pools: the machine, its sockets, and their dies, NUMA nodes and L3 caches.
For speed, CPU sets are plain integers in the pools and in the rest of this package's inner loops.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import gcd
from typing import TypeAlias

from closeknit.cpuclass.hardware import PowerHardware
from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.memory_map import MemoryMap
from closeknit.cpupolicy.settings import NO_RESERVATION, Level, PolicySettings, Priority, covers
from closeknit.model.errors import InputError
from closeknit.model.idset import CpuSet
from closeknit.model.machine import CoreKind, Machine
from closeknit.model.pod import MILLI

_Unit: TypeAlias = tuple[str, int]  # name, CPUs


class CpuLayout:
    """Raises InputError if the settings do not suit the machine. `where` names their source.

    The settings may name CPUs that are offline, since those come and go under a running node.
    """

    class_domain = "cpuclass.resource-policy.nri.io/"  # of the classes' extended resources

    def __init__(
        self,
        machine: Machine,
        settings: PolicySettings,
        where: str = "cpuPolicy",
        hardware: PowerHardware | None = None,
    ) -> None:
        self.machine = machine
        self.settings = settings
        self.where = where
        self.departures: list[str] = []  # from the settings, which the machine has forced
        self.allowed = self._allowed()
        self.reserved = self._reserved()
        # The reserved CPUs that all containers share, and that only exclusive use is denied.
        self.kept = self.reserved if settings.reserved == NO_RESERVATION else CpuSet()
        self.isolated = machine.isolated_cpus & self.allowed - self.reserved
        self.sharable = self.allowed - self.reserved - self.isolated
        self.pools = build_pools(machine)
        self.root = self.pools[-1]
        self.pool_named = {pool.name: pool for pool in self.pools}
        self.cores = [core.cpus.bits for core in machine.cores]
        self.threads = max(map(int.bit_count, self.cores), default=1)  # of the widest core
        self.core_step = gcd(*map(int.bit_count, self.cores))  # whole cores are a multiple of it
        # By pool: the most CPUs that a container's width asks of it. An idle pool always has them.
        sizes = ((pool.cpus & (self.sharable | self.kept).bits).bit_count() for pool in self.pools)
        self.most_width = [min(size, max(size // 2, 2)) for size in sizes]
        self.memory = MemoryMap(machine)
        self.by_priority = self._by_priority()
        self.hardware = hardware
        self.classes = None
        if settings.classes:
            from closeknit.cpuclass.classes import Classes

            self.classes = Classes(
                settings.classes,
                machine,
                hardware or PowerHardware(),
                allowed=self.allowed,
                reserved=self.reserved,
                where=where,
            )
        self.warnings = list(self.classes.warnings) if self.classes else []

    def _error(self, field: str, problem: str, fix: str) -> InputError:
        return InputError(f"{self.where}: {field}", problem, fix)

    def _allowed(self) -> CpuSet:
        online, listed = self.machine.cpus, self.settings.available
        allowed = listed.among(online) & online if listed else online
        if not allowed and online and (offline := self._offline_available()):
            self.departures.append(f"The available CPUs {offline} are offline, so {online} serve.")
            return online
        if not allowed:
            fix = f"Choose from the CPUs {online}" if online else "Give the whole of a node's /sys"
            raise self._error("availableResources.cpu", "leaves no online CPU", fix)
        return allowed

    def _offline_available(self) -> CpuSet:
        offline, listed = self.machine.offline_cpus, self.settings.available
        return listed.among(offline) & offline if listed else offline

    def _reserved(self) -> CpuSet:
        field, wanted = "reservedResources.cpu", self.settings.reserved
        ordinary = self.allowed - self.machine.isolated_cpus
        offline = self._offline_available()
        if wanted == NO_RESERVATION:
            usable = ordinary or CpuSet.of([self.allowed.first])
            return next(core.cpus & usable for core in self.machine.cores if core.cpus & usable)
        if isinstance(wanted, int):
            count = -(-wanted // MILLI)
            by_core = (cpu for core in self.machine.cores for cpu in core.cpus & ordinary)
            reserved = CpuSet.of(islice(by_core, count))
            if len(reserved) + len(offline) < count:
                problem = f"asks for {count} CPUs, and {len(ordinary)} are available"
                raise self._error(field, problem, "Reserve fewer; for CPU ids write cpuset:LIST")
            missing = offline if len(reserved) < count else CpuSet()
        else:
            reserved = wanted.among(self.allowed | offline)
            missing = reserved & offline
        if missing and not (reserved := reserved - missing):
            reserved = CpuSet.of([(ordinary or self.allowed).first])
            self.departures.append(
                f"The reserved CPUs {missing} are offline, so CPU {reserved} is reserved instead."
            )
        fix = f"Choose from the CPUs {ordinary}"
        if not reserved:
            raise self._error(field, "reserves no CPU", fix)
        if outside := reserved - self.allowed:
            raise self._error(field, f"the CPUs {outside} are not online and available", fix)
        if reserved - ordinary and len(reserved) > 1:
            problem = "may hold an isolated CPU only if that is all it holds"
            raise self._error(field, problem, fix)
        return reserved

    def _by_priority(self) -> dict[Priority, list[int]]:
        """Return the CPU sets to try in turn for each priority, or nothing if cores are equal."""
        machine = self.machine
        low = machine.cpus_of_kind(CoreKind.EFFICIENT)
        high = machine.cpus - low
        if low:
            usual = [high.bits, low.bits]
            return dict.fromkeys(Priority, usual) | {Priority.LOW: usual[::-1]}
        # Speed Select gives some cores of a socket a higher base frequency than the others.
        for package in machine.packages:
            cores = [core for core in machine.cores if core.package == package.id]
            if len(bases := {core.base_khz or 0 for core in cores}) > 1:
                low |= CpuSet.union(one.cpus for one in cores if (one.base_khz or 0) == min(bases))
        return {Priority.HIGH: [(high - low).bits], Priority.LOW: [low.bits]} if low else {}

    def is_reserved_namespace(self, namespace: str) -> bool:
        return namespace == "kube-system" or covers(self.settings.reserved_namespaces, namespace)

    def scheduling_choices(self, container: Container) -> tuple[Sequence[str | None], str | None]:
        """Return the scheduling classes to try in turn, and the one that the settings give it."""
        given = self.settings.namespace_scheduling.get(container.namespace)
        by_qos = self.settings.qos_scheduling.get(container.qos)
        return (container.preferences.scheduling_class, given, by_qos), given

    def whole_cores(self, cpus: int) -> int:
        """Return the CPUs whose siblings are all in `cpus` too."""
        return sum([core for core in self.cores if not core & ~cpus])

    def with_siblings(self, cpus: int) -> int:
        return sum([core for core in self.cores if core & cpus])


class Pool:
    """A node of the tree of pools. It does not change once `build_pools` has returned."""

    def __init__(self, name: str, cpus: int, level: Level, parent: "Pool | None") -> None:
        self.name = name
        self.cpus = cpus  # all its online CPUs, whether the policy may use them or not
        self.levels = {level}  # several where a socket is one NUMA node, and so on
        self.parent = parent
        self.children: list[Pool] = []
        self.lineage: tuple[Pool, ...] = (self, *(parent.lineage if parent else ()))
        self.depth = len(self.lineage) - 1
        self.index = 0  # children before their parent, in the hardware's order
        # A leaf's cores, grouped by the L2 cache that they share: (all CPUs, each core's).
        self.clusters: list[tuple[int, list[int]]] = []

    def steps_to(self, other: "Pool") -> int:
        return len(set(self.lineage) ^ set(other.lineage))

    def is_finer_than(self, level: Level) -> bool:
        """No pool is finer than an L3 cache: without such pools, the leaves stand for them."""
        return level is not Level.L3 and any(level in pool.levels for pool in self.lineage[1:])

    def smallest_around(self, cpus: int) -> "Pool":
        inner = (child for child in self.children if cpus and not cpus & ~child.cpus)
        return next((child.smallest_around(cpus) for child in inner), self)


def build_pools(machine: Machine) -> list[Pool]:
    """Return every pool, the root last."""
    root = Pool("root", machine.cpus.bits, Level.SYSTEM, None)
    leaves = [root]
    for level, units in _levels(machine):
        leaves = [leaf for pool in leaves for leaf in _split(pool, level, units)]
    if len(machine.packages) == 1:
        root.name = f"socket #{machine.packages[0].id}"
    for leaf in leaves:
        leaf.clusters = _clusters(machine, leaf.cpus)
    pools, names = list(_children_first(root)), set()
    for index, pool in enumerate(pools):
        if pool.parent and (pool.name in names or pool.name.startswith("L3")):
            pool.name = f"{pool.parent.name}/{pool.name}"
        pool.index = index
        names.add(pool.name)
    return pools


def _levels(machine: Machine) -> list[tuple[Level, list[_Unit]]]:
    """Return the levels, coarsest first. A die or L3 cache may span NUMA nodes or lie in one."""
    dies = [(f"die #{die.package}/{die.id}", die.cpus.bits) for die in machine.dies]
    caches = [
        (f"L3 cache #{number if cache.id is None else cache.id}", cache.cpus.bits)
        for number, cache in enumerate(machine.l3_caches)
    ]
    nodes = [(f"NUMA node #{node.id}", node.cpus.bits) for node in machine.numa_nodes if node.cpus]
    inner = [(Level.NUMA, nodes), (Level.DIE, dies), (Level.L3, caches)]
    sockets = [(f"socket #{package.id}", package.cpus.bits) for package in machine.packages]
    return [
        (Level.PACKAGE, sockets),
        # Some virtual machines give each core a die or an L3 of its own, which means nothing.
        *(
            (level, units if level is Level.NUMA or len(units) < len(machine.cores) else [])
            for level, units in sorted(inner, key=lambda level: len(level[1]))
        ),
    ]


def _split(pool: Pool, level: Level, units: list[_Unit]) -> list[Pool]:
    parts = [(name, cpus & pool.cpus) for name, cpus in units if cpus & pool.cpus]
    cover = 0
    for _, cpus in parts:
        cover |= cpus
    if len(parts) < 2 or cover != pool.cpus or sum(cpus for _, cpus in parts) != cover:
        pool.levels.add(level)
        return [pool]
    pool.children = [Pool(name, cpus, level, pool) for name, cpus in parts]
    return pool.children


def _clusters(machine: Machine, cpus: int) -> list[tuple[int, list[int]]]:
    cores = [core.cpus.bits & cpus for core in machine.cores if core.cpus.bits & cpus]
    groups = [
        [core for core in cores if core & cache.cpus.bits]
        for cache in machine.l2_caches
        if cache.cpus.bits & cpus
    ]
    shared = [group for group in groups if len(group) > 1]
    grouped = {core for group in shared for core in group}
    alone = [core for core in cores if core not in grouped]
    return [(sum(group), group) for group in (alone, *shared) if group]


def _children_first(pool: Pool) -> Iterator[Pool]:
    for child in pool.children:
        yield from _children_first(child)
    yield pool
