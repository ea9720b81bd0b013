"""The topology-aware policy's state, with the sums that its decisions need kept up to date.

Every decision keeps one rule: each pool has enough free CPUs for all that is shared in it and
below it. A container's useful width is only a preference, so it never refuses another container.
"""

from collections.abc import Collection
from typing import Self

from closeknit.cpupolicy.container import CpuAllocation, Sharing
from closeknit.cpupolicy.demand import (
    Anchor,
    anchor_of,
    device_hints,
    useful_width,
)
from closeknit.cpupolicy.layout import CpuLayout, Pool
from closeknit.cpupolicy.policy import CpuState
from closeknit.cpupolicy.zones import ZoneState, tally
from closeknit.model.idset import CpuSet
from closeknit.model.pod import MILLI

MEMBER_KINDS = (Sharing.POOL, Sharing.NONE)  # other containers are always in the root pool


class PoolState(ZoneState):
    def __init__(self, layout: CpuLayout) -> None:
        super().__init__(layout)
        self.reserved_millicores = 0
        self.members = [0] * len(layout.pools)  # containers of exactly this pool
        # By anchor, then pool: what containers with at least that anchor share in the subtree.
        self._millicores = [[0] * len(layout.pools) for _ in Anchor]
        self._sharers = [[0] * len(layout.pools) for _ in Anchor]
        self._by_namespace: dict[tuple[str, int], int] = {}  # (namespace, pool) -> members
        self._widths: dict[tuple[int, int, Anchor], int] = {}  # (pool, width, anchor) -> members
        # Containers that share the pool around devices in several places: ID -> the CPUs near them.
        self.spanning: dict[str, int] = {}

    def copy(self) -> Self:
        twin = super().copy()
        twin.members = list(self.members)
        twin._by_namespace = dict(self._by_namespace)
        twin._widths, twin.spanning = dict(self._widths), dict(self.spanning)
        twin._millicores = list(map(list, self._millicores))
        twin._sharers = list(map(list, self._sharers))
        return twin

    def _count(self, placed: CpuAllocation, sign: int) -> None:
        super()._count(placed, sign)
        container, placement = placed.container, placed.placement
        pool = self.pool_of(placed)
        if placement.sharing is Sharing.RESERVED:
            self.reserved_millicores += sign * placement.millicores
        elif placement.sharing in MEMBER_KINDS:
            self.members[pool.index] += sign
            if self.layout.settings.colocate_namespaces:
                tally(self._by_namespace, (container.namespace, pool.index), sign)
        if placement.sharing is Sharing.POOL:
            self._count_sharer(placed, pool, sign)

    def _count_sharer(self, placed: CpuAllocation, pool: Pool, sign: int) -> None:
        container, placement = placed.container, placed.placement
        anchor, amount = anchor_of(container), sign * placement.millicores
        for row in range(anchor + 1):
            millicores, sharers = self._millicores[row], self._sharers[row]
            for around in pool.lineage:
                millicores[around.index] += amount
                sharers[around.index] += sign
        if pool.parent and not placement.exclusive:
            tally(self._widths, (pool.index, useful_width(container), anchor), sign)
        if anchor is Anchor.LOOSE or placement.unconfined or container.is_guest:
            return
        sites, root = {hint.cpus for hint in device_hints(container)}, self.layout.root
        if len(sites) < 2 or root.smallest_around(near := CpuSet.union(sites).bits) is not pool:
            return
        if sign > 0:
            self.spanning[container.id] = near
        else:
            del self.spanning[container.id]
        for cpus in sites:  # it wants a CPU to be left beside each device
            tally(self._widths, (root.smallest_around(cpus.bits).index, 1, anchor), sign)

    def pool_of(self, placed: CpuAllocation) -> Pool:
        return self.layout.pool_named[placed.placement.pool]

    def pool_cpus(self, pool: str) -> int:
        return self.layout.pool_named[pool].cpus & (self.free | self.layout.kept.bits)

    def cpus_shared_by(self, placed: CpuAllocation) -> int:
        """A container that spans devices shares only the CPUs near them, while those suffice."""
        cpus = self.pool_cpus(placed.placement.pool)
        near = self.spanning.get(placed.container.id)
        return cpus & near if near and cpus & ~near and self._suffice(near, placed) else cpus

    def _suffice(self, near: int, placed: CpuAllocation) -> bool:
        inside = [
            pool
            for pool in self.layout.pools
            if not pool.cpus & ~near and pool.parent and pool.parent.cpus & ~near
        ]
        rivals = (self.placed[id_] for id_, cpus in self.spanning.items() if cpus & near)
        asked = sum(map(self.requested, inside)) + sum(one.placement.millicores for one in rivals)
        width = min(
            useful_width(placed.container), sum(self.layout.most_width[p.index] for p in inside)
        )
        count = (near & (self.free | self.layout.kept.bits)).bit_count()
        return count * MILLI >= asked and count >= max(width, 1)

    def pools_changed_since(self, old: CpuState) -> Collection[str]:
        flipped = old.taken ^ self.taken
        changed = {pool.name for pool in self.layout.pools if pool.cpus & flipped}
        for placed in map(self.placed.__getitem__, self.spanning):
            before = old.placed.get(placed.container.id)
            if before and old.cpus_shared_by(before) != self.cpus_shared_by(placed):
                changed.add(placed.placement.pool)
        return changed

    def is_narrow(self, pool: Pool, width: int) -> bool:
        """Whether the pool has fewer shared CPUs than this width, and a wider pool has more."""
        shared = self.free | self.layout.kept.bits
        if (count := (shared & pool.cpus).bit_count()) >= width:
            return False
        return count < self.layout.most_width[pool.index] and bool(shared & ~pool.cpus)

    def narrow_pools(self) -> set[str]:
        """Return the pools that are too narrow for one of their containers."""
        pools = self.layout.pools
        return {pools[at].name for at, width, _ in self._widths if self.is_narrow(pools[at], width)}

    def spares(self, anchor: Anchor) -> list[int]:
        """Return `spare` for each pool, less the widths of the containers that are to stay."""
        spares = [self.spare(pool, anchor) for pool in self.layout.pools]
        for at, width, own in self._widths if anchor is not Anchor.FIXED else ():
            if own is not Anchor.LOOSE and (pool := self.layout.pools[at]).parent:
                left = self.pool_cpus(pool.name).bit_count() - min(
                    width, self.layout.most_width[at]
                )
                spares[at] = min(spares[at], max(left, 0))
        return spares

    def members_from(self, namespace: str, pool: Pool) -> int:
        """Count a namespace's containers in a pool. This is 0 without `colocateNamespaces`."""
        return self._by_namespace.get((namespace, pool.index), 0)

    def spare(self, pool: Pool, anchor: Anchor = Anchor.LOOSE, joining: int | None = None) -> int:
        """Count the CPUs that the pool can give up, if containers with a weaker anchor leave it.

        `joining` is the millicores of a container that is about to share the pool. No container
        can leave the root, and a shared pool keeps one CPU even if its containers request nothing.
        The kept core counts only for the root, so that no container is confined to it.
        """
        row = anchor if pool.parent else Anchor.LOOSE
        millicores = self._millicores[row][pool.index] + (joining or 0)
        is_shared = joining is not None or self._sharers[row][pool.index] > 0
        needed = -(-millicores // MILLI) or int(is_shared)
        if pool.parent is None:
            needed = max(needed - len(self.layout.kept), 0)
        return (self.free & pool.cpus).bit_count() - needed

    def requested(self, pool: Pool) -> int:
        """Return the millicores that containers share in this pool and below it."""
        return self._millicores[Anchor.LOOSE][pool.index]

    def unrequested(self, pool: Pool) -> int:
        """Return the millicores that no container has requested, ignoring the wider pools."""
        return (self.free & pool.cpus).bit_count() * MILLI - self.requested(pool)
