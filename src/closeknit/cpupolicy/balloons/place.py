"""Places one container. These functions change the state that they are given, which is a copy."""

from collections.abc import Collection, Sequence

from msgspec.structs import astuple, replace

from closeknit.cpupolicy import claims, zones
from closeknit.cpupolicy.balloons import instances, matching
from closeknit.cpupolicy.balloons.choosing import Bias, Chooser
from closeknit.cpupolicy.balloons.instances import Seat
from closeknit.cpupolicy.balloons.layout import BalloonLayout
from closeknit.cpupolicy.balloons.matching import Match
from closeknit.cpupolicy.balloons.state import Balloon, BalloonState, hides_hyperthreads
from closeknit.cpupolicy.container import (
    NO_PREFERENCES,
    Container,
    CpuAllocation,
    Placement,
    Sharing,
)
from closeknit.cpupolicy.demand import (
    demand_of,
    device_hints,
    hinted_cpus,
    ignored_preferences,
    lacking_memory,
    memory_kinds,
)
from closeknit.cpupolicy.locality import is_local, names_of
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import DEFAULT_TYPE, RESERVED_TYPE, BalloonType
from closeknit.model.errors import NotPlacedError
from closeknit.model.idset import CpuSet, NodeSet
from closeknit.model.machine import MemoryKind
from closeknit.model.reason import Reason

_DRAM = frozenset([MemoryKind.DRAM])
_OF_SETTINGS = (Why.ALSO_ON_IDLE, Why.HIDES_THREADS)  # a reload can make these untrue
_ABOUT_MEMORY = (Why.MEMORY_KEPT, Why.MEMORY_SPILLS, Why.MEMORY_WIDENED)
# The preferences that only the other policy has, with their annotations.
_NOT_OURS = {
    "shared_cpus": "prefer-shared-cpus",
    "isolated_cpus": "prefer-isolated-cpus",
    "reserved_cpus": "prefer-reserved-cpus",
    "priority": "prefer-cpu-priority",
    "unlimited_burstable": "unlimited-burstable",
    "cold_start_seconds": "cold-start",
    "cpu_class": "cpu-class",
    "irqs": "irq-affinity",
    "affinity": "affinity",
}


def place(
    state: BalloonState, container: Container, found: Match, bias: Bias, nodes: int
) -> BalloonState:
    """Raise NotPlacedError, with nothing changed, if it fits nowhere. It keeps these `nodes`."""
    if container.is_claim or container.is_promise:
        return _place_holder(state, container, bias)
    if container.claims:
        container = claims.with_claimed_memory(state, container)
        if (placement := claims.placement_on_claims(state, container)).claimed:
            placement = replace(
                placement, warnings=(*placement.warnings, *_ignored(state, container))
            )
            return add(state, container, placement, placement.claimed.bits, nodes)
    if found.type is None:
        warnings = tuple(_ignored(state, container))
        root, sharing = state.layout.root.name, Sharing.PRESERVED
        placement = Placement(pool=root, sharing=sharing, why=(found.why,), warnings=warnings)
        state.add(CpuAllocation(container, placement))
        return state
    type_ = state.layout.types[found.type]
    group = matching.group_of(type_, container)
    try:
        seat = instances.find_seat(state, type_, container, group, bias.had)
    except NotPlacedError as error:
        if not is_essential(state.layout, container):
            raise
        return squeeze_in(state, container, found, error.reason, bias, nodes)
    instances.refit(state, seat.balloon, [container], bias)
    return join(state, container, found, seat, nodes)


def is_essential(layout: BalloonLayout, container: Container) -> bool:
    """Whether the node needs the container, which is then never refused for lack of CPUs."""
    return container.is_own or layout.is_reserved_namespace(container.namespace)


def is_unconfined(layout: BalloonLayout, container: Container, type_name: str) -> bool:
    """An amount that suits a worker would put etcd and the API server on one thread."""
    if container.is_own or type_name != RESERVED_TYPE:
        return container.is_own
    return not layout.balloons.confines_reserved or (
        container.is_static and not layout.for_reserved
    )


def squeeze_in(
    state: BalloonState,
    container: Container,
    found: Match,
    cause: Reason,
    bias: Bias,
    nodes: int,
) -> BalloonState:
    """Overfill a balloon, of the container's own type if possible. It overlaps no other."""

    def rank(one: Balloon) -> tuple[bool, bool, int]:
        is_where_it_was = bool(one.cpus) and one.cpus == bias.had
        return bool(one.cpus or state.idle), is_where_it_was, instances.room(state, one)

    types = state.layout.types
    for type_ in map(types.__getitem__, (found.type or DEFAULT_TYPE, DEFAULT_TYPE, RESERVED_TYPE)):
        usable = [one for one in state.of_type(type_) if one.cpus or state.idle]
        if usable and not type_.is_forbidden:
            name = max(usable, key=rank).name
            break
        if state.idle and not type_.is_forbidden:
            name = instances.add_balloon(state, type_, instances.new_paths(state, type_))
            break
    else:
        name = max(state.balloons.values(), key=rank).name
    instances.refit(state, name, [container], bias)
    warning = Why.BALLOON_OVERFULL(balloon=name, cause=cause)
    return join(state, container, found, Seat(name, ()), nodes, warning)


