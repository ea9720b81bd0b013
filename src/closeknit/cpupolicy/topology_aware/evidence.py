"""Tells what a running container has, from its cpuset and from the journal's record.

What runs outranks what is remembered, since another plugin may have pinned the node meanwhile. The
record stands only where the cpuset agrees with it, or cannot be right.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from enum import IntEnum
from functools import reduce
from operator import or_

from msgspec import Struct
from msgspec.structs import replace

from closeknit.cpupolicy.container import Container, CpuAllocation, Placement, Sharing
from closeknit.cpupolicy.demand import (
    Demand,
    demand_of,
    ignored_preferences,
    may_keep,
    memory_kinds,
    usable_mems,
)
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.pinning import visible_cpus
from closeknit.cpupolicy.reasons import Why
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.pod import MILLI
from closeknit.model.runtime import Pinning

_UNPINNED = Pinning()


class Certainty(IntEnum):
    """Lower is more certain."""

    CLAIMED = -1  # a claim that a container uses, or that container
    CONFIRMED = 0  # the cpuset and the record agree
    OBSERVED = 1  # the cpuset has the right shape
    UNUSED_CLAIM = 2  # it may have been released while the state could not be saved
    REMEMBERED = 3
    GUESSED = 4  # picked from a cpuset of the wrong shape
    EXITED = 5


class Candidate(Struct, frozen=True):
    certainty: Certainty
    container: Container
    placement: Placement
    is_whole: bool  # it is all that the container should have


class Evidence:
    def __init__(
        self,
        layout: CpuLayout,
        found: Mapping[str, Pinning],
        remembered: Mapping[str, CpuAllocation],
        used_claims: Collection[str],
    ) -> None:
        self._layout, self._found, self._remembered = layout, found, remembered
        self._used_claims = used_claims
        self._users = Counter([pinning.cpus.bits for pinning in found.values() if pinning.cpus])
        self._were_taken = reduce(or_, [one.placement.taken for one in remembered.values()], 0)

    def candidates(self, container: Container) -> Iterator[Candidate]:
        """Yield the placements that the container may have, if there is any sign of one."""
        found, record = self._found.get(container.id, _UNPINNED), self._remembered.get(container.id)
        if record is None or record.placement.sharing is Sharing.BALLOON:
            yield from self._observed(container, found, EMPTY)
            return
        had, cpus = record.placement, found.cpus or EMPTY
        if not may_keep(self._layout, container, had):
            return
        was_squeezed = had.warnings and any(one.code is Why.UNPLACED for one in had.warnings)
        is_whole = record.container.resources == container.resources and not was_squeezed
        if container.is_claim or container.claims:
            # A claim's containers are placed anew, since the claim may have to move.
            is_whole &= container.is_claim and len(had.exclusive) * MILLI == container.resources.cpu
            is_used = container.claims or container.id in self._used_claims
            certainty = Certainty.CLAIMED if is_used else Certainty.UNUSED_CLAIM
            yield Candidate(certainty, container, had, is_whole)
            return
        if cpus and self._agrees(container, had, cpus):
            if found.mems != had.mems:
                had = replace(had, mems=self._mems(container, had, found))
            yield Candidate(Certainty.CONFIRMED, container, had, is_whole)
            return
        for seen in self._observed(container, found, had.exclusive):
            if seen.certainty is Certainty.OBSERVED and not self._trespasses(seen, had, cpus):
                yield seen
        # The record is written before the reply, which may never have arrived.
        certainty = Certainty.EXITED if container.has_exited else Certainty.REMEMBERED
        yield Candidate(certainty, container, had, is_whole)

    def _agrees(self, container: Container, had: Placement, cpus: CpuSet) -> bool:
        layout = self._layout
        own = visible_cpus(layout, had.exclusive, container.preferences.hide_hyperthreads)
        if had.sharing is Sharing.NONE:
            return cpus == own
        if had.sharing is not Sharing.POOL:
            return True
        if own and (not own <= cpus or own & self._of_others(cpus)):
            return False
        pool = layout.pool_named.get(had.pool)
        if pool is None or cpus.bits & ~pool.cpus:
            return False
        # Exclusive CPUs may have left a wide pool with CPUs in only one of its branches.
        rest = pool.cpus & layout.sharable.bits & ~cpus.bits & ~self._were_taken
        return not rest or layout.root.smallest_around(cpus.bits) is pool

    def _mems(self, container: Container, had: Placement, found: Pinning) -> NodeSet:
        """Take no memory node away. Add the recorded nodes only if none of them is in use."""
        layout = self._layout
        is_pinned = layout.settings.pin_memory and not container.preferences.preserve_memory
        if not (is_pinned and found.mems):
            return had.mems
        differing = found.mems.bits ^ usable_mems(layout, CpuAllocation(container, had)).bits
        if not differing & ~layout.memory.of_all_gpus:
            return had.mems
        return found.mems if found.mems & had.mems else found.mems | had.mems

    def _trespasses(self, seen: Candidate, had: Placement, cpus: CpuSet) -> bool:
        """Whether a container is on others' CPUs, while its recorded CPUs still wait for it."""
        if not (had.exclusive and seen.placement.exclusive):
            return False
        others = self._of_others(cpus)
        return bool(seen.placement.exclusive & others) and not had.exclusive & others

    def _of_others(self, cpus: CpuSet) -> CpuSet:
        """Return the CPUs of all containers but one that has `cpus`.

        Containers that were never pinned, or pinned to every CPU, tell nothing about the rest.
        """
        own, every, users = cpus.bits, self._layout.machine.cpus.bits, self._users.items()
        others = [other for other, count in users if count > (other == own) and other != every]
        return CpuSet(reduce(or_, others, 0))

    def _observed(self, container: Container, found: Pinning, had: CpuSet) -> Iterator[Candidate]:
        layout, cpus = self._layout, found.cpus
        if not cpus:
            return
        demand = demand_of(layout, container)
        if demand.sharing in (Sharing.RESERVED, Sharing.PRESERVED) or demand.unconfined:
            return
        if container.is_guest or container.claims:
            return
        # Without a limit it has every node, which does not tell where its pages are.
        every = layout.memory.of_kinds(memory_kinds(layout, container))
        mems = (found.mems or EMPTY) - NodeSet(layout.memory.of_all_gpus)
        if demand.exclusive and layout.machine.cpus <= cpus and not (mems and every & ~mems.bits):
            return  # it was unpinned, which is as if it had never been pinned
        is_telling = container.resources.memory_limit or mems != NodeSet(every)
        exclusive = self._own_cpus(container, cpus, demand, had)
        placement = Placement(
            pool=layout.root.smallest_around(cpus.bits).name,
            sharing=demand.sharing,
            millicores=demand.millicores,
            exclusive=exclusive,
            mems=mems if is_telling else EMPTY,
            why=(demand.because, Why.FOUND_RUNNING()),
            warnings=tuple(ignored_preferences(layout, container, bool(exclusive))),
        )
        is_whole = len(exclusive) == demand.exclusive and cpus != layout.machine.cpus
        if demand.sharing is Sharing.NONE:
            hides = container.preferences.hide_hyperthreads
            has_shape = cpus in (exclusive, visible_cpus(layout, exclusive, hides))
        else:
            has_shape = bool(cpus & layout.sharable - exclusive)
        certainty = Certainty.OBSERVED if is_whole and has_shape else Certainty.GUESSED
        yield Candidate(certainty, container, placement, is_whole)

    def _own_cpus(self, container: Container, cpus: CpuSet, demand: Demand, had: CpuSet) -> CpuSet:
        """Tell which CPUs of a cpuset are exclusive. Where it leaves a choice, `had` decides."""
        if not demand.exclusive:
            return EMPTY
        if demand.sharing is Sharing.NONE and len(cpus) == demand.exclusive:
            return cpus
        layout, others = self._layout, self._of_others(cpus)
        if layout.machine.cpus <= cpus:
            return EMPTY  # none of them is more its own than the rest
        private = cpus - others - layout.kept or (EMPTY if demand.sharing is Sharing.POOL else cpus)
        hidden = EMPTY
        if container.preferences.hide_hyperthreads:
            hidden = CpuSet(layout.with_siblings(private.bits)) - private - others

        def order(cpu: int) -> tuple[bool, bool, int]:
            core = CpuSet(layout.with_siblings(1 << cpu)).first  # so that whole cores are taken
            place = core if demand.sharing is Sharing.NONE else cpu
            return cpu not in layout.isolated, cpu not in had, place

        return CpuSet.of([*sorted(private, key=order), *hidden][: demand.exclusive])
