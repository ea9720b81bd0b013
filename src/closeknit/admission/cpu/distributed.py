"""`distribute-cpus-across-numa`: even shares from as few NUMA nodes as will do."""

from collections.abc import Iterator, Sequence
from itertools import combinations, cycle
from math import floor, inf, sqrt
from typing import TypeAlias

from closeknit.admission.cpu.packed import Pool, pick_packed
from closeknit.admission.cpu.topology import CpuTopology
from closeknit.admission.search.budget import Budget, UndecidedError
from closeknit.model.idset import CpuSet

_Nodes: TypeAlias = tuple[int, ...]  # positions in the kubelet's order of nodes


def pick_distributed(
    topology: CpuTopology, cpus: CpuSet, count: int, group: int, budget: Budget
) -> CpuSet:
    """`cpus` must hold at least `count`, which are dealt out `group` at a time."""
    if count % group or not count:
        return pick_packed(topology, cpus, count)
    pool = Pool(topology, cpus)
    nodes = list(dict.fromkeys(pool.in_order(topology.nodes)))
    dealer = _Dealer([pool.count(node) for node in nodes], count, group, budget)
    groups_per_node = -(-len(topology.cpus) // (group * len(topology.nodes)))
    groups = count // group
    for width in range(-(-groups // groups_per_node), min(groups, len(nodes)) + 1):
        if portions := dealer.portions(width):
            left = cpus
            for position, size in portions:
                on_node = left & CpuSet(nodes[position])
                if len(on_node) < size:
                    raise UndecidedError("The kubelet's spread of these CPUs miscounts a node.")
                left -= pick_packed(topology, on_node, size)
            return cpus - left
    return pick_packed(topology, cpus, count)


class _Dealer:
    def __init__(self, free: list[int], count: int, group: int, budget: Budget) -> None:
        self._free = free
        self._count = count
        self._group = group
        self._budget = budget

    def portions(self, width: int) -> list[tuple[int, int]]:
        """Return (node, CPUs) in the order of taking; nothing if this many nodes cannot serve."""
        share = self._count // width // self._group * self._group
        rest = self._count - share * width
        if self._whole_groups(sorted(self._free)[-width:]) < self._count:
            return []
        everyone = tuple(range(len(self._free)))
        best, chosen = inf, None
        tried: set[tuple[int, ...]] = set()
        for nodes in combinations([n for n in everyone if self._free[n] >= share], width):
            self._budget.spend(2)
            sizes = tuple([self._free[node] for node in nodes])
            if sizes in tried or self._whole_groups(sizes) < self._count:
                continue  # the same sizes score the same, and only a lower score wins
            tried.add(sizes)
            score, takers = self._best_remainder(self._after(nodes, share), nodes, rest)
            if score < best:
                best, chosen = score, (nodes, takers)
            if best == 0:
                break
        if chosen is None:
            return []
        nodes = _as_remembered(chosen[0], everyone, stopped_early=best == 0)
        extra = self._deal(self._after(nodes, share), chosen[1], rest)
        return [(node, share) for node in nodes] + [(node, self._group) for node in extra]

    def _whole_groups(self, sizes: Sequence[int]) -> int:
        return sum([size - size % self._group for size in sizes])

    def _after(self, nodes: _Nodes, share: int) -> list[int]:
        return [free - share * (node in nodes) for node, free in enumerate(self._free)]

    def _best_remainder(self, left: list[int], nodes: _Nodes, rest: int) -> tuple[float, _Nodes]:
        if not rest:
            return _deviation(left), ()
        able = tuple(node for node in nodes if left[node] >= self._group)
        best: tuple[float, _Nodes] = inf, ()
        for width in range(len(able), 0, -1):
            for takers in combinations(able, width):
                self._budget.spend(len(left))
                if sum([left[node] for node in takers]) >= rest:
                    after = list(left)
                    for node in self._deal(left, takers, rest):
                        after[node] -= self._group
                    if (score := _deviation(after)) < best[0]:
                        best = score, _as_remembered(takers, able)
        return best

    def _deal(self, left: list[int], takers: _Nodes, rest: int) -> Iterator[int]:
        if self._whole_groups([left[node] for node in takers]) < rest:
            raise UndecidedError("The kubelet's spread of these CPUs never ends: it would hang.")
        left, turns = list(left), cycle(takers)
        while rest:
            if left[node := next(turns)] >= self._group:
                left[node] -= self._group
                rest -= self._group
                yield node


def _as_remembered(best: _Nodes, among: _Nodes, stopped_early: bool = False) -> _Nodes:
    """The kubelet keeps its best subset without copying it, and later subsets overwrite its tail.

    Go doubles a slice's buffer as it grows, so the members after the last doubling are shared with
    every later subset that begins alike. What is left there is the last one that was written.
    """
    own = (1 << (len(best) - 1).bit_length()) // 2 + 1
    shared = len(best) - own
    if shared <= 0:
        return best
    last = best[:own] + among[-shared:]
    if not stopped_early or best == last:
        return last
    # It notices a perfect score only once it has written the next subset.
    at = max(at for at in range(own, len(best)) if best[at] != last[at])
    start = among.index(best[at]) + 1
    return best[:at] + among[start : start + len(best) - at]


def _deviation(counts: list[int]) -> float:
    mean = _to_thousandths(sum(counts) / len(counts))
    return _to_thousandths(sqrt(sum([(count - mean) ** 2 for count in counts]) / len(counts)))


def _to_thousandths(value: float) -> float:
    return floor(value * 1000 + 0.5) / 1000