def join(
    state: BalloonState,
    container: Container,
    found: Match,
    seat: Seat,
    nodes: int,
    *more: Reason,
    earlier: Placement | None = None,
) -> BalloonState:
    """Add a container to a balloon that has its size already. An `earlier` one's reasons stand."""
    layout, balloon = state.layout, state.balloons[seat.balloon]
    parts = state.of_pod(balloon.name)
    warnings = [*more, *_ignored(state, container)]
    if found.ignored:
        warnings.append(Why.TYPE_IGNORED(cause=found.ignored))
    if container.claims:
        warnings.append(Why.CLAIM_WITHOUT_CPUS())
    for part in parts:
        warnings += (*part.placement.warnings, *state.turbo_warnings(part.placement))
    if kinds := container.preferences.memory_kinds or balloon.type.memory_kinds:
        warnings += lacking_memory(layout, kinds)
    unconfined = is_unconfined(layout, container, balloon.type.name)
    group = matching.group_of(balloon.type, container)
    why: tuple[Reason, ...] = ()
    if earlier:  # the container may be known only from its record, which has no labels
        why = tuple([one for one in earlier.why if one.code not in _OF_SETTINGS])
        group = group or earlier.group
    why = why or (found.why, *seat.why, *[one for part in parts for one in part.placement.why])
    if unconfined:
        why += (Why.ALSO_ON_IDLE(),)
    if hides_hyperthreads(balloon.type, container):
        why += (Why.HIDES_THREADS(),)
    placement = Placement(
        pool=balloon.name,
        sharing=Sharing.BALLOON,
        millicores=container.resources.cpu,
        unconfined=unconfined,
        group=group,
        why=why,
        warnings=tuple(warnings),
    )
    return _add_member(state, container, placement, nodes)


def _add_member(
    state: BalloonState, container: Container, placement: Placement, nodes: int
) -> BalloonState:
    balloon = state.balloons[placement.pool]
    cpus = state.layout.allowed.bits if placement.unconfined else state.usable_in(balloon)
    return add(state, container, placement, cpus, nodes, balloon.type)


def add(
    state: BalloonState,
    container: Container,
    placement: Placement,
    cpus: int,
    nodes: int,
    type_: BalloonType | None = None,
) -> BalloonState:
    """Add a container with the memory near these CPUs. It keeps the `nodes` that it has."""
    layout, zone, why = state.layout, 0, placement.why
    if type_ is None or type_.pins_memory:
        near = zones.up_to_limit(state, container, _home(layout, container, cpus, type_))
        home = near | nodes & layout.memory.everything
        state, zone = zones.make_room(state, container, home)
        if why and (zone != home or not nodes):  # or a crash loop would pile these up
            why = tuple([one for one in why if one.code not in _ABOUT_MEMORY])
        if home != near and not any(one.code in _ABOUT_MEMORY for one in why):
            why += (Why.MEMORY_KEPT(),)
        if zone != home:
            why += (Why.MEMORY_SPILLS(nodes=str(NodeSet(zone & ~home)), home=str(NodeSet(home))),)
    if container.page_needs:
        container = replace(container, page_needs=())
    state.add(CpuAllocation(container, replace(placement, mems=NodeSet(zone), why=why)))
    if container.hints:
        state.update_locality(container.id)
    return state


def _home(layout: BalloonLayout, container: Container, cpus: int, type_: BalloonType | None) -> int:
    kinds = memory_kinds(layout, container, usual=(type_ and type_.memory_kinds) or _DRAM)
    return layout.memory.home(layout.memory.near(cpus or layout.allowed.bits), kinds)


def _ignored(state: BalloonState, container: Container) -> Sequence[Reason]:
    preferences = container.preferences
    if preferences is NO_PREFERENCES:
        return list(ignored_preferences(state.layout, container, False))
    unset = {name: getattr(NO_PREFERENCES, name) for name in _NOT_OURS}
    ours = replace(container, preferences=replace(preferences, **unset))
    warnings = list(ignored_preferences(state.layout, ours, False))
    names = tuple(
        key for name, key in _NOT_OURS.items() if getattr(preferences, name) != unset[name]
    )
    if names := names or ("cold-start or affinity",) * bool(preferences.errors):
        warnings.append(Why.OTHER_POLICYS(names=names, policy="balloons"))
    return warnings


