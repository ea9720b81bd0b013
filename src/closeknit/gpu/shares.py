"""The IDs by which the kubelet knows the shares of a GPU: cardN-0, cardN-1 and so on."""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from functools import lru_cache, partial

import msgspec
from msgspec import Struct

from closeknit.model.devices import Choice, Device, PackedIds, Resource

_TO_COMMAS = bytes.maketrans(b"d-", b",,")
_FILLER = b"car" + bytes(range(0x20))


@lru_cache(maxsize=256)  # so that each scan does not hold its own copy of thousands of IDs
def share_ids(card: str, count: int) -> tuple[str, ...]:
    return tuple([f"{card}-{share}" for share in range(count)])


def card_of(share_id: str) -> str:
    return share_id.rpartition("-")[0]


class FreeShares(Struct, frozen=True):
    """What a choice leaves open. IDs of a GPU that has just gone are left out."""

    counts: Counter[int]  # by position in the resource, in the order in which they were named
    of: Callable[[Device], Container[str]]


def free_shares(resource: Resource, choice: Choice) -> FreeShares:
    available = choice.available
    if isinstance(available, PackedIds) and not choice.must_include:
        counts = _count_packed(resource, available)
        if counts is not None:
            return FreeShares(counts, partial(_find_packed, available))
    free = dict.fromkeys(available)
    for taken in choice.must_include:
        free.pop(taken, None)
    return FreeShares(count_by_gpu(resource, free), lambda _: free)


def count_by_gpu(resource: Resource, ids: Iterable[str]) -> Counter[int]:
    counts = Counter(map(resource.positions.get, ids))
    return Counter({gpu: shares for gpu, shares in counts.items() if gpu is not None})


def _count_packed(resource: Resource, ids: PackedIds) -> Counter[int] | None:
    """Read `card3-17 card0-2` as the JSON `[0,3,17,0,2]`; None if an ID has another form.

    Making a string of each ID, and hashing it, would take three times as long.
    """
    try:
        numbers = msgspec.json.decode(b"[0%b]" % ids.packed.translate(_TO_COMMAS, _FILLER))
    except msgspec.DecodeError:
        return None
    if len(numbers) != 1 + 2 * len(ids):
        return None
    positions = {device.name: at for at, device in enumerate(resource.devices)}
    by_card = ((f"card{number}", count) for number, count in Counter(numbers[1::2]).items())
    return Counter({positions[card]: count for card, count in by_card if card in positions})


def _find_packed(ids: PackedIds, device: Device) -> set[str]:
    start = f"{device.name}-"
    after = ids.packed.split(start.encode())[1:]
    return {start + rest.partition(PackedIds.SEPARATOR)[0].decode() for rest in after}
