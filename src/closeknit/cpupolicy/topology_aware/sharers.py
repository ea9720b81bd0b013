"""Moves containers on shared CPUs: up to a wider pool before they starve, and back again.

These functions change the state that they are given, which is a copy.
"""

from closeknit.cpupolicy import zones
from closeknit.cpupolicy.container import CpuAllocation, Placement, Sharing
from closeknit.cpupolicy.demand import Anchor, anchor_of, useful_width
from closeknit.cpupolicy.layout import Pool
from closeknit.cpupolicy.locality import is_local
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.topology_aware.state import PoolState
from closeknit.model.idset import NodeSet
from closeknit.model.reason import Reason

_MOVES = (Why.MOVED_FOR, Why.MOVED_FROM_FULL, Why.WIDENED)


def relieve(state: PoolState, cause: str) -> PoolState:
    """Move sharing containers up from each pool that has too few CPUs left for them."""
    for pool in state.layout.pools:
        if pool.parent is None or state.spare(pool) >= 0:
            continue
        sharers = [
            placed
            for placed in state.placed.values()
            if placed.placement.sharing is Sharing.POOL and pool in state.pool_of(placed).lineage
        ]
        sharers.sort(key=lambda placed: (*_attachment(state, placed), -placed.placement.millicores))
        for placed in sharers:
            if state.spare(pool) >= 0:
                break
            move = {"pool": pool.parent.name, "before": placed.placement.pool}
            is_own = cause == placed.container.title
            why = Why.MOVED_FROM_FULL(**move) if is_own else Why.MOVED_FOR(**move, newcomer=cause)
            _move_up(state, placed, pool.parent, why)
    return widen(state)


def _attachment(state: PoolState, placed: CpuAllocation) -> tuple[Anchor, bool]:
    """Containers without devices give way first, then containers already far from their devices."""
    return anchor_of(placed.container), is_local(state, placed)


def widen(state: PoolState) -> PoolState:
    """Move each container that has less than its useful width to the next pool that has it."""
    if narrow := state.narrow_pools():
        for placed in [one for one in state.placed.values() if one.placement.pool in narrow]:
            if anchor_of(placed.container) is Anchor.FIXED:
                continue
            pool, width = state.pool_of(placed), _width_of(placed)
            wider = next(one for one in pool.lineage if not state.is_narrow(one, width))
            if wider is not pool:
                left = state.pool_cpus(pool.name).bit_count()
                why = Why.WIDENED(pool=wider.name, before=pool.name, count=left)
                _move_up(state, placed, wider, why)
    state.recheck(state.placed[id_] for id_ in state.spanning)  # their CPUs change without a move
    return state


def _width_of(placed: CpuAllocation) -> int:
    placement = placed.placement
    is_shared = placement.sharing is Sharing.POOL and not placement.exclusive
    return useful_width(placed.container) if is_shared else 0


def _move_up(state: PoolState, placed: CpuAllocation, pool: Pool, why: Reason) -> None:
    container = placed.container
    home = zones.home_zone(state, container, pool.cpus, zones.is_cold(state, placed))
    state.amend(container.id, pool=pool.name, mems=placed.placement.mems | NodeSet(home))
    state.annotate(container.id, why)


def way_back(state: PoolState, placed: CpuAllocation, home: Pool, anchor: Anchor) -> Pool | None:
    """Return the narrowest pool on the way down to `home` that has room for the container.

    Containers with a weaker anchor than `anchor` would have to leave that pool.
    """
    pool, found = state.pool_of(placed), None
    if pool not in home.lineage:
        return None
    for below in reversed(home.lineage[: home.depth - pool.depth]):
        if state.spare(below, anchor, placed.placement.millicores) < 0:
            break
        if not state.is_narrow(below, _width_of(placed)):
            found = below
    return found


def moved_from(placement: Placement) -> str:
    """Return the pool in which a container was before its first move, if it has been moved."""
    moves = (one for one in placement.why + placement.warnings if one.code in _MOVES)
    return next((str(one.values["before"]) for one in moves), "")


def move_back(state: PoolState, placed: CpuAllocation) -> None:
    """Undo a container's moves, as far as there is room. Its exclusive CPUs stay as they are."""
    container, placement = placed.container, placed.placement
    home = state.layout.pool_named.get(moved_from(placement))
    if not (home and (pool := way_back(state, placed, home, Anchor.LOOSE))):
        return
    state.remove(container.id)
    zone = zones.home_zone(state, container, pool.cpus, zones.is_cold(state, placed))
    zone = zones.widened(state, container, zones.up_to_limit(state, container, zone))
    state.add(placed)
    state.amend(
        container.id,
        pool=pool.name,
        # The kernel would migrate its pages, which only a device is worth.
        mems=placement.mems if anchor_of(container) is Anchor.LOOSE else NodeSet(zone),
        why=tuple(one for one in placement.why if one.code not in _MOVES),
        warnings=tuple(one for one in placement.warnings if one.code not in _MOVES),
    )
    if pool is home:
        state.update_locality(container.id)
    else:
        state.annotate(container.id, Why.MOVED_FROM_FULL(pool=pool.name, before=home.name))
