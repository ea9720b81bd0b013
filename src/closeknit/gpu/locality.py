"""Picks, among equally good devices, those that lie closest together.

Devices are leaves of one tree: NUMA node, root complex, root port, switches. The best pick
enters the fewest NUMA nodes, then the fewest root complexes, and so on downwards.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from closeknit.model.devices import Device

_Way: TypeAlias = tuple[str, ...]
_Pick: TypeAlias = tuple[int, tuple[int, ...]]  # cost, then ascending positions


def closest(candidates: Sequence[Device], count: int, beside: Sequence[Device]) -> list[int]:
    """Return the positions of `count` candidates near each other and near those in `beside`.

    Where locality does not decide, earlier candidates win.
    """
    if count >= len(candidates) or (count == 1 and not beside):
        return list(range(min(count, len(candidates))))
    depth = 1 + max(len(device.pci_path) for device in (*candidates, *beside))
    ways = [_way(device, depth) for device in candidates]
    entered = {_way(device, depth)[:level] for device in beside for level in range(depth + 1)}

    def best_picks(members: list[int], level: int) -> list[_Pick]:
        """The best pick of each size, 0 upwards, below one branch."""
        if level == depth:
            return [(0, tuple(members[:size])) for size in range(min(count, len(members)) + 1)]
        branches = defaultdict(list)
        for member in members:
            branches[ways[member][: level + 1]].append(member)
        picks: list[_Pick] = [(0, ())]
        for branch, below in branches.items():
            # One branch at this level outweighs all that a pick can enter further down.
            toll = 0 if branch in entered else (count + 1) ** (depth - level)
            picks = _combine(picks, best_picks(below, level + 1), toll, count)
        return picks

    return list(best_picks(list(range(len(candidates))), 0)[count][1])


def _way(device: Device, depth: int) -> _Way:
    """Pad short paths, so that a device does not seem nearer for having fewer bridges."""
    way = (str(device.numa), *device.pci_path)
    return way + (device.name,) * (depth - len(way))


def _combine(left: list[_Pick], right: list[_Pick], toll: int, most: int) -> list[_Pick]:
    best = dict(enumerate(left))
    for left_cost, left_members in left:
        for right_cost, right_members in right[1 : most - len(left_members) + 1]:
            members = tuple(sorted(left_members + right_members))
            pick = (left_cost + right_cost + toll, members)
            best[len(members)] = min(pick, best.get(len(members), pick))
    return [best[size] for size in range(len(best))]
