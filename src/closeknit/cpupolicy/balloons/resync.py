"""Builds the state for containers that already run: after a restart, a reload or a hot-plug.

Every balloon that runs first gets its CPUs back. Only then does any balloon grow, or is one made.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from closeknit.cpupolicy.balloons import instances, matching, place
from closeknit.cpupolicy.balloons.choosing import Bias
from closeknit.cpupolicy.balloons.evidence import Evidence, Observed, Recorded
from closeknit.cpupolicy.balloons.instances import Seat
from closeknit.cpupolicy.balloons.layout import BalloonLayout, Path
from closeknit.cpupolicy.balloons.matching import Match
from closeknit.cpupolicy.balloons.state import BalloonState, type_in
from closeknit.cpupolicy.claims import used_claims
from closeknit.cpupolicy.container import Container, CpuAllocation, Placement, Sharing
from closeknit.cpupolicy.permissions import class_of
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import BalloonType
from closeknit.model.errors import NotPlacedError
from closeknit.model.idset import CpuSet
from closeknit.model.pod import MILLI
from closeknit.model.reason import Reason
from closeknit.model.runtime import Pinning


class Rebuild:
    def __init__(
        self,
        layout: BalloonLayout,
        found: Mapping[str, Pinning],
        remembered: Mapping[str, CpuAllocation],
        changed_types: Collection[str] | None = None,
    ) -> None:
        """`changed_types` is given for a new configuration. Their balloons are made anew."""
        self.state = BalloonState(layout)
        self.unplaced: dict[str, Reason] = {}
        self._layout, self._found, self._remembered = layout, found, remembered
        self._changed_types = changed_types
        self._evidence = Evidence(layout, found, remembered)
        self._matches: dict[str, Match] = {}
        self._members: dict[str, list[Container]] = {}  # by balloon; they are added last
        self._seated: set[str] = set()

    def run(self, running: Sequence[Container]) -> None:
        evidence = self._evidence
        self._matches = {one.id: self._match(one) for one in running}
        used = used_claims(running)
        for one in running:
            # An unused claim may have been released while the state could not be saved.
            is_stale = one.is_claim and one.id not in used and evidence.overlaps_a_cpuset(one)
            if (one.is_claim or one.is_promise) and not is_stale:
                self._keep_holder(one)
        observations = self._restore_balloons(running)
        pending = [one for one in running if one.id not in self._seated]
        in_use = CpuSet.union(CpuSet(evidence.cpus_of(one)) for one in pending).bits
        # With any record, the cpusets are either explained by it or another policy's.
        has_records = any(not one.container.is_claim for one in self._remembered.values())
        first = [] if has_records else evidence.for_empty_balloons(observations)
        bias = Bias(first=first, last=[~in_use])
        pending += self._resize_restored(bias)
        instances.add_start_up_balloons(self.state, bias, self._cpusets_by_type(pending))
        for name, members in self._members.items():
            seat = Seat(name, (Why.FOUND_IN_BALLOON(balloon=name),))
            for one in members:
                self._add_member(seat, one)
        self._place_anew(pending, bias)

    def shortage(self) -> tuple[int, int]:
        """Return how many containers have no room, and the millicores that the balloons lack."""
        lacking = sum([max(-one.spare, 0) for one in self.state.balloons.values()])
        return len(self.unplaced), lacking

    def moved(self) -> list[str]:
        """Return the members and claims that have lost CPUs, and got others in their place."""
        state, ids = self.state, []
        for id_, record in self._remembered.items():
            placed, had = state.placed.get(id_), record.placement
            if placed is None or record.container.is_balloon:
                continue
            now, then = placed.placement.exclusive.bits, had.exclusive.bits
            if placed.placement.sharing is Sharing.BALLOON:
                now = state.balloons[placed.placement.pool].cpus
                then |= self._evidence.owned.get(had.pool, 0)
            if then & ~now and (now & ~then or record.container.is_claim):
                ids.append(id_)
        return ids

    def _match(self, container: Container) -> Match:
        """The journal and a node report have no labels, so there the recorded type stands."""
        found = matching.match(self._layout, self._layout.balloons, container)
        record = self._remembered.get(container.id)
        is_reloaded = self._changed_types is not None and not container.has_exited
        if record is None or container.id in self._found or is_reloaded:
            return found
        had = record.placement
        if had.sharing is Sharing.PRESERVED and not container.labels:
            return Match(None, had.why[0] if had.why else Why.PRESERVED())
        if had.sharing is Sharing.BALLOON and type_in(had.pool) in self._layout.types:
            return found if place.lacks_room(had) else found._replace(type=type_in(had.pool))
        return found

    def _restore_balloons(self, running: Sequence[Container]) -> list[Observed]:
        """Take the journal's balloons, then those that the cpusets show, and then empty ones."""
        layout, state, changed = self._layout, self.state, self._changed_types or ()
        typed = [
            (one, layout.types[name])
            for one in running
            if (name := self._matches[one.id].type)
            and not (one.claims or one.is_claim or one.is_promise)
        ]
        recorded = [one for one in self._evidence.recorded(typed) if one.type.name not in changed]
        for balloon in recorded:
            if balloon.members:
                self._restore_recorded(balloon)
        unexplained = [
            (one, type_)
            for one, type_ in typed
            if one.id not in self._seated and not place.is_unconfined(layout, one, type_.name)
        ]
        observations = self._evidence.observations(unexplained)
        for observed in observations:
            self._restore_observed(observed, observations)
        for balloon in recorded if not changed else ():  # new preferences may need their CPUs
            if balloon.members or balloon.name in state.balloons:
                continue
            if len(state.of_type(balloon.type)) < balloon.type.min_balloons:
                self._restore_recorded(balloon)
        self._seat_unconfined(typed)
        return observations

    def _keep_holder(self, holder: Container) -> None:
        record = self._remembered.get(holder.id)
        cpus = record.placement.exclusive if record else CpuSet()
        if (
            record
            and len(cpus) * MILLI == holder.resources.cpu
            and not cpus.bits & ~self.state.idle
        ):
            pool = self._layout.root.smallest_around(cpus.bits).name
            cpu_class = class_of(self._layout, holder)
            kept = replace(record.placement, pool=pool, idle=CpuSet(), cpu_class=cpu_class)
            place.add(self.state, holder, kept, cpus.bits, kept.mems.bits)
            self._seated.add(holder.id)

    def _may_add(self, type_: BalloonType) -> bool:
        most = type_.max_balloons
        return not type_.is_forbidden and (not most or len(self.state.of_type(type_)) < most)

    def _seat(self, name: str, paths: Sequence[Path], members: Sequence[Container]) -> None:
        """Take the members that the type's bounds allow, and those too large for any balloon."""
        type_, seated = self.state.balloons[name].type, self._members.setdefault(name, [])
        most = self._layout.most_cpus(type_, paths) * MILLI
        left = most - sum(one.resources.cpu for one in seated)

        def turn(one: Container) -> tuple[bool, bool]:
            record = self._remembered.get(one.id)
            return one.resources.cpu > most, bool(record and place.lacks_room(record.placement))

        for one in sorted(members, key=turn):
            if one.resources.cpu <= left or 0 < most < one.resources.cpu:
                left -= one.resources.cpu
                seated.append(one)
                self._seated.add(one.id)

    def _restore_recorded(self, balloon: Recorded) -> None:
        if not self._may_add(balloon.type):
            return
        for path, had in balloon.parts.items():
            cpus = CpuSet(had.exclusive.bits & self.state.idle)
            self.state.add_part(balloon.name, path, replace(had, exclusive=cpus))
        self._seat(balloon.name, list(balloon.parts), balloon.members)

    def _restore_observed(self, observed: Observed, observations: Sequence[Observed]) -> None:
        state, type_ = self.state, observed.type
        if not (self._may_add(type_) and observed.seen & state.idle):
            return
        own, private = self._evidence.certainly_own(observed, observations)
        paths = instances.new_paths(state, type_, found_on=own or observed.seen)
        name = instances.add_balloon(state, type_, paths)
        self._seat(name, paths, observed.members)
        parts = self._divided(type_, paths, self._members[name], own & state.idle)
        for path, cpus in parts.items():
            state.amend(state.parts_of(name)[path].container.id, exclusive=CpuSet(cpus))
        if type_.components or state.balloons[name].cpus != observed.cpus:
            bias = Bias(first=[observed.cpus, private, own])
            instances.refit(state, name, self._members[name], bias, within=observed.cpus)
            for holder in state.of_pod(name):
                state.amend(holder.container.id, why=())

    def _divided(
        self, type_: BalloonType, paths: Sequence[Path], members: Sequence[Container], cpus: int
    ) -> dict[Path, int]:
        """Give each part the CPUs that it prefers, and the rest to the parts that have room."""
        if not type_.components:
            return {(): cpus}
        layout, parts = self._layout, dict.fromkeys(paths, 0)
        sizes = layout.sizes(type_, paths, sum(one.resources.cpu for one in members), True)
        near = {path: layout.near[layout.lineage(type_, path)[-1].name] for path in paths}
        preferred = [(path, preference.cpus) for path in paths for preference in near[path][:1]]
        for path, among in (*preferred, *((path, -1) for path in paths)):
            some = CpuSet.of(
                islice(CpuSet(cpus & among), sizes[path] - parts[path].bit_count())
            ).bits
            parts[path], cpus = parts[path] | some, cpus ^ some
        return parts

    def _seat_unconfined(self, typed: Sequence[tuple[Container, BalloonType]]) -> None:
        """Their cpusets tell nothing, but their requests are part of their balloon's size."""
        for one, type_ in typed:
            if one.id not in self._seated and place.is_unconfined(self._layout, one, type_.name):
                for balloon in self.state.of_type(type_)[:1]:
                    self._seat(balloon.name, instances.paths_of(self.state, balloon), [one])

    def _resize_restored(self, bias: Bias) -> list[Container]:
        """Bring the balloons to their sizes. Return the members of those that have no CPU."""
        state, leftover = self.state, []
        for within in (0, -1):  # all shrink before any grows
            for name, members in self._members.items():
                had = self._evidence.cpus_of(members[0]) if members else 0
                own = Bias(had=had, last=bias.last)
                instances.refit(state, name, members, own, within=within)
        for name, members in list(self._members.items()):
            if not (members and state.balloons[name].cpus):
                leftover += self._members.pop(name)
                instances.after_leaving(state, name)
        return leftover

    def _cpusets_by_type(self, pending: Sequence[Container]) -> dict[str, dict[int, None]]:
        """Return the distinct cpusets, in their order, of the containers that need a balloon."""
        found: dict[str, dict[int, None]] = {}
        for one in pending:
            name, cpus = self._matches[one.id].type, self._evidence.cpus_of(one)
            if name and cpus and not (one.is_claim or one.is_promise):
                found.setdefault(name, {})[cpus] = None
        return found

    def _add_member(self, seat: Seat, container: Container) -> None:
        state, found, name = self.state, self._matches[container.id], seat.balloon
        record, more = self._remembered.get(container.id), []
        if (balloon := state.balloons[name]).spare < container.resources.cpu:
            lacking = -((balloon.spare - container.resources.cpu) // MILLI)
            cause = instances.obstacle(state, balloon, container.resources.cpu)
            cause = cause or Why.NO_IDLE_CPUS(type=balloon.type.name, count=lacking, idle=0)
            self.unplaced[container.id] = cause
            more.append(Why.BALLOON_OVERFULL(balloon=name, cause=cause))
        had = record.placement if record and record.placement.pool == name else None
        nodes = self._nodes_of(container)
        self.state = place.join(state, container, found, seat, nodes, *more, earlier=had)

    def _nodes_of(self, container: Container) -> int:
        """Without a limit a container has every node, which does not tell where its pages are."""
        record, found = self._remembered.get(container.id), self._found.get(container.id)
        nodes = record.placement.mems.bits if record else 0
        is_pinned = container.resources.memory_limit and not container.preferences.preserve_memory
        if is_pinned and found and found.mems and not container.may_use_pages:
            return found.mems.bits if found.mems.bits & nodes else found.mems.bits | nodes
        return nodes

    def _place_anew(self, pending: Sequence[Container], bias: Bias) -> None:
        def turn(one: Container) -> tuple[bool, bool, bool]:
            return not one.is_claim, one.is_reservation, bool(one.claims)

        for one in sorted(pending, key=turn):
            found, had = self._matches[one.id], self._evidence.cpus_of(one)
            is_unseen = found.type and place.is_unconfined(self._layout, one, found.type)
            first = [had] if one.is_claim else bias.first if is_unseen else ()
            own, nodes = Bias(first=first, had=had, last=bias.last), self._nodes_of(one)
            try:
                self.state = place.place(self.state, one, found, own, nodes)
            except NotPlacedError as error:
                if one.is_claim:
                    empty = Placement(pool=self._layout.root.name, sharing=Sharing.NONE)
                    warning = Why.UNPLACED(cause=error.reason)
                    self.state.add(CpuAllocation(one, replace(empty, warnings=(warning,))))
                elif one.is_reservation:
                    continue
                else:
                    self.state = place.squeeze_in(self.state, one, found, error.reason, own, nodes)
                self.unplaced[one.id] = error.reason
        for name in list(self.state.balloons) if pending else ():
            self.state = place.widen_memory(self.state, name)
