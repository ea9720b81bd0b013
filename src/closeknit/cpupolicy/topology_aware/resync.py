"""Builds the state for containers that already run: after a restart, a reload or a hot-plug.

To move as few containers as possible, each container first gets back what it has, if it still may.
Only then is any container placed anew.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from msgspec.structs import replace

from closeknit.cpupolicy import zones
from closeknit.cpupolicy.claims import used_claims
from closeknit.cpupolicy.container import (
    NO_PREFERENCES,
    Container,
    CpuAllocation,
    Placement,
    Resources,
    Sharing,
)
from closeknit.cpupolicy.demand import Demand, demand_of
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.permissions import class_of, class_warnings, irq_warnings
from closeknit.cpupolicy.reasons import ABOUT_CLASS, Why
from closeknit.cpupolicy.topology_aware.evidence import Evidence
from closeknit.cpupolicy.topology_aware.place import place, place_at_root
from closeknit.cpupolicy.topology_aware.sharers import relieve
from closeknit.cpupolicy.topology_aware.state import PoolState
from closeknit.model.errors import NotPlacedError
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.reason import Reason
from closeknit.model.runtime import Pinning

_RECOMPUTED = ABOUT_CLASS | {Why.IRQS_IGNORED}


def rebuild(
    layout: CpuLayout,
    running: Sequence[Container],
    found: Mapping[str, Pinning],
    remembered: Mapping[str, CpuAllocation],
) -> tuple[PoolState, list[str], dict[str, Reason]]:
    """Return the state, with the moved and the unplaced containers as Resync describes them.

    If two containers have the same CPU, the better evidence wins, then the first in `running`.
    """
    state, evidence = PoolState(layout), Evidence(layout, found, remembered, used_claims(running))
    candidates = [one for container in running for one in evidence.candidates(container)]
    had: dict[str, Placement] = {}
    for one in sorted(candidates, key=attrgetter("certainty")):
        if (container := one.container).id not in state.placed:
            had.setdefault(container.id, one.placement)
            if one.is_whole and (kept := _still_valid(state, container, one.placement)):
                state.add(CpuAllocation(container, kept))
    _reserve_siblings(state)
    pending = [container for container in running if container.id not in state.placed]
    state, unplaced = _place_anew(relieve(state, "exclusive CPUs"), pending, had)
    alive = [container for container in running if not container.has_exited]
    if len(alive) < len(running) and (unplaced or state.spare(layout.root) < 0):
        return rebuild(layout, alive, found, remembered)
    for container_id in [id_ for id_, one in state.placed.items() if one.container.hints]:
        state.update_locality(container_id)
    moved = [
        id_
        for id_, before in had.items()
        if before.exclusive.bits and before.exclusive != state.placed[id_].placement.exclusive
    ]
    return state, moved, unplaced


def _place_anew(
    state: PoolState, pending: list[Container], had: Mapping[str, Placement]
) -> tuple[PoolState, dict[str, Reason]]:
    """Containers with exclusive CPUs to keep go first, and none takes what another has left."""
    layout, keeping, unplaced = state.layout, {}, {}
    for container in pending:
        own = had[container.id].exclusive.bits if container.id in had else 0
        keeping[container.id] = left = own & _usable(state)
        if 0 < left.bit_count() <= demand_of(layout, container).exclusive:
            rest = Placement(pool=layout.root.name, sharing=Sharing.NONE, exclusive=CpuSet(left))
            state.add(CpuAllocation(replace(container, resources=Resources()), rest))

    def turn(one: Container) -> tuple[bool, bool, bool, int]:
        return bool(one.claims), not keeping[one.id], not one.is_claim, -one.resources.cpu

    for container in sorted(pending, key=turn):
        if container.id in state.placed:
            state.remove(container.id)
        demand = replace(demand_of(layout, container), keep=keeping[container.id])
        before = CpuAllocation(container, had[container.id]) if container.id in had else None
        try:
            state = place(state, container, demand, before)
        except NotPlacedError as error:
            unplaced[container.id] = error.reason
            state = _squeeze_in(state, container, demand, error.reason)
    return state, unplaced


def _usable(state: PoolState) -> int:
    return (state.layout.sharable | state.layout.isolated).bits & ~state.taken


def _reserve_siblings(state: PoolState) -> None:
    """Reserve idle siblings last, since they must not displace a running container."""
    layout = state.layout
    for placed in [placed for placed in state.placed.values() if placed.placement.exclusive]:
        if demand_of(layout, placed.container).full_cores:
            cores = layout.with_siblings(placed.placement.exclusive.bits)
            idle = cores & (layout.sharable | layout.isolated).bits & ~state.taken
            if (idle & state.free).bit_count() <= max(state.spare(layout.root), 0):
                state.amend(placed.container.id, idle=CpuSet(idle))
            placement = state.placed[placed.container.id].placement
            warnings = (*placement.warnings, *state.turbo_warnings(placement))
            state.amend(placed.container.id, warnings=warnings)


def _squeeze_in(state: PoolState, container: Container, demand: Demand, why: Reason) -> PoolState:
    """A container that already runs must at least keep off the others' exclusive CPUs."""
    sharing = demand.sharing if demand.sharing is not Sharing.NONE else Sharing.POOL
    shared = replace(demand, sharing=sharing, millicores=container.resources.cpu)
    return place_at_root(state, container, shared, Why.UNPLACED(cause=why))


def _still_valid(state: PoolState, container: Container, placement: Placement) -> Placement | None:
    """Return the placement, adapted to the current machine and configuration, if it can be."""
    layout, own = state.layout, placement.exclusive.bits
    if own and own & ~_usable(state):
        return None
    pool = layout.pool_named.get(placement.pool)
    if pool is None or own & ~pool.cpus:
        if not own:
            return None
        pool = layout.root.smallest_around(own)
    if pool.parent and not (own or pool.cpus & layout.sharable.bits):
        return None
    mems = placement.mems.bits & layout.memory.everything
    mems = mems or zones.home_zone(state, container, own or pool.cpus)
    # Memory may have been removed, or another plugin may have confined more than fits.
    mems = zones.widened(state, container, mems)
    warnings = placement.warnings
    if warnings or container.preferences is not NO_PREFERENCES:
        warnings = (
            *[one for one in warnings if one.code not in _RECOMPUTED],
            *irq_warnings(layout, container, bool(own)),
            *class_warnings(layout, container, bool(own)),
        )
    return replace(
        placement,
        pool=pool.name,
        idle=EMPTY,
        mems=NodeSet(mems),
        cpu_class=class_of(layout, container) if own else None,
        warnings=warnings,
    )
