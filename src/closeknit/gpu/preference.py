"""The allocation policies: which of the free IDs a container should get."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeAlias

import msgspec
from msgspec import Struct

from closeknit.gpu.settings import AllocationPolicy
from closeknit.model.devices import Device, PackedIds, PreferredRequest, Resource

_TO_COMMAS = bytes.maketrans(b"d-", b",,")
_FILLER = b"car" + bytes(range(0x20))


def prefer(
    policy: AllocationPolicy, resource: Resource, request: PreferredRequest, distinct: bool = False
) -> list[str]:
    """Return the must-include IDs and the best other IDs, or fewer if too few are free."""
    must = dict.fromkeys(request.must_include)
    shares = _free_shares(resource, request)
    # `none` follows the kubelet's own order, which is random, and so spreads pods for free.
    free = shares.counts if policy is AllocationPolicy.NONE else dict(sorted(shares.counts.items()))
    picker = _Picker(policy, resource, free, _count_by_gpu(resource, must))
    wanted = min(request.size - len(must), sum(free.values()))
    taken = (
        picker.pack(wanted)
        if policy is AllocationPolicy.PACKED and not distinct
        else picker.spread(wanted)
    )
    chosen = list(must)
    for gpu, count in taken.items():
        device = resource.devices[gpu]
        chosen += islice(filter(shares.of(device).__contains__, device.ids), count)
    return chosen


class _FreeShares(Struct, frozen=True):
    """A request's available IDs, by GPU. IDs that are no longer offered are left out."""

    counts: Counter[int]  # by position in the resource, in the order of the request
    of: Callable[[Device], Container[str]]


def _free_shares(resource: Resource, request: PreferredRequest) -> _FreeShares:
    available = request.available
    if isinstance(available, PackedIds) and not request.must_include:
        with suppress(msgspec.DecodeError, ValueError, TypeError):  # not cardN-M, or N > 255
            return _read_packed(resource, available)
    free = dict.fromkeys(available)
    for taken in request.must_include:
        free.pop(taken, None)
    return _FreeShares(_count_by_gpu(resource, free), lambda _: free)


def _count_by_gpu(resource: Resource, ids: Iterable[str]) -> Counter[int]:
    counts = Counter(map(resource.positions.get, ids))
    return Counter({gpu: shares for gpu, shares in counts.items() if gpu is not None})


def _read_packed(resource: Resource, ids: PackedIds) -> _FreeShares:
    """Read `card3-17 card0-2` as the JSON `[0,3,17,0,2]`, and keep the cards as one byte each.

    Making and hashing a string for each ID would take longer than all the rest of a call.
    """
    numbers = msgspec.json.decode(b"[0%b]" % ids.packed.translate(_TO_COMMAS, _FILLER))
    if len(numbers) != 1 + 2 * len(ids):
        raise ValueError
    if max(numbers[2::2]) >= min(len(device.ids) for device in resource.devices):
        raise ValueError  # the kubelet has not heard yet that there are fewer shares
    cards = uncounted = bytes(bytearray(numbers[1::2]))
    positions = {device.name: at for at, device in enumerate(resource.devices)}
    counts: Counter[int] = Counter()
    while uncounted:
        others = uncounted.replace(uncounted[:1], b"")  # quicker than count()
        if (position := positions.get(f"card{uncounted[0]}")) is not None:
            counts[position] = len(uncounted) - len(others)
        uncounted = others

    def free_ids(device: Device) -> set[str]:
        card, at, found = int(device.name.removeprefix("card")), -1, set()
        while (at := cards.find(card, at + 1)) >= 0:
            found.add(f"{device.name}-{numbers[2 + 2 * at]}")
        return found

    return _FreeShares(counts, free_ids)


