"""The CPU manager's static policy: its hints, and the exclusive CPUs that it allocates."""

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission import phrases
from closeknit.admission.cpu_assignment import take_by_topology
from closeknit.admission.search.covering import least_width
from closeknit.admission.search.regions import Budget, Cover, Region, mask_of
from closeknit.admission.setup import PodState, RefusedError, Setup, allocation_error, may_pin
from closeknit.admission.topology_manager import HintList, SocketRule, non_empty
from closeknit.admission.verdict import Need, TopologyHint
from closeknit.model import wording
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.kubelet import CpuOption, Owner
from closeknit.model.pod import CPU, MILLI, ContainerSpec, Pod, Role


class _Supply(Struct, frozen=True):
    """What a request can draw on."""

    need: Need
    reusable: CpuSet = EMPTY  # a hint must include these
    obstacle: str | None = None


class CpuManager:
    def __init__(self, setup: Setup, pod: Pod, budget: Budget) -> None:
        self._setup = setup
        self._pod = pod
        self._budget = budget
        self._options = setup.settings.cpu_options
        self._applies = setup.settings.static_cpus and may_pin(pod)

    def guaranteed_cpus(self, container: ContainerSpec) -> int:
        cpus, fraction = divmod(container.in_force.get(CPU, 0), MILLI)
        return cpus if self._applies and not fraction else 0

    def get_topology_hints(
        self, state: PodState, container: ContainerSpec | None
    ) -> HintList | None:
        """Return hints for the container, or for the whole pod if `container` is None."""
        if (supply := self._supply(state, container)) is None:
            return None
        nodes, need = self._setup.cpu_topology.nodes, supply.need
        universe = mask_of(nodes)
        # Reserved CPUs count towards the ideal width, though no pod can have them.
        sizes = {node: cpus.bit_count() for node, cpus in nodes.items()}
        ideal = least_width(Region(universe, (Cover(need.amount, sizes),)), self._budget)
        relaxed = Region(universe, (Cover(need.amount, need.free),))
        tied = mask_of([node for node, cpus in nodes.items() if cpus & supply.reusable.bits])
        return HintList(
            needs=(need,),
            regions=non_empty(replace(relaxed, required=tied)),
            ideal_width=ideal or len(nodes),
            socket_rule=self._socket_rule(ideal or len(nodes)),
            relaxed=relaxed if tied else None,
            obstacle=supply.obstacle,
        )

    def needs(self, state: PodState, container: ContainerSpec | None) -> tuple[Need, ...]:
        return (supply.need,) if (supply := self._supply(state, container)) else ()

    def _supply(self, state: PodState, container: ContainerSpec | None) -> _Supply | None:
        count = (
            self.guaranteed_cpus(container) if container else self._pod.total(self.guaranteed_cpus)
        )
        if not count:
            return None
        held = EMPTY
        for one in [container] if container else self._pod.containers:
            if (cpus := state.assignments.cpus.get(Owner(self._pod.uid, one.name))) is None:
                continue
            if len(cpus) != self.guaranteed_cpus(one):
                obstacle = f"{one.name} already holds {len(cpus)} CPUs, which cannot change."
                return _Supply(self._need(count, EMPTY), obstacle=obstacle)
            held |= cpus
        if len(held) == count:
            return _Supply(self._need(count, held))
        reusable = state.reusable_cpus | held
        usable = self._setup.free_cpus(state.assignments) | reusable
        return _Supply(self._need(count, usable), reusable)

    def _need(self, count: int, usable: CpuSet) -> Need:
        nodes = self._setup.cpu_topology.nodes.items()
        return Need(CPU, count, {node: (cpus & usable.bits).bit_count() for node, cpus in nodes})

    def _socket_rule(self, ideal_width: int) -> SocketRule | None:
        if CpuOption.BY_SOCKET not in self._options:
            return None
        topology = self._setup.cpu_topology
        nodes = {
            socket: mask_of(node for node, cpus in topology.nodes.items() if cpus & socket_cpus)
            for socket, socket_cpus in topology.sockets.items()
        }
        if all(mask.bit_count() == 1 for mask in nodes.values()):
            return None  # a socket is a node, so the rule adds nothing
        return SocketRule(-(-ideal_width // (len(topology.nodes) // len(nodes))), nodes)

    def allocate(self, state: PodState, container: ContainerSpec, hint: TopologyHint) -> PodState:
        if not (count := self.guaranteed_cpus(container)):
            return state
        if CpuOption.FULL_CORES in self._options:
            self._check_full_cores(state, count)
        owner = Owner(self._pod.uid, container.name)
        cpus = state.assignments.cpus.get(owner) or self._allocate_cpus(state, count, hint.numa)
        reusable = state.reusable_cpus
        return replace(
            state,
            assignments=replace(state.assignments, cpus={**state.assignments.cpus, owner: cpus}),
            reusable_cpus=reusable | cpus if container.role is Role.INIT else reusable - cpus,
        )

    def _check_full_cores(self, state: PodState, count: int) -> None:
        """Check full-pcpus-only on the whole machine. The allocation may still split cores."""
        threads = self._setup.cpu_topology.threads_per_core
        uneven = (
            f"SMT Alignment Error: requested {count} cpus not multiple cpus per core = {threads}"
        )
        if count % threads:
            raise RefusedError(
                "SMTAlignmentError",
                uneven,
                f"full-pcpus-only hands out whole cores of {threads} CPUs, and {count} is not a "
                f"multiple of {threads}.",
            )
        if count > (free := self._setup.count_for_full_cores(state.assignments)):
            uncounted = ", and CPUs reused from an init container" if state.reusable_cpus else ""
            too_few = (
                "SMT Alignment Error: not enough free physical CPUs: available physical CPUs = "
                f"{free}, requested CPUs = {count}, CPUs per core = {threads}"
            )
            raise RefusedError(
                "SMTAlignmentError",
                uneven if self._setup.settings.is_before(32) and not free else too_few,
                f"The request is for {count} CPUs, and only {free} count as free: full-pcpus-only "
                f"ignores cores with a reserved thread{uncounted}.",
            )

    def _allocate_cpus(self, state: PodState, count: int, nodes: NodeSet | None) -> CpuSet:
        pool = self._setup.free_cpus(state.assignments) | state.reusable_cpus
        near = pool & self._aligned_cpus(nodes) if nodes else EMPTY
        aligned = self._take_by_topology(near, min(count, len(near)))
        rest, missing = pool - aligned, count - len(aligned)
        if missing > len(rest):
            raise allocation_error(
                "not enough cpus available to satisfy request: "
                f"requested={missing}, available={len(rest)}",
                f"The request is for {wording.count(count, 'exclusive CPU')}, and the whole node "
                f"has {phrases.only(len(pool))} free.",
            )
        return aligned | self._take_by_topology(rest, missing)

    def _aligned_cpus(self, nodes: NodeSet) -> CpuSet:
        topology = self._setup.cpu_topology
        near = sum(topology.nodes.get(node, 0) for node in nodes)
        if CpuOption.BY_SOCKET in self._options:
            near = sum(cpus for cpus in topology.sockets.values() if cpus & near)
        return CpuSet(near)

    def _take_by_topology(self, pool: CpuSet, count: int) -> CpuSet:
        return take_by_topology(self._setup.cpu_topology, pool, count, self._options, self._budget)
