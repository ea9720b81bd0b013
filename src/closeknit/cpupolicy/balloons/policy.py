"""The balloons policy, as the allocator sees it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from closeknit.cpupolicy import zones
from closeknit.cpupolicy.balloons import instances, matching, place
from closeknit.cpupolicy.balloons.choosing import NEUTRAL, Bias
from closeknit.cpupolicy.balloons.layout import BalloonLayout
from closeknit.cpupolicy.balloons.resync import Rebuild
from closeknit.cpupolicy.balloons.state import BalloonState, type_in
from closeknit.cpupolicy.container import Container, CpuAllocation, Sharing
from closeknit.cpupolicy.demand import Anchor, GpuSite, beside_gpus, hinted_cpus
from closeknit.cpupolicy.devices import with_current_hints
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.locality import is_local
from closeknit.cpupolicy.pod_level import within_pod, within_pods
from closeknit.cpupolicy.policy import PoolUse, Resync
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import BalloonType
from closeknit.model import wording
from closeknit.model.errors import InputError, NotPlacedError
from closeknit.model.runtime import Pinning


class Balloons(Struct, frozen=True):
    """Implements CpuPolicy, which says what each decision means."""

    state: BalloonState

    @staticmethod
    def of(layout: CpuLayout, placed: Iterable[CpuAllocation] = ()) -> "Balloons":
        assert isinstance(layout, BalloonLayout)
        state = BalloonState(layout)
        for one in placed:
            state.add(one)
        for name in list(state.balloons):  # the scheduler leaves out the pods that it would evict
            instances.after_leaving(state, name)
        instances.add_start_up_balloons(state)
        return Balloons(state)

    def allocate(self, container: Container, sites: Sequence[GpuSite] = ()) -> "Balloons":
        old, layout = self.state, self.state.layout
        container = within_pod(container, (one.container for one in old.of_pod(container.pod_uid)))
        found = matching.match(layout, layout.balloons, container)
        if found.ignored and found.ignored.code is Why.UNKNOWN_TYPE and not container.claims:
            raise NotPlacedError(found.ignored)
        # A runtime can report a restarted container before the end of its last instance.
        before = old.placed.get(container.id) or old.find(container.pod_uid, container.name)
        draft = None
        if before and _stays(old, before, container, found.type):
            with suppress(NotPlacedError):  # if it has grown meanwhile, another balloon may do
                draft = _replaced(old, before, container, found)
        if draft is None:
            draft, bias = old.copy(), NEUTRAL
            if sites and not container.gpus:
                beside = beside_gpus(layout, old.placed.values(), sites, True)
                bias = Bias(last=[~cpus for cpus in beside])
            if before:
                bias = replace(bias, had=old.own_cpus(before).bits)
                _remove(draft, [before.container.id])
            draft = place.place(draft, container, found, bias, _nodes_kept(before, container))
        place.check_strict_hints(draft, container.id)
        return Balloons(place.follow(draft, old))

    def resize(self, container: Container, sites: Sequence[GpuSite] = ()) -> "Balloons":
        old, before = self.state, self.state.placed[container.id]
        if before.placement.sharing is Sharing.BALLOON:
            found = matching.match(old.layout, old.layout.balloons, container)
            return Balloons(place.follow(_replaced(old, before, container, found), old))
        if container.resources != before.container.resources:
            return self.allocate(container)
        draft = old.copy()
        draft.add(CpuAllocation(container, before.placement))
        draft.update_locality(container.id)
        return Balloons(draft)

    def release(self, container_ids: Iterable[str]) -> "Balloons":
        if not (known := [id_ for id_ in container_ids if id_ in self.state.placed]):
            return self
        draft = self.state.copy()
        _remove(draft, known)
        return Balloons(place.follow(draft, self.state))

    def with_exited(self, container_id: str) -> "Balloons":
        return Balloons(self.state.with_exited(container_id))

    def resync(
        self,
        running: Sequence[Container],
        found: Mapping[str, Pinning],
        remembered: Mapping[str, CpuAllocation],
    ) -> Resync:
        return _rebuild(self.state.layout, within_pods(running), found, remembered)

    def adapt(self, layout: CpuLayout) -> Resync:
        old, placed = self.state.layout.machine, self.state.placed
        running = [with_current_hints(p.container, old, layout.machine) for p in placed.values()]
        return _rebuild(layout, running, {}, placed)

    def reconfigure(self, layout: CpuLayout, where: str) -> Resync:
        assert isinstance(layout, BalloonLayout)
        old, placed = self.state.layout, self.state.placed
        changed = {
            name
            for name in old.types.keys() | layout.types.keys()
            if _placing(old, name) != _placing(layout, name)
        }
        outcome = _rebuild(layout, [one.container for one in placed.values()], {}, placed, changed)
        losers = {
            placed[id_].container.title: cause
            for id_, cause in outcome.unplaced.items()
            if not place.lacks_room(placed[id_].placement)
        }
        if losers:
            problem = f"leaves no room for {wording.listing(losers)}: {next(iter(losers.values()))}"
            raise InputError(where, problem, "Make room, or move those pods first")
        return outcome

    def cpu_room(self, anchor: Anchor, *, full_cores: bool) -> Callable[[int], int]:
        free = self.state.layout.whole_cores(self.state.free) if full_cores else self.state.free
        return lambda cpus: (cpus & free).bit_count()

    def memory_room(self, nodes: int) -> int:
        return zones.guaranteed_room(self.state, nodes)

    def is_cold(self, placed: CpuAllocation) -> bool:
        return False  # this policy has no cold start

    def end_cold_start(self, container_id: str) -> "Balloons":
        return self

    def describe(self) -> list[PoolUse]:
        root, balloons = self.state.layout.root, self.state.balloons.values()
        uses = [PoolUse(one.name, 1, one.cpus, one.millicores) for one in balloons]
        return [*uses, PoolUse(root.name, 0, root.cpus, sum(one.millicores for one in balloons))]


def _stays(
    state: BalloonState, before: CpuAllocation, container: Container, type_name: str | None
) -> bool:
    """Whether a container takes the balloon of its last instance, or of its reservation.

    It is chosen again if more devices have become known, or if the reservation is far from them:
    the pod's init container may have had the balloon beside them.
    """
    had, last = before.placement, before.container
    if had.sharing is not Sharing.BALLOON or type_in(had.pool) != type_name:
        return False
    if container.claims or container.is_promise:
        return False
    if last.pod_id:
        return True
    return hinted_cpus(last) == hinted_cpus(container) and is_local(state, before)


def _replaced(
    state: BalloonState, before: CpuAllocation, container: Container, found: matching.Match
) -> BalloonState:
    """Put a container in the place of its last instance or size, or raise NotPlacedError."""
    draft, had, cpu = state.copy(), before.placement, container.resources.cpu
    draft.remove(before.container.id)
    warnings = [one for one in had.warnings if one.code is Why.BALLOON_OVERFULL]
    if cpu > had.millicores and (cause := instances.obstacle(draft, draft.balloons[had.pool], cpu)):
        if not place.is_essential(state.layout, container):
            raise NotPlacedError(cause)
        warnings = [Why.BALLOON_OVERFULL(balloon=had.pool, cause=cause)]
    instances.refit(draft, had.pool, [container])
    seat, nodes = instances.Seat(had.pool, ()), _nodes_kept(before, container)
    return place.join(draft, container, found, seat, nodes, *warnings, earlier=had)


def _nodes_kept(before: CpuAllocation | None, container: Container) -> int:
    """A running container's memory nodes never shrink. A new instance starts afresh."""
    is_running = before and before.container.id == container.id and container.pod_id
    return before.placement.mems.bits if before and is_running else 0