class _Picker:
    def __init__(
        self,
        policy: AllocationPolicy,
        resource: Resource,
        free: dict[int, int],
        chosen: Counter[int],
    ) -> None:
        self._policy = policy
        self._devices = resource.devices
        self._free = free  # its order breaks ties
        self._chosen = chosen
        self._taken: Counter[int] = Counter()

    def spread(self, wanted: int) -> Counter[int]:
        """Take one share at a time, so that no GPU is taken twice while another is not taken."""
        sign = {
            AllocationPolicy.BALANCED: -1,
            AllocationPolicy.NONE: 0,
            AllocationPolicy.PACKED: 1,
        }[self._policy]
        while wanted > 0:
            ranks = self._ranks(lambda gpu: (self._chosen.get(gpu, 0), sign * self._free[gpu]))
            for gpu in self._closest(ranks[0], wanted):
                wanted -= self._take(gpu, 1)
        return self._taken

    def pack(self, wanted: int) -> Counter[int]:
        """Fill the fullest GPUs first. Among equals, prefer a GPU that the container has."""
        for equals in self._ranks(lambda gpu: (self._free[gpu], gpu not in self._chosen)):
            if wanted <= 0:
                break
            free = self._free[equals[0]]
            for gpu in self._closest(equals, -(-wanted // free)):
                wanted -= self._take(gpu, min(free, wanted))
        return self._taken

    def _ranks(self, key: Callable[[int], tuple[int, int]]) -> list[list[int]]:
        equals = defaultdict(list)
        for gpu in filter(self._free.get, self._free):
            equals[key(gpu)].append(gpu)
        return [equals[rank] for rank in sorted(equals)]

    def _closest(self, equals: list[int], count: int) -> list[int]:
        candidates = [self._devices[gpu] for gpu in equals]
        beside = [self._devices[gpu] for gpu in self._chosen]
        return [equals[position] for position in closest(candidates, count, beside)]

    def _take(self, gpu: int, shares: int) -> int:
        self._free[gpu] -= shares
        self._chosen[gpu] += shares
        self._taken[gpu] += shares
        return shares


_Path: TypeAlias = tuple[str, ...]
_Pick: TypeAlias = tuple[int, tuple[int, ...]]  # cost, then ascending positions


def closest(candidates: Sequence[Device], count: int, beside: Sequence[Device]) -> list[int]:
    """Return the positions of `count` candidates near each other and near those in `beside`.

    Where locality does not decide, earlier candidates win.
    """
    if count >= len(candidates) or (count == 1 and not beside):
        return list(range(min(count, len(candidates))))
    depth = 1 + max(len(device.pci_path) for device in (*candidates, *beside))
    paths = [_path(device, depth) for device in candidates]
    entered = {_path(device, depth)[:level] for device in beside for level in range(depth + 1)}

    def best_picks(members: list[int], level: int) -> list[_Pick]:
        """Return the best pick of each size, from 0 up, below one branch."""
        if level == depth:
            return [(0, tuple(members[:size])) for size in range(min(count, len(members)) + 1)]
        branches = defaultdict(list)
        for member in members:
            branches[paths[member][: level + 1]].append(member)
        picks: list[_Pick] = [(0, ())]
        for branch, below in branches.items():
            # One branch at this level outweighs all that a pick can enter further down.
            penalty = 0 if branch in entered else (count + 1) ** (depth - level)
            picks = _combine(picks, best_picks(below, level + 1), penalty, count)
        return picks

    return list(best_picks(list(range(len(candidates))), 0)[count][1])


def _path(device: Device, depth: int) -> _Path:
    """Pad short paths, so that a device does not seem nearer for having fewer bridges."""
    path = (str(device.numa), *device.pci_path)
    return path + (device.name,) * (depth - len(path))


def _combine(left: list[_Pick], right: list[_Pick], penalty: int, most: int) -> list[_Pick]:
    best = dict(enumerate(left))
    for left_cost, left_members in left:
        for right_cost, right_members in right[1 : most - len(left_members) + 1]:
            members = tuple(sorted(left_members + right_members))
            pick = (left_cost + right_cost + penalty, members)
            best[len(members)] = min(pick, best.get(len(members), pick))
    return [best[size] for size in range(len(best))]
