"""Groups devices that the kubelet cannot tell apart.

Within a group it does not matter which are picked, only how many. So the model follows one pick for
each way of dividing the count among groups, and any member of a group could stand for any other.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

from closeknit.admission.devices.pick import Ids, Pick
from closeknit.admission.setup import Setup
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import Assignments, Owner, TopologyPolicy


class Likeness:
    def __init__(
        self, setup: Setup, at_start: Assignments, place: Callable[[NodeSet | None], Hashable]
    ) -> None:
        self._setup = setup
        self._at_start = at_start
        self._place = place
        self._groups: dict[str, dict[str, Ids]] = {}

    @staticmethod
    def on(setup: Setup, at_start: Assignments) -> "Likeness":
        blind = setup.settings.policy is TopologyPolicy.NONE
        return Likeness(setup, at_start, lambda numa: None if blind else numa)

    def under(self, hint: NodeSet | None) -> "Likeness":
        """Coarser groups, for when this one hint is all that will ever be asked of a device."""
        return Likeness(
            self._setup, self._at_start, lambda numa: bool(numa & hint) if numa and hint else None
        )

    def _group_of(self, resource: str) -> Mapping[str, Ids]:
        if resource not in self._groups:
            owners: dict[str, tuple[Owner, ...]] = defaultdict(tuple)
            for owner, held in self._at_start.devices.items():
                for id_ in held.get(resource, ()):
                    owners[id_] += (owner,)
            groups = defaultdict(set)
            for id_, device in self._setup.devices[resource].items():
                groups[self._place(device.numa), device.healthy, owners[id_]].add(id_)
            frozen = map(frozenset, groups.values())
            self._groups[resource] = {id_: group for group in frozen for id_ in group}
        return self._groups[resource]

    def outlook(self, resource: str, pick: Pick) -> tuple[Ids, Ids]:
        """Return the devices that the container gets for certain, and all that it can get."""
        group_of = self._group_of(resource)
        forced = Counter(group_of[id_] for id_ in pick.forced)
        pooled = Counter(group_of[id_] for id_ in pick.pool)
        certain: Ids = frozenset()
        for group in forced | pooled:
            unavoidable = max(pick.count - (len(pick.pool) - pooled[group]), 0)
            if forced[group] + unavoidable == len(group):
                certain |= group
        return certain, frozenset().union(*forced, *pooled)

    def distinct_picks(self, resource: str, pick: Pick) -> Iterator[Ids]:
        group_of, pools = self._group_of(resource), defaultdict(list)
        for id_ in sorted(pick.pool):
            pools[group_of[id_]].append(id_)
        groups = list(pools.values())
        pending = [(0, pick.count, len(pick.pool), pick.forced)]
        while pending:
            at, count, available, taken = pending.pop()
            if count == 0:
                yield taken
                continue
            group = groups[at]
            later = available - len(group)
            for part in range(max(count - later, 0), min(count, len(group)) + 1):
                pending.append((at + 1, count - part, later, taken.union(group[:part])))
