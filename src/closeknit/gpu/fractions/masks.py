"""ZE_AFFINITY_MASK, by which Level Zero shows a container only its own tiles."""

from collections.abc import Mapping, Sequence

from closeknit.model.gpu import Gpu, GpuKind
from closeknit.model.gpu_claim import Share

MASK, HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"


def mask_environment(
    shares: Sequence[Share], gpus: Mapping[str, Gpu], hierarchy: str | None
) -> dict[str, str]:
    """`hierarchy` is what the container's spec sets. Numbers count only the GPUs that it sees."""
    # Level Zero lists discrete GPUs first, and each kind by PCI address.
    seen = sorted(
        {share.gpu: gpus[share.gpu] for share in shares}.values(),
        key=lambda gpu: (gpu.kind is GpuKind.INTEGRATED, len(gpu.key), gpu.key),
    )
    if not any(share.tiles for share in shares) or all(gpu.tiles == 1 for gpu in seen):
        return {}
    entries, first = [], 0
    for position, gpu in enumerate(seen):
        own = sorted({tile for share in shares if share.gpu == gpu.key for tile in share.tiles})
        for tile in own or range(gpu.tiles):
            composite = f"{position}.{tile}" if gpu.tiles > 1 else str(position)
            entries.append(composite if hierarchy == "COMPOSITE" else str(first + tile))
        first += gpu.tiles
    # An image may have another default, which we cannot see; this overrides it.
    return {MASK: ",".join(entries)} | ({} if hierarchy else {HIERARCHY: "FLAT"})
