"""The topology-aware policy: containers go to the smallest pool that suits them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from closeknit.cpupolicy import zones
from closeknit.cpupolicy.container import Container, CpuAllocation, Sharing
from closeknit.cpupolicy.demand import (
    Anchor,
    Demand,
    GpuSite,
    beside_gpus,
    demand_of,
    device_hints,
    hinted_cpus,
)
from closeknit.cpupolicy.devices import with_current_hints
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.locality import is_local
from closeknit.cpupolicy.permissions import check_class
from closeknit.cpupolicy.picking import Picker
from closeknit.cpupolicy.pod_level import within_pod, within_pods
from closeknit.cpupolicy.policy import PoolUse, Resync
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.topology_aware import sharers
from closeknit.cpupolicy.topology_aware.place import place
from closeknit.cpupolicy.topology_aware.resync import rebuild
from closeknit.cpupolicy.topology_aware.state import PoolState
from closeknit.model import wording
from closeknit.model.errors import InputError, NotPlacedError
from closeknit.model.idset import NodeSet
from closeknit.model.runtime import Pinning


class TopologyAware(Struct, frozen=True):
    """Implements CpuPolicy, which says what each decision means."""

    state: PoolState

    def allocate(self, container: Container, sites: Sequence[GpuSite] = ()) -> "TopologyAware":
        if container.preferences.errors:
            raise NotPlacedError(container.preferences.errors[0])
        of_pod = (placed.container for placed in self.state.of_pod(container.pod_uid))
        container = within_pod(container, of_pod)
        demand = _demand_among(self.state, container, sites)
        check_class(self.state.layout, container, demand.exclusive > 0)
        if container.preferences.irqs:
            from closeknit.cpupolicy.interrupts import check_request

            check_request(self.state.layout, container, demand.exclusive > 0)
        draft = self.state.copy()
        # A runtime can report a restarted container before the end of its last instance.
        before = draft.placed.get(container.id) or draft.find(container.pod_uid, container.name)
        if before:
            draft.remove(before.container.id)
            if before.container.pod_id and before.container.gpus == container.gpus:
                demand = replace(demand, keep=before.placement.exclusive.bits)
            if container.preferences.cold_start_seconds:  # it starts cold again
                before = replace(before, placement=replace(before.placement, mems=NodeSet()))
        # A promise was made without knowing the devices, so it has no say in where they draw it.
        is_anew = before and before.container.is_promise and device_hints(container)
        draft = place(draft, container, demand, None if is_anew else before)
        if container.page_needs:
            placed = draft.placed[container.id]
            draft.add(CpuAllocation(replace(placed.container, page_needs=()), placed.placement))
        if before and before.placement.taken & ~draft.taken:
            draft = _use_room(draft, self.state)
        return TopologyAware(draft)

    def resize(self, container: Container, sites: Sequence[GpuSite] = ()) -> "TopologyAware":
        draft = self.state.copy()
        before = draft.remove(container.id)
        if container.resources == before.container.resources:
            draft.add(CpuAllocation(container, before.placement))
            draft.update_locality(container.id)
            return TopologyAware(draft)
        demand = _demand_among(self.state, container, sites)
        return TopologyAware(_use_room(place(draft, container, demand, before), self.state))

    def release(self, container_ids: Iterable[str]) -> "TopologyAware":
        if not (known := [id_ for id_ in container_ids if id_ in self.state.placed]):
            return self
        draft = self.state.copy()
        for container_id in known:
            draft.remove(container_id)
        return TopologyAware(_use_room(draft, self.state))

    def with_exited(self, container_id: str) -> "TopologyAware":
        return TopologyAware(self.state.with_exited(container_id))

    def resync(
        self,
        running: Sequence[Container],
        found: Mapping[str, Pinning],
        remembered: Mapping[str, CpuAllocation],
    ) -> Resync:
        running = within_pods(running)
        state, moved, unplaced = rebuild(self.state.layout, running, found, remembered)
        if not remembered.keys() <= state.placed.keys():  # some have gone meanwhile
            state = _use_room(state, state)
        return Resync(TopologyAware(state), moved, unplaced)

    def adapt(self, layout: CpuLayout) -> Resync:
        old, placed = self.state.layout.machine, self.state.placed
        running = [with_current_hints(p.container, old, layout.machine) for p in placed.values()]
        staying = {i: p for i, p in placed.items() if not _gains(self.state, p, layout)}
        state, moved, unplaced = rebuild(layout, running, {}, staying)
        for id_ in moved:
            if lost := placed[id_].placement.exclusive - layout.machine.cpus:
                told = state.placed[id_].placement.warnings
                state.amend(id_, warnings=(*told, Why.WENT_OFFLINE(cpus=str(lost))))
        return Resync(TopologyAware(_use_room(state, state)), moved, unplaced)

    def reconfigure(self, layout: CpuLayout, where: str) -> Resync:
        """Containers keep the kind of CPUs that they have, whatever is now preferred."""
        by_id, placed = self.state.placed, self.state.placed.values()
        for name in self.state.class_cpus:
            if layout.classes and name not in layout.classes.settings.classes:
                users = (p.container.title for p in placed if p.placement.cpu_class == name)
                problem = f"drops the CPU class {name}, which is in use by {wording.listing(users)}"
                raise InputError(where, problem, "Keep the class until those containers have gone")
        running = [one.container for one in placed]
        outcome = TopologyAware(PoolState(layout)).resync(running, {}, by_id)
        unplaced = (by_id[container_id] for container_id in outcome.unplaced)
        if losers := [one.container.title for one in unplaced if one.placement.exclusive]:
            problem = f"leaves no room for the exclusive CPUs of {wording.listing(losers)}"
            raise InputError(where, problem, "Make more CPUs available, or move those pods first")
        return outcome

    def cpu_room(self, anchor: Anchor, *, full_cores: bool) -> Callable[[int], int]:
        state, layout = self.state, self.state.layout
        spares = [state.spare(pool, anchor) for pool in layout.pools]
        picker = Picker(
            layout, layout.root, state.free, spares, neighbours=0, full_cores=full_cores
        )
        return picker.capacity

    def memory_room(self, nodes: int) -> int:
        return zones.guaranteed_room(self.state, nodes)

    def is_cold(self, placed: CpuAllocation) -> bool:
        return zones.is_cold(self.state, placed)

    def end_cold_start(self, container_id: str) -> "TopologyAware":
        state, placed = self.state, self.state.placed.get(container_id)
        if placed is None or not self.is_cold(placed):
            return self
        placement, draft = placed.placement, state.copy()
        is_exclusive = placement.sharing is Sharing.NONE
        own = placement.exclusive | placement.claimed
        cpus = own.bits if is_exclusive else state.pool_of(placed).cpus
        cpus = state.spanning.get(container_id, cpus)
        mems = placement.mems | NodeSet(zones.home_zone(state, placed.container, cpus))
        draft.amend(container_id, mems=mems, why=(*placement.why, Why.COLD_START_OVER()))
        draft.update_locality(container_id)
        return TopologyAware(draft)

    def describe(self) -> list[PoolUse]:
        state = self.state
        return [PoolUse(p.name, p.depth, p.cpus, state.requested(p)) for p in state.layout.pools]


def _demand_among(state: PoolState, container: Container, sites: Sequence[GpuSite]) -> Demand:
    demand = demand_of(state.layout, container)
    if container.gpus or not sites:
        return demand
    keep_off = beside_gpus(state.layout, state.placed.values(), sites, demand.exclusive > 0)
    return replace(demand, keep_off=keep_off)


def _gains(state: PoolState, placed: CpuAllocation, layout: CpuLayout) -> bool:
    """Whether a sharing container is to be placed anew, since a socket or NUMA node is back."""
    old = state.layout
    if placed.placement.exclusive or len(layout.pools) <= len(old.pools):
        return False
    return layout.root.name != old.root.name or not is_local(state, placed)


def _use_room(state: PoolState, before: PoolState) -> PoolState:
    """Let sharing containers use the room that has come free, those with devices first."""
    away = [
        placed
        for placed in state.placed.values()
        if placed.placement.sharing is Sharing.POOL and state.pool_of(placed).children
    ]
    away.sort(key=lambda placed: not device_hints(placed.container))
    for container_id in [placed.container.id for placed in away]:
        placed = state.placed[container_id]
        if device_hints(placed.container) and not placed.placement.exclusive:
            state = _bring_home(state, before, placed)
        else:
            sharers.move_back(state, placed)
    return sharers.widen(state)


def _bring_home(state: PoolState, before: PoolState, placed: CpuAllocation) -> PoolState:
    """Move a sharing container back towards its devices, if it now fits there."""
    container = placed.container
    if placed.placement.unconfined or container.is_guest:
        return state
    home = state.layout.root.smallest_around(hinted_cpus(container))
    if (pool := sharers.way_back(state, placed, home, Anchor.DRAWN)) is None:
        return state
    # Its affinity may be what keeps it away, and is too costly to weigh at every release.
    if container.preferences.affinity and pool is sharers.way_back(
        before, placed, home, Anchor.DRAWN
    ):
        return state
    demand = demand_of(state.layout, container)
    if demand.exclusive or demand.sharing is not Sharing.POOL:
        return state
    draft = state.copy()
    try:
        return place(draft, container, demand, draft.remove(container.id))
    except NotPlacedError:  # the node is overfull, so the container stays
        return state
