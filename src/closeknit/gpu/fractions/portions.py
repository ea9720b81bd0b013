"""What a container asks of each of its GPUs."""

from collections.abc import Collection

from msgspec import Struct

from closeknit.gpu.settings import NAMESPACE
from closeknit.model import wording
from closeknit.model.pod import Container, Pod, Role

MILLICORES, MEMORY, TILES = (
    f"{NAMESPACE}/{name}" for name in ("millicores", "memory.max", "tiles")
)
MILLICORES_PER_GPU = 1000


class Portion(Struct, frozen=True):
    millicores: int = 0
    memory: int = 0
    tiles: int = 0

    def __bool__(self) -> bool:
        return bool(self.millicores or self.memory or self.tiles)

    def __str__(self) -> str:
        parts = (
            (self.millicores, wording.count(self.millicores, "millicore")),
            (self.memory, wording.size(self.memory)),
            (self.tiles, wording.count(self.tiles, "tile")),
        )
        return wording.listing(text for amount, text in parts if amount) or "nothing"


def gpu_counts(container: Container, resources: Collection[str]) -> dict[str, int]:
    return {
        name: count
        for name, count in sorted(container.limits.items())
        if name in resources and count
    }


def portions_of(container: Container, resource: str, resources: Collection[str]) -> list[Portion]:
    """Amounts are divided over all of its GPUs, and a remainder goes to the first ones."""
    counts = gpu_counts(container, resources)
    total, start = sum(counts.values()), sum(n for name, n in counts.items() if name < resource)
    amounts = [container.limits.get(name, 0) for name in (MILLICORES, MEMORY, TILES)]
    return [
        Portion(*(amount // total + (at < amount % total) for amount in amounts))
        for at in range(start, start + counts.get(resource, 0))
    ]


def heirs(pod: Pod, container: Container, resource: str) -> list[Container]:
    """The kubelet hands an init container's devices on, so these will get the same cards."""
    found: list[Container] = []
    later = pod.containers[pod.containers.index(container) + 1 :]
    for one in later if container.role is Role.INIT else ():
        if one.limits.get(resource):
            found.append(one)
            if one.role is not Role.INIT:
                break
    return found
