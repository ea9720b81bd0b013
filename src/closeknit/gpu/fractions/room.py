"""What is left of each card."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from closeknit.gpu.fractions.portions import MILLICORES_PER_GPU, Portion
from closeknit.model.gpu import Gpu
from closeknit.model.gpu_claim import Claim, Share
from closeknit.model.pod import Role, peak


class Room(Struct, frozen=True):
    """Negative on a card that is over-committed."""

    millicores: int
    memory: int | None  # None if the card's is unknown
    tiles: tuple[int, ...]

    def holds(self, portion: Portion) -> bool:
        return (
            portion.millicores <= max(self.millicores, 0)
            and portion.memory <= max(self.memory or 0, 0)
            and portion.tiles <= len(self.tiles)
        )

    def less(self, share: Share) -> "Room":
        return Room(
            self.millicores - share.millicores,
            None if self.memory is None else self.memory - share.memory,
            tuple(tile for tile in self.tiles if tile not in share.tiles),
        )

    def after(self, portion: Portion) -> "Room":
        return self.less(Share("", portion.millicores, portion.memory, self.tiles[: portion.tiles]))

    def __str__(self) -> str:
        left = Portion(max(self.millicores, 0), max(self.memory or 0, 0), len(self.tiles))
        return f"{left}{' (its memory is unknown)' if self.memory is None else ''}"


def rooms(gpus: Iterable[Gpu], claims: Iterable[Claim], for_pod: str = "") -> dict[str, Room]:
    """By PCI address. A pod's next container can use again what its init containers had."""
    left = {
        gpu.key: Room(MILLICORES_PER_GPU, gpu.memory_bytes, tuple(range(gpu.tiles))) for gpu in gpus
    }
    by_pod_and_gpu: dict[tuple[str, str], list[tuple[Role, list[Share]]]] = defaultdict(list)
    for claim in sorted(claims, key=lambda claim: claim.position):
        if claim.key.pod_uid != for_pod or claim.role is not Role.INIT:
            for gpu in {share.gpu for share in claim.shares} & left.keys():
                shares = [share for share in claim.shares if share.gpu == gpu]
                by_pod_and_gpu[claim.key.pod_uid, gpu].append((claim.role, shares))
    for (_, gpu), turns in by_pod_and_gpu.items():
        millicores = peak((role, sum(s.millicores for s in shares)) for role, shares in turns)
        memory = peak((role, sum(s.memory for s in shares)) for role, shares in turns)
        tiles = tuple(tile for _, shares in turns for share in shares for tile in share.tiles)
        left[gpu] = left[gpu].less(Share(gpu, millicores, memory, tiles))
    return left