def _remove(draft: BalloonState, container_ids: Sequence[str]) -> None:
    placements = [draft.remove(id_).placement for id_ in container_ids]
    for name in dict.fromkeys(one.pool for one in placements if one.sharing is Sharing.BALLOON):
        instances.after_leaving(draft, name)


def _rebuild(
    layout: CpuLayout,
    running: Sequence[Container],
    found: Mapping[str, Pinning],
    remembered: Mapping[str, CpuAllocation],
    changed_types: Collection[str] | None = None,
) -> Resync:
    """Reservations and exited containers give way, if that makes room for those that run."""
    assert isinstance(layout, BalloonLayout)
    everyone = [one for one in running if not one.is_balloon]
    rebuild = Rebuild(layout, found, remembered, changed_types)
    rebuild.run(everyone)
    firm = [one for one in everyone if not one.is_reservation or one.is_claim or one.is_promise]
    if rebuild.unplaced and len(firm) < len(everyone):
        without = Rebuild(layout, found, remembered, changed_types)
        without.run(firm)
        rebuild = min(rebuild, without, key=Rebuild.shortage)
    return Resync(Balloons(rebuild.state), rebuild.moved(), rebuild.unplaced)


def _placing(layout: BalloonLayout, name: str) -> object:
    """Return the settings of a type that its running balloons cannot follow without moving."""
    if (one := layout.types.get(name)) is None:
        return None
    return _grouping(one), layout.near[name], [_placing(layout, part) for part in one.components]


def _grouping(one: BalloonType) -> object:
    together = one.group_by, one.spreads_pods, one.per_namespace, one.prefers_new
    return together, one.balances_components, one.spreads_on_cores, one.loads
