"""Builds the node labels that describe a node's Intel GPUs, with valid label values."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.gpu.fractions.allocation import (
    MEMORY,
    MILLICORES,
    MILLICORES_PER_GPU,
    TILES,
    DeviceAllocation,
    available_on,
)
from closeknit.gpu.settings import NAMESPACE, LabelSettings
from closeknit.model import wording
from closeknit.model.gpu import INTEL, Gpu, GpuKind

Key = TypeVar("Key", int, str)

_PRESENT = "intel.feature.node.kubernetes.io/gpu"
_VGA, _DISPLAY = 0x0300, 0x0380
_PRODUCTS = {
    (_DISPLAY, 0x0BDA): "Max_1100",
    (_DISPLAY, 0x0BD5): "Max_1550",
    (_DISPLAY, 0x56C0): "Flex_170",
    (_DISPLAY, 0x56C1): "Flex_140",
}
_FAMILY_IDS = {
    (_DISPLAY, "Max_Series"): [0x0BD0, 0x0BD5, 0x0BD6, 0x0BD7, 0x0BD9, 0x0BDA, 0x0BDB],
    (_DISPLAY, "Flex_Series"): [0x56C0, 0x56C1],
    (_VGA, "A_Series"): [
        *range(0x5690, 0x5698),
        *range(0x56A0, 0x56A7),
        *range(0x56B0, 0x56B4),
        *range(0x56BA, 0x56BE),
    ],
}
_FAMILIES = {
    (pci_class, device): family
    for (pci_class, family), devices in _FAMILY_IDS.items()
    for device in devices
}

MAX_LENGTH = 63
_PUNCTUATION = "-_."
_CONTINUED = "Z"  # a piece may begin with punctuation, and a value may not


class Labels(Struct, frozen=True):
    values: dict[str, str]
    caveats: tuple[str, ...]
    resources: dict[str, int] = field(default_factory=dict)  # what pods can ask the node for


def build_labels(gpus: Sequence[Gpu], settings: LabelSettings) -> Labels:
    intel = [gpu for gpu in gpus if gpu.vendor == INTEL]
    if not intel:
        return Labels({}, ())
    # In byte order, card10 before card2, as the consumers of these labels expect.
    cards = sorted(
        (gpu for gpu in intel if gpu.card and not gpu.has_vfs), key=lambda g: g.card or ""
    )
    found = {"tiles": str(sum(card.tiles for card in cards))} | _models(intel)
    memory = {card.card: _memory(card, settings) for card in cards}
    if cards:
        found |= _lists(cards, settings.pci_grouping_level) | _platforms(cards)
        found["millicores"] = str(MILLICORES_PER_GPU * len(cards))
    if known := [amount for amount in memory.values() if amount is not None]:
        found["memory.max"] = str(sum(known))

    values = {f"{NAMESPACE}/{name}": value for name, value in found.items()}
    if any(gpu.card or gpu.driver in ("i915", "xe") for gpu in intel):
        values[_PRESENT] = "true"
    caveats = []
    if unknown := [
        c.card for c in cards if memory[c.card] is None and c.kind != GpuKind.INTEGRATED
    ]:
        caveats.append(
            f"The memory of {wording.listing(unknown)} is unknown, and is not in memory.max. "
            "Allow closeknit to open the render node, or set GPU_MEMORY_OVERRIDE."
        )
    return Labels(dict(sorted(values.items())), tuple(caveats))


def with_usable_memory(cards: Sequence[Gpu], settings: LabelSettings) -> tuple[Gpu, ...]:
    return tuple(replace(card, memory_bytes=_memory(card, settings)) for card in cards)


def with_bookable_totals(
    labels: Labels, offered: Sequence[Gpu], taken: Iterable[DeviceAllocation] = ()
) -> Labels:
    """Count only what is not `taken` of the offered GPUs, in the labels that become resources."""
    left = available_on(offered, taken).values()
    totals = {
        MILLICORES: sum(max(one.millicores, 0) for one in left),
        MEMORY: sum(max(one.memory or 0, 0) for one in left),
        TILES: sum(len(one.tiles) for one in left),
    }
    # The kubelet admits any amount of a resource that the node does not list, so 0 stays.
    has_memory = any(card.memory_bytes for card in offered)
    resources = {
        name: totals[name] for name in totals if offered and (has_memory or name != MEMORY)
    }
    values = {name: value for name, value in labels.values.items() if name not in totals}
    values |= {name: str(total) for name, total in resources.items()}
    return Labels(dict(sorted(values.items())), labels.caveats, resources)


def _memory(card: Gpu, settings: LabelSettings) -> int | None:
    if card.memory_bytes is None:
        return settings.memory_override or None
    return max(card.memory_bytes - settings.memory_reserved, 0)


def _lists(cards: Sequence[Gpu], pci_level: int) -> dict[str, str]:
    def pci_group(card: Gpu) -> str | None:
        path = (*card.pci_path, "drm", card.card or "") if card.pci_path else ()
        return "/".join(path[:pci_level]) if 0 < pci_level <= len(path) else None

    by_node = _numbers_by(cards, lambda card: card.numa_node)
    return (
        {"cards": whole_items([card.card or "" for card in cards])}
        | split("gpu-numbers", ".".join(str(card.card_number) for card in cards))
        | split("numa-gpu-map", "_".join(f"{k}-{v}" for k, v in by_node.items()))
        | split("pci-groups", "_".join(_numbers_by(cards, pci_group).values()))
    )


def _numbers_by(cards: Sequence[Gpu], key_of: Callable[[Gpu], Key | None]) -> dict[Key, str]:
    groups = defaultdict(list)
    for card in cards:
        if (key := key_of(card)) is not None:
            groups[key].append(str(card.card_number))
    return {key: ".".join(groups[key]) for key in sorted(groups)}


def _platforms(cards: Sequence[Gpu]) -> dict[str, str]:
    """If cards differ, the last card's values win, as in Intel's NFD hook."""
    labels: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for card in cards:
        if not (platform := card.platform):
            continue
        if name := clean(platform.name, margin=len("platform_.present")):
            counts[name] += 1
            labels[f"platform_{name}.present"] = "true"
            labels[f"platform_{name}.count"] = str(counts[name])
            labels[f"platform_{name}.tiles"] = str(card.tiles)
        graphics, media = platform.graphics_version, platform.media_version
        versions = {
            "platform_gen": platform.generation or (graphics or media or "").partition(".")[0],
            "graphics_version": graphics or (None if media else platform.generation),
            "media_version": media or (None if graphics else platform.generation),
        }
        labels |= {key: text for key, raw in versions.items() if (text := clean(raw))}
    return labels


def _models(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Count PCI functions, as Node Feature Discovery's rules do, but each model on its own."""
    counts = Counter((g.pci_class, g.device) for g in gpus if g.pci_class and g.device is not None)
    labels = {}
    for (pci_class, device), count in counts.items():
        labels[f"device-id.{pci_class:04x}-{device:04x}.present"] = "true"
        labels[f"device-id.{pci_class:04x}-{device:04x}.count"] = str(count)
    if product := _most_common(counts, _PRODUCTS):
        labels["product"], labels["device.count"] = product[0], str(product[1])
    if family := _most_common(counts, _FAMILIES):
        labels["family"] = family[0]
    return labels


