"""The Topology Manager's merge, found by search. The kubelet's order on masks is total."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from closeknit.admission.hints import Hints
from closeknit.admission.search import winner
from closeknit.admission.search.budget import Budget, UndecidedError
from closeknit.admission.search.covering import Covering, least_width
from closeknit.admission.search.packing import Packing
from closeknit.admission.search.regions import Region
from closeknit.admission.setup import Setup
from closeknit.admission.verdict import Hint
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import TopologyPolicy


def merge(setup: Setup, lists: Sequence[Hints], budget: Budget) -> Hint | None:
    """Return the hint that the kubelet stores, or None if the policy refuses."""
    policy, everything = setup.settings.policy, setup.all_nodes
    single = policy is TopologyPolicy.SINGLE_NUMA_NODE
    distances = None if single else setup.distances
    mask = everything if not lists else preferred_mask(lists, budget, single, distances)
    if mask is not None:
        return Hint(None if single and mask == everything else NodeSet(mask), preferred=True)
    if policy is not TopologyPolicy.BEST_EFFORT:
        return None
    return Hint(NodeSet(_fallback_mask(lists, budget, distances) or everything), preferred=False)


def preferred_mask(
    lists: Sequence[Hints],
    budget: Budget,
    single: bool = False,
    distances: winner.Distances | None = None,
) -> int | None:
    """The best mask that every list has and prefers."""
    for width in _common_widths(lists):
        if width == 1 or not single:
            families = (Covering(region, budget) for region in _in_all(lists, width, budget))
            if mask := _best(families, width, budget, distances):
                return mask
    return None


def _common_widths(lists: Sequence[Hints]) -> Iterable[int]:
    if not all(hints.regions for hints in lists):
        return ()
    if strict := {hints.ideal_width for hints in lists if hints.socket_rule is None}:
        return strict if len(strict) == 1 else ()
    return range(lists[0].ideal_width, lists[0].regions[0].universe.bit_count() + 1)


def _in_all(lists: Sequence[Hints], width: int, budget: Budget) -> Iterator[Region]:
    for region in lists[0].preferred_regions(width):
        budget.spend(8)
        if len(lists) == 1:
            yield region
        else:
            yield from (region & rest for rest in _in_all(lists[1:], width, budget))


def _fallback_mask(
    lists: Sequence[Hints], budget: Budget, distances: winner.Distances | None
) -> int | None:
    """With nothing preferred, any intersection counts, even one that holds too little.

    The best width is that of the list whose narrowest hint is widest, then any below it. A wider
    one never wins, since one that narrow always exists.
    """
    lists = [hints for hints in lists if hints.regions]
    target = max((narrowest_width(hints, budget) for hints in lists), default=0)
    plans: dict[int, list[Packing]] = {}
    # Memory's regions do not overlap, so all of its types must use the same one.
    for regions in product(*(hints.regions for hints in lists)) if lists else ():
        columns = [r for r, hints in zip(regions, lists, strict=True) for _ in hints.needs]
        plan = Packing(columns, budget)
        plans.setdefault(min(target, plan.universe.bit_count()), []).append(plan)
    for width in sorted(plans.keys() - {0}, reverse=True):
        if mask := _best(plans[width], width, budget, distances):
            return mask
    return None


def narrowest_width(hints: Hints, budget: Budget) -> int:
    return min((least_width(region, budget) or 0 for region in hints.regions), default=0)


def _best(
    families: Iterable[winner.Family],
    width: int,
    budget: Budget,
    distances: winner.Distances | None,
) -> int | None:
    found = [(family, known) for family in families if (known := winner.any_mask(family, width))]
    try:
        if distances is None:
            return min((winner.lowest(family, known) for family, known in found), default=None)
        masks = sorted(winner.closest(family, known, distances, budget) for family, known in found)
        return min(masks, key=lambda mask: winner.total_distance(mask, distances), default=None)
    except UndecidedError as error:
        raise UndecidedError(
            f"{error} The Topology Manager will accept a hint of {width} NUMA nodes, such as "
            f"{NodeSet(found[0][1])}, but which one it takes is open, and so is all that follows."
        ) from None
