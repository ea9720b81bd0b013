"""Tells which balloons run on a node, from the journal, or else from the containers' cpusets.

What runs outranks what is remembered, since another plugin may have pinned the node meanwhile.
Without a record, containers with equal cpusets are one balloon. The cpuset of one that borrows also
has idle CPUs, and its own are those that the other borrowers lack.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from closeknit.cpupolicy.balloons.layout import PLAIN, BalloonLayout, Path
from closeknit.cpupolicy.balloons.state import hides_hyperthreads, path_of, type_in
from closeknit.cpupolicy.container import Container, CpuAllocation, Placement, Sharing
from closeknit.cpupolicy.settings import BalloonType, Unit
from closeknit.model.runtime import Pinning


class Recorded(Struct):
    name: str
    type: BalloonType
    parts: dict[Path, Placement]
    members: list[Container]


class Observed(Struct):
    """Containers of one type that run on the same CPUs."""

    type: BalloonType
    cpus: int  # with the threads that are hidden from them
    seen: int
    members: list[Container]


class Evidence:
    def __init__(
        self,
        layout: BalloonLayout,
        found: Mapping[str, Pinning],
        remembered: Mapping[str, CpuAllocation],
    ) -> None:
        self._layout, self._remembered = layout, remembered
        self._cpusets = {id_: one.cpus.bits for id_, one in found.items() if one.cpus}
        self._parts: dict[str, dict[Path, Placement]] = defaultdict(dict)  # by balloon
        for one in remembered.values():
            if one.container.is_balloon:
                self._parts[one.placement.pool][path_of(one)] = one.placement
        self.owned = {  # the CPUs of each recorded balloon
            name: sum([part.exclusive.bits for part in parts.values()])
            for name, parts in self._parts.items()
        }

    def cpus_of(self, container: Container) -> int:
        """Return the CPUs that a container is known to run on, or none."""
        if cpus := self._cpusets.get(container.id):
            return cpus
        record = self._remembered.get(container.id)
        had = record and record.placement
        return self.owned.get(had.pool, 0) | had.exclusive.bits if had else 0

    def overlaps_a_cpuset(self, holder: Container) -> bool:
        """Whether a pinned container has one of the holder's CPUs."""
        own, every = self.cpus_of(holder), self._layout.machine.cpus.bits
        return any(cpus & own and cpus != every for cpus in self._cpusets.values())

    def recorded(self, typed: Sequence[tuple[Container, BalloonType]]) -> Iterator[Recorded]:
        """Yield the journal's balloons that may still stand, with the members that stay."""
        members = defaultdict(list)
        for container, now in typed:
            had = record.placement if (record := self._remembered.get(container.id)) else None
            if had and had.sharing is Sharing.BALLOON and type_in(had.pool) == now.name:
                members[had.pool].append(container)
        for name, parts in self._parts.items():
            type_ = self._layout.types.get(type_in(name))
            if type_ is None or not self._layout.is_shape(type_, list(parts)):
                continue
            own = self.owned[name]
            seen = {one.id: self._cpusets.get(one.id) for one in members[name]}
            cpusets = filter(None, set(seen.values()))
            whole = {cpus: self._with_hidden(cpus) if own & ~cpus else cpus for cpus in cpusets}
            # The journal is written before the reply, so some members may lag behind the others.
            if not whole or any(not own & ~cpus for cpus in whole.values()):
                staying = [m for m in members[name] if whole.get(seen[m.id] or 0, -1) & (own or -1)]
                yield Recorded(name, type_, parts, staying)

    def _with_hidden(self, cpus: int) -> int:
        """A cpuset with one thread of each core may hide the others."""
        tree = self._layout.tree
        return tree.around(cpus, Unit.CORE) if tree.one_of_each(cpus, Unit.CORE) == cpus else cpus

    def observations(self, typed: Sequence[tuple[Container, BalloonType]]) -> list[Observed]:
        """Group containers by their cpusets. The likeliest balloons come first."""
        tree, found = self._layout.tree, dict[tuple[str, int], Observed]()
        hiding: list[tuple[Container, BalloonType, int]] = []
        for container, type_ in typed:
            cpus = self._cpusets.get(container.id, 0)
            if not cpus or (cpus == self._layout.machine.cpus.bits and not type_.borrows_in):
                continue
            if hides_hyperthreads(type_, container):
                hiding.append((container, type_, cpus))
            else:
                observed = found.setdefault((type_.name, cpus), Observed(type_, cpus, cpus, []))
                observed.members.append(container)
        observations = list(found.values())
        if hiding:
            found = {
                (name, tree.one_of_each(cpus, Unit.CORE)): s for (name, cpus), s in found.items()
            }
        for container, type_, cpus in hiding:
            if (type_.name, cpus) not in found:
                # What it sees is the lowest CPU that it has of each core.
                cores = (core for core in tree.units[Unit.CORE] if core & cpus)
                whole = sum([core & -(core & cpus) for core in cores])
                found[type_.name, cpus] = Observed(type_, whole, cpus, [])
                observations.append(found[type_.name, cpus])
            found[type_.name, cpus].members.append(container)
        return sorted(filter(self._is_plausible, observations), key=self._doubt)

    def _size(self, one: Observed) -> int:
        if one.type.components:
            return one.seen.bit_count()
        millicores = sum([member.resources.cpu for member in one.members])
        return self._layout.sizes(one.type, PLAIN, millicores, True)[()]

    def _has_size(self, one: Observed) -> bool:
        return one.seen.bit_count() <= self._size(one) <= one.cpus.bit_count()

    def _is_plausible(self, one: Observed) -> bool:
        """Another policy's shared pool is no balloon, if the type keeps pods apart."""
        type_, pods = one.type, {member.pod_uid for member in one.members}
        keeps_apart = type_.prefers_new or type_.per_namespace
        return bool(type_.borrows_in) or len(pods) == 1 or not keeps_apart or self._has_size(one)

    def _doubt(self, one: Observed) -> tuple[bool, bool, int]:
        return bool(one.type.borrows_in), not self._has_size(one), one.cpus.bit_count()

    def certainly_own(self, one: Observed, others: Sequence[Observed]) -> tuple[int, int]:
        """Return the CPUs that must be a balloon's own, and those that no other balloon shows."""
        tree, private, denied = self._layout.tree, one.cpus, self._layout.isolated.bits
        for other in others:
            if other is not one:
                private &= ~(other.cpus if other.type.borrows_in else other.seen)
                if other.type.borrows_in:
                    denied |= tree.around(other.seen, other.type.borrows_in) & ~other.cpus
        if not (level := one.type.borrows_in):
            return one.seen, private | one.seen
        own = one.seen & denied
        for unit in tree.units[level]:  # it borrows only where it has a CPU
            if unit & one.seen and not unit & own:
                cpus = unit & one.seen & private or unit & one.seen
                own |= cpus & -cpus
        return own, private

    def for_empty_balloons(self, observations: Sequence[Observed]) -> list[int]:
        """Return the CPUs that borrowers lack although in their reach, then all that they lack."""
        withheld = lent = 0
        for one in observations:
            if level := one.type.borrows_in:
                withheld |= self._layout.tree.around(one.seen, level) & ~one.cpus
                lent |= one.seen
        return [withheld & ~self._layout.isolated.bits, ~lent]
