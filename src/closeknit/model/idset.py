"""Sets of CPU and NUMA node ids, stored as the bits of one integer."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

MAX_ID = 65535  # the kernel's own limit is 8191; this one keeps a mistyped range cheap
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_MASK = re.compile(rf"[0-9a-fA-F]{{1,{(MAX_ID + 1) // 4}}}")


class IdSet:
    """An immutable set of small integers that iterates in ascending order."""

    __slots__ = ("bits",)

    def __init__(self, bits: int = 0) -> None:
        self.bits = bits

    @staticmethod
    def of(ids: Iterable[int]) -> "IdSet":
        bits = 0
        for member in ids:
            bits |= 1 << member
        return IdSet(bits)

    @staticmethod
    def union(sets: Iterable["IdSet"]) -> "IdSet":
        bits = 0
        for other in sets:
            bits |= other.bits
        return IdSet(bits)

    @staticmethod
    @lru_cache(maxsize=256)  # the journal and the runtime name the same few sets
    def parse(text: str) -> "IdSet":
        """Read the kernel's list format, such as `0-3,8`; raise ValueError for anything else."""
        bits = 0
        for part in text.split(",") if text.strip() else ():
            match = _RANGE.fullmatch(part.strip())
            if not match:
                raise ValueError(f"{part[:40]!r} is not an id or a range of ids")
            low, high = int(match[1]), int(match[2] or match[1])
            if not low <= high <= MAX_ID:
                raise ValueError(f"{part.strip()!r} must ascend and end at {MAX_ID} or below")
            bits |= (1 << high + 1) - (1 << low)
        return IdSet(bits)

    @staticmethod
    def parse_mask(text: str) -> "IdSet":
        """Read the kernel's mask format, such as `00ff,00000001`."""
        if not _MASK.fullmatch(digits := text.strip().replace(",", "")):
            raise ValueError(f"{text[:40]!r} is not a mask of ids")
        return IdSet(int(digits, 16))

    @property
    def first(self) -> int:
        """The lowest id, or -1 in an empty set."""
        return (self.bits & -self.bits).bit_length() - 1

    def __iter__(self) -> Iterator[int]:
        bits = self.bits
        while bits:
            lowest = bits & -bits
            yield lowest.bit_length() - 1
            bits ^= lowest

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __bool__(self) -> bool:
        return self.bits != 0

    def __contains__(self, member: int) -> bool:
        return member >= 0 and self.bits >> member & 1 == 1

    def __and__(self, other: "IdSet") -> "IdSet":
        return IdSet(self.bits & other.bits)

    def __or__(self, other: "IdSet") -> "IdSet":
        return IdSet(self.bits | other.bits)

    def __sub__(self, other: "IdSet") -> "IdSet":
        return IdSet(self.bits & ~other.bits)

    def __le__(self, other: "IdSet") -> bool:
        return self.bits & ~other.bits == 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdSet) and self.bits == other.bits

    def __hash__(self) -> int:
        return hash(self.bits)

    def __str__(self) -> str:
        return _as_list(self.bits)

    def __repr__(self) -> str:
        return f"IdSet.parse('{self}')"


@lru_cache(maxsize=256)  # a node's containers share a few sets
def _as_list(bits: int) -> str:
    runs = []
    while bits:
        lowest = bits & -bits
        rest = bits & bits + lowest  # the carry clears the lowest run of ones
        low, high = lowest.bit_length() - 1, (bits ^ rest).bit_length() - 1
        runs.append(str(low) if low == high else f"{low}-{high}")
        bits = rest
    return ",".join(runs)


CpuSet: TypeAlias = IdSet
NodeSet: TypeAlias = IdSet
EMPTY = IdSet()