def _place_holder(state: BalloonState, holder: Container, bias: Bias) -> BalloonState:
    """A claim, or a promise for tokens, takes idle CPUs outside the balloons."""
    layout = state.layout
    demand = demand_of(layout, holder)
    count, near = demand.exclusive, hinted_cpus(holder) or -1
    idle = state.idle if demand.isolated else state.free
    idle = layout.whole_cores(idle) if demand.full_cores else idle
    if holder.preferences.isolation_required:
        idle &= layout.isolated.bits
        if count > idle.bit_count():
            raise NotPlacedError(Why.NO_ISOLATED_CPUS(count=count, free=idle.bit_count()))
    if count > (free := (idle & (near if holder.preferences.strict_hints else -1)).bit_count()):
        raise NotPlacedError(Why.NO_CPUS(needed=str(demand), free=free, caveat=""))
    type_ = BalloonType(
        name="",
        prefers_isolated=demand.isolated,
        priority=demand.priority,
        cpu_class=demand.cpu_class,
    )
    first = (idle, near, *bias.first, *([layout.isolated.bits] if demand.isolated else ()))
    cpus = Chooser(state, [type_], 0, holder.hints).gain(count, replace(bias, first=first))
    placement = Placement(
        pool=layout.root.smallest_around(cpus).name,
        sharing=Sharing.NONE,
        exclusive=CpuSet(cpus),
        cpu_class=demand.cpu_class,
        why=(demand.because,),
    )
    placement = replace(placement, warnings=tuple(state.turbo_warnings(placement)))
    return add(state, holder, placement, cpus, 0)


def check_strict_hints(state: BalloonState, container_id: str) -> None:
    placed = state.placed[container_id]
    if not placed.container.preferences.strict_hints:
        return
    hints, placement = device_hints(placed.container), placed.placement
    if hints and placement.sharing is not Sharing.PRESERVED and not is_local(state, placed):
        raise NotPlacedError(Why.BALLOON_IS_FAR(pool=placement.pool, devices=names_of(hints)))


def follow(state: BalloonState, old: BalloonState) -> BalloonState:
    """Let the other balloons and their members follow a change."""
    if state.short and state.idle:  # requests come before minCPUs
        for name in sorted(state.short, key=lambda name: (name not in state.overfull, name)):
            instances.refit(state, name)
    if state.taken == old.taken and len(state.placed) > len(old.placed):  # it only joined
        return state
    memory = state.layout.memory
    for name in sorted(state.pools_changed_since(old)):
        balloon, before = state.balloons[name], old.balloons.get(name)
        if before is None:
            continue
        if memory.near(state.usable_in(balloon)) & ~memory.near(old.usable_in(before)):
            state = widen_memory(state, name)
        state.recheck([one for one in state.members_of(balloon) if one.container.hints])
        if _has_unmet_preference(old, name) and not _has_unmet_preference(state, name):
            _drop_warning(state, list(state.members_of(balloon)), Why.PREFERENCE_UNMET)
    for name in old.overfull & state.balloons.keys() - state.overfull:
        # One of another type still waits for a balloon of its own.
        members = state.members_of(balloon := state.balloons[name])
        at_home = [one for one in members if _is_of_type(state, one.container, balloon.type)]
        _drop_warning(state, at_home, Why.BALLOON_OVERFULL)
    return state


def _is_of_type(state: BalloonState, container: Container, type_: BalloonType) -> bool:
    return matching.match(state.layout, state.layout.balloons, container).type == type_.name


def _has_unmet_preference(state: BalloonState, name: str) -> bool:
    return any(holder.placement.warnings for holder in state.of_pod(name))


def _drop_warning(state: BalloonState, members: Collection[CpuAllocation], code: Why) -> None:
    for one in members:
        left = tuple(warning for warning in one.placement.warnings if warning.code is not code)
        if left != one.placement.warnings:
            state.amend(one.container.id, warnings=left)


def widen_memory(state: BalloonState, name: str) -> BalloonState:
    """Give a balloon's members the memory beside the CPUs that it has gained."""
    balloon = state.balloons[name]
    for id_ in balloon.members if balloon.type.pins_memory else ():
        container, placement = astuple(state.placed[id_])
        home = _home(state.layout, container, state.usable_in(balloon), balloon.type)
        if home & ~placement.mems.bits:
            state.remove(id_)
            state = _add_member(state, container, placement, placement.mems.bits)
    return state


def lacks_room(placement: Placement) -> bool:
    """Whether it overfills a balloon, or is a claim without CPUs."""
    return any(one.code in (Why.BALLOON_OVERFULL, Why.UNPLACED) for one in placement.warnings)
