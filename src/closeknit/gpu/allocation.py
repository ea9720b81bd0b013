"""The allocation policies: which of the free IDs a container should get."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice

from closeknit.gpu.locality import closest
from closeknit.gpu.settings import Policy
from closeknit.gpu.shares import count_by_gpu, free_shares
from closeknit.model.devices import Choice, Resource


def prefer(policy: Policy, resource: Resource, choice: Choice, distinct: bool = False) -> list[str]:
    """Return the must-include IDs and the best of the rest; fewer than asked if few are free."""
    must = dict.fromkeys(choice.must_include)
    shares = free_shares(resource, choice)
    # `none` follows the kubelet's own order, which is random, and so spreads pods for free.
    free = shares.counts if policy is Policy.NONE else dict(sorted(shares.counts.items()))
    picker = _Picker(policy, resource, free, held=count_by_gpu(resource, must))
    wanted = min(choice.size - len(must), sum(free.values()))
    taken = (
        picker.pack(wanted) if policy is Policy.PACKED and not distinct else picker.spread(wanted)
    )
    chosen = list(must)
    for gpu, count in taken.items():
        device = resource.devices[gpu]
        chosen += islice(filter(shares.of(device).__contains__, device.ids), count)
    return chosen


class _Picker:
    def __init__(
        self, policy: Policy, resource: Resource, free: dict[int, int], held: Counter[int]
    ) -> None:
        self._policy = policy
        self._devices = resource.devices
        self._free = free  # its order breaks ties
        self._held = held
        self._taken: Counter[int] = Counter()

    def spread(self, wanted: int) -> Counter[int]:
        """Deal one share at a time, so that no GPU comes twice while another has not come once."""
        sign = {Policy.BALANCED: -1, Policy.NONE: 0, Policy.PACKED: 1}[self._policy]
        while wanted > 0:
            ranks = self._ranks(lambda gpu: (self._held.get(gpu, 0), sign * self._free[gpu]))
            for gpu in self._closest(ranks[0], wanted):
                wanted -= self._take(gpu, 1)
        return self._taken

    def pack(self, wanted: int) -> Counter[int]:
        """Fill the fullest GPU, then the next; among equals, one that the container has already."""
        for equals in self._ranks(lambda gpu: (self._free[gpu], gpu not in self._held)):
            if wanted <= 0:
                break
            room = self._free[equals[0]]
            for gpu in self._closest(equals, -(-wanted // room)):
                wanted -= self._take(gpu, min(room, wanted))
        return self._taken

    def _ranks(self, key: Callable[[int], tuple[int, int]]) -> list[list[int]]:
        equals = defaultdict(list)
        for gpu in filter(self._free.get, self._free):
            equals[key(gpu)].append(gpu)
        return [equals[rank] for rank in sorted(equals)]

    def _closest(self, equals: list[int], count: int) -> list[int]:
        candidates = [self._devices[gpu] for gpu in equals]
        beside = [self._devices[gpu] for gpu in self._held]
        return [equals[position] for position in closest(candidates, count, beside)]

    def _take(self, gpu: int, shares: int) -> int:
        self._free[gpu] -= shares
        self._held[gpu] += shares
        self._taken[gpu] += shares
        return shares