def _most_common(
    counts: Mapping[tuple[int, int], int], names: Mapping[tuple[int, int], str]
) -> tuple[str, int] | None:
    """Return the most common name and its count, since a label has one value for the node."""
    totals: Counter[str] = Counter()
    for model in sorted(counts.keys() & names.keys()):
        totals[names[model]] += counts[model]
    return next(iter(totals.most_common(1)), None)


def split(name: str, value: str) -> dict[str, str]:
    """Continue a long value in `<name>2`, `<name>3`... Readers drop each `Z` and concatenate."""
    labels: dict[str, str] = {}
    while value:
        prefix, suffix = (_CONTINUED, len(labels) + 1) if labels else ("", "")
        piece = value[: MAX_LENGTH - len(prefix)].rstrip(_PUNCTUATION)
        labels[f"{name}{suffix}"] = prefix + piece
        value = value[len(piece) :] if piece else ""
    return labels


def whole_items(items: Sequence[str]) -> str:
    """Join as many whole items as fit in a label value."""
    joined = ".".join(items)
    return joined if len(joined) <= MAX_LENGTH else joined[: MAX_LENGTH + 1].rpartition(".")[0]


def clean(text: str | None, margin: int = 0) -> str:
    """Make a valid value of any text, leaving `margin` characters for a prefix or suffix."""
    allowed = re.sub(r"[^A-Za-z0-9_.-]", "_", text or "")
    return allowed.strip(_PUNCTUATION)[: MAX_LENGTH - margin].rstrip(_PUNCTUATION)


def is_feature_file(content: bytes) -> bool:
    """Whether a file holds only Intel GPU labels, as this program or Intel's writes them."""
    starts = b"#", b"gpu.intel.com/", b"intel.feature.node.kubernetes.io/"
    return all(line.startswith(starts) for line in content.splitlines() if line.strip())


def encode(labels: Mapping[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in labels.items())
