"""Writes the annotations that `gpu_orders` reads: the cards and tiles that a scheduler chose."""

from collections.abc import Sequence

import msgspec

from closeknit.formats.annotations.gpu_orders import GAS_CARDS, GAS_TILES, OURS
from closeknit.gpu.stock import Stock
from closeknit.model.gpu_claim import Claim, Share
from closeknit.model.pod import Pod, Role

GAS_TIME = "gas-ts"


def write_orders(
    pod: Pod, claims: Sequence[Claim], stock: Stock, unix_nanoseconds: int
) -> dict[str, str]:
    """They replace whatever the pod's author wrote under the same keys."""
    shares: dict[str, list[Share]] = {}
    for claim in claims:
        shares.setdefault(claim.key.container, []).extend(claim.shares)
    ours = {
        name: [{"address": one.gpu, "tiles": one.tiles} if one.tiles else one.gpu for one in own]
        for name, own in shares.items()
    }
    apps = [shares.get(one.name, []) for one in pod.containers if one.role is Role.APP]

    def card(share: Share) -> str:
        return stock.by_key[share.gpu].card or ""

    def tiles(share: Share) -> str:
        return f"{card(share)}:{'+'.join(f'gt{tile}' for tile in share.tiles)}"

    annotations = {
        OURS: msgspec.json.encode(ours).decode(),
        GAS_TIME: str(unix_nanoseconds),
        GAS_CARDS: "|".join(",".join(map(card, own)) for own in apps),
    }
    if GAS_TILES in pod.annotations or any(one.tiles for own in apps for one in own):
        annotations[GAS_TILES] = "|".join(
            ",".join(tiles(one) for one in own if one.tiles) for own in apps
        )
    return annotations
