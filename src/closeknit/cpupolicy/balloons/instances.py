"""Chooses the balloon of a type that a container joins, and keeps each balloon at its size.

These functions change the state that they are given, which is a copy.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple

from msgspec.structs import replace

from closeknit.cpupolicy.balloons.choosing import NEUTRAL, Bias, Chooser
from closeknit.cpupolicy.balloons.layout import PLAIN, Path
from closeknit.cpupolicy.balloons.state import Balloon, BalloonState
from closeknit.cpupolicy.container import Container, Sharing
from closeknit.cpupolicy.demand import device_hints
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import BalloonType, Priority
from closeknit.model.errors import NotPlacedError
from closeknit.model.idset import CpuSet
from closeknit.model.pod import MILLI
from closeknit.model.reason import Reason


class Seat(NamedTuple):
    balloon: str
    why: tuple[Reason, ...]


def paths_of(state: BalloonState, balloon: Balloon) -> Sequence[Path]:
    return list(state.parts_of(balloon.name)) if balloon.type.components else PLAIN


def obstacle(
    state: BalloonState, balloon: Balloon, millicores: int, paths: Sequence[Path] = ()
) -> Reason | None:
    """Say why a balloon cannot take this much more, if it cannot."""
    layout, type_, total = state.layout, balloon.type, balloon.millicores + millicores
    paths = paths or paths_of(state, balloon)
    if not (most := layout.most_cpus(type_, paths)):
        return Why.TYPE_FORBIDDEN(type=type_.name)
    if total > most * MILLI:
        return Why.TOO_LARGE_FOR_TYPE(millicores=total, type=type_.name, count=most)
    if balloon.cpus and balloon.spare >= millicores and not type_.components:
        return None
    lacking = sum(layout.sizes(type_, paths, total, True).values()) - balloon.cpus.bit_count()
    if lacking > (idle := state.idle.bit_count()):
        return Why.NO_IDLE_CPUS(type=type_.name, count=lacking, idle=idle)
    return None


def room(state: BalloonState, balloon: Balloon) -> int:
    """Return the millicores that a balloon could spare, if it grew as far as it may."""
    most = state.layout.most_cpus(balloon.type, paths_of(state, balloon))
    return min(most, (balloon.cpus | state.idle).bit_count()) * MILLI - balloon.millicores


def find_seat(
    state: BalloonState, type_: BalloonType, container: Container, group: str, had: int
) -> Seat:
    """Return the balloon to join, which may have been added for it, or raise NotPlacedError.

    The CPUs that the container has `had` break a tie.
    """
    cpu, own = container.resources.cpu, state.of_type(type_)
    near = CpuSet.union(hint.cpus for hint in device_hints(container)).bits

    def best(among: Iterable[Balloon], by_room: bool = False) -> Balloon | None:
        def rank(one: Balloon) -> tuple[int, ...]:
            strays = (one.cpus & ~near).bit_count() if near else 0
            return (
                -(room(state, one) if by_room else one.spare),
                len(one.members),
                strays,
                -(one.cpus & had).bit_count(),
                one.number,
            )

        return min((one for one in among if not obstacle(state, one, cpu)), key=rank, default=None)

    for code, among in _companions(state, type_, own, container, group):
        if found := best(among):
            return Seat(found.name, (code(balloon=found.name),))
    empty = best(one for one in own if not one.members)
    paths = new_paths(state, type_)
    cause = None if empty else _obstacle_to_new(state, type_, len(own), paths, cpu)
    key = "preferPerNamespaceBalloon" if type_.per_namespace else "preferNewBalloons"
    is_preferred = type_.per_namespace or type_.prefers_new
    if is_preferred and not cause:
        name = empty.name if empty else add_balloon(state, type_, paths)
        return Seat(name, (Why.NEW_PREFERRED(balloon=name, key=key),))
    code, found = Why.BALLOON_HAD_SPARE, best(one for one in own if one.spare >= cpu)
    if found is None:
        code, found = Why.BALLOON_HAD_ROOM, best(own, by_room=True)
    if found:
        despite = (Why.NO_NEW_BALLOON(key=key, cause=cause),) if is_preferred and cause else ()
        return Seat(found.name, (code(balloon=found.name), *despite))
    if cause:
        if cause.code is Why.NO_MORE_BALLOONS:  # it helps more to know why the roomiest is full
            roomiest = max(own, key=lambda one: room(state, one))
            cause = Why.ALL_BALLOONS_FULL(limit=cause, cause=obstacle(state, roomiest, cpu) or "")
        raise NotPlacedError(cause)
    name = add_balloon(state, type_, paths)
    return Seat(name, (Why.NO_OTHER_BALLOON(balloon=name),))


def _companions(
    state: BalloonState, type_: BalloonType, own: list[Balloon], container: Container, group: str
) -> Iterator[tuple[Why, list[Balloon]]]:
    """Yield the balloons that hold its group, then its pod, and then its namespace."""
    if group:
        yield (
            Why.WITH_GROUP,
            [b for b in own if any(m.placement.group == group for m in state.members_of(b))],
        )
    if not type_.spreads_pods and (of_pod := state.of_pod(container.pod_uid)):
        names = {one.placement.pool for one in of_pod if one.placement.sharing is Sharing.BALLOON}
        yield Why.WITH_POD, [one for one in own if one.name in names]
    if type_.per_namespace:
        space = container.namespace
        yield (
            Why.WITH_NAMESPACE,
            [b for b in own if any(m.container.namespace == space for m in state.members_of(b))],
        )


def _obstacle_to_new(
    state: BalloonState, type_: BalloonType, existing: int, paths: Sequence[Path], millicores: int
) -> Reason | None:
    if 0 < type_.max_balloons <= existing:
        return Why.NO_MORE_BALLOONS(type=type_.name, count=type_.max_balloons)
    return obstacle(state, Balloon("", type_, 0), millicores, paths)


def new_paths(state: BalloonState, type_: BalloonType, found_on: int = 0) -> Sequence[Path]:
    """Return the parts of a new balloon, or those that suit the CPUs that one was `found_on`."""
    if not type_.components:
        return PLAIN
    layout, chosen = state.layout, list(enumerate(type_.components))
    if type_.balances_components:
        used = Counter(
            one.name
            for balloon in state.balloons.values()
            for path in paths_of(state, balloon)
            for one in layout.lineage(balloon.type, path)
        )

        def rank(name: str) -> tuple[bool, int]:
            is_there = any(preference.cpus & found_on for preference in layout.near[name])
            return not is_there, used[name]

        chosen = [min(chosen, key=lambda entry: rank(entry[1]))]
    return [
        (at, *path)
        for at, name in chosen
        for path in new_paths(state, layout.types[name], found_on)
    ]


def add_balloon(state: BalloonState, type_: BalloonType, paths: Sequence[Path]) -> str:
    """Add a balloon without CPUs, and return its name."""
    names = (f"{type_.name}[{number}]" for number in count())
    name = next(name for name in names if name not in state.balloons)
    for path in paths:
        state.add_part(name, path)
    return name


def add_start_up_balloons(
    state: BalloonState,
    bias: Bias = NEUTRAL,
    awaited: Mapping[str, Iterable[int]] | None = None,
) -> None:
    """Give each type its `minBalloons`, the types of high priority first.

    `awaited` has, by type, the cpusets of running containers that are about to join them.
    """
    order = list(Priority)
    for type_ in sorted(state.layout.types.values(), key=lambda one: order.index(one.priority)):
        cpusets = iter((awaited or {}).get(type_.name, ()))
        for _ in range(type_.min_balloons - len(state.of_type(type_))):
            had = next(cpusets, 0)
            name = add_balloon(state, type_, new_paths(state, type_, found_on=had))
            refit(state, name, bias=replace(bias, had=had))


def refit(
    state: BalloonState,
    name: str,
    joining: Sequence[Container] = (),
    bias: Bias = NEUTRAL,
    *,
    within: int = -1,
) -> None:
    """Bring a balloon to the size for its members and those `joining`, as far as CPUs are idle.

    It gains no more CPUs than are idle `within` this set, so with 0 it only shrinks.
    """
    layout, balloon = state.layout, state.balloons[name]
    millicores = balloon.millicores + sum([one.resources.cpu for one in joining])
    is_occupied = bool(joining or balloon.members)
    sizes = layout.sizes(balloon.type, paths_of(state, balloon), millicores, is_occupied)
    if sizes.get(()) == balloon.cpus.bit_count() and name not in state.short:
        return
    members = chain((one.container for one in state.members_of(balloon)), joining)
    hints = list(dict.fromkeys(hint for one in members for hint in device_hints(one)))
    state.short -= {name}
    for path, holder in state.parts_of(name).items():
        placement, id_ = holder.placement, holder.container.id
        cpus, why = placement.exclusive.bits, placement.why
        chooser = Chooser(state, layout.lineage(balloon.type, path), cpus, hints)
        if (lacking := sizes[path] - cpus.bit_count()) < 0:
            cpus ^= chooser.lose(-lacking)
        elif some := min(lacking, (state.idle & within).bit_count()):
            cpus |= (gained := chooser.gain(some, bias))
            why = (chooser.why(gained),)
        if cpus.bit_count() < sizes[path]:
            state.short |= {name}
        if cpus != placement.exclusive.bits:
            warnings = tuple(chooser.unmet(cpus))
            state.amend(id_, exclusive=CpuSet(cpus), why=why if cpus else (), warnings=warnings)


def after_leaving(state: BalloonState, name: str) -> None:
    """Shrink a balloon that a container has left, or delete it if it is no longer needed."""
    balloon = state.balloons[name]
    if balloon.members or len(state.of_type(balloon.type)) <= balloon.type.min_balloons:
        refit(state, name)
        return
    for holder in state.of_pod(name):
        state.remove(holder.container.id)
    state.short -= {name}
