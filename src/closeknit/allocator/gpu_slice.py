"""The devices that the driver gpu.intel.com publishes: what the device plugin leaves of the GPUs.

A card has one of three shapes. It is one whole device if it has one share. Otherwise it is one
shareable device where the cluster keeps consumable capacity, and else one copy for each share.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice

from msgspec import Struct
from msgspec.structs import replace

from closeknit.allocator.claims import ClaimedGpu
from closeknit.allocator.gpu_shares import Shares, shares_of
from closeknit.allocator.state import NodeState
from closeknit.gpu import slice_devices
from closeknit.gpu.fractions.allocation import MILLICORES_PER_GPU, Available, available_on
from closeknit.gpu.settings import AllocationPolicy, GpuPool, pool_of
from closeknit.gpu.slice_devices import MEMORY, MILLICORES, SHARES, TILES, device_name
from closeknit.model import pod
from closeknit.model.dra import (
    Attribute,
    Capacity,
    Device,
    Features,
    RequestPolicy,
    Taint,
    ValidRange,
)
from closeknit.model.gpu import Gpu
from closeknit.parse.quantity import format_amount

HEALTH_TAINT, PLUGIN_TAINT, LABEL_TAINT = "HealthIssues", "HeldByDevicePlugin", "DisabledByLabel"

_MOST_FREE_COPIES = 32  # of one card, and as many as a claim can have; more follow as they go


class _Card(Struct, frozen=True):
    gpu: Gpu
    pool: GpuPool
    is_healthy: bool
    is_shareable: bool
    shares: Shares
    left: Available
    claimed: Sequence[ClaimedGpu]

    @property
    def fullness(self) -> tuple[float, ...]:
        """The used part of each capacity, the largest first."""
        gpu, left = self.gpu, self.left
        unused = (
            self.shares.free / self.shares.total,
            left.millicores / MILLICORES_PER_GPU,
            len(left.tiles) / gpu.tiles,
            (left.memory or 0) / gpu.memory_bytes if gpu.memory_bytes else 1,
        )
        return tuple(1 - part for part in sorted(unused))


def gpu_devices(
    node: NodeState, features: Features, *, evicts: bool = False, busy: Sequence[str] = ()
) -> list[Device]:
    """Return the devices in the order in which the scheduler should try them.

    With `evicts`, the taint of an unhealthy card ends its pods. For `busy`, see `shares_of`.
    """
    ranked = []
    for card in _cards(node, features, busy):
        taints = [] if card.is_healthy else [Taint(HEALTH_TAINT, _effect(evicts))]
        if card.gpu.card in node.inventory.labels.disabled:
            taints.append(Taint(LABEL_TAINT, "NoSchedule"))
        if _must_wait_for_claims(card) or (taints and not features.taints):
            continue
        packs = card.pool.policy is AllocationPolicy.PACKED
        packs &= not (card.is_shareable and features.needs_emptiest_first)
        fullness = tuple(-part for part in card.fullness) if packs else card.fullness
        rank = fullness, -_free_cpus_near(node, card.gpu), card.gpu.key
        for turn, device in enumerate(_devices(card, features)):
            # Copies come in rounds, so that a claim's devices and a burst of claims are spread.
            round_ = 0 if packs and not card.pool.distinct else turn
            ranked.append(((round_, *rank), replace(device, taints=(*taints, *device.taints))))
    return [device for _, device in sorted(ranked, key=lambda one: one[0])]


def withheld_cards(node: NodeState, features: Features) -> list[Gpu]:
    """Return the cards that are not published until their present claims have ended."""
    return [card.gpu for card in _cards(node, features, ()) if _must_wait_for_claims(card)]


def _effect(evicts: bool) -> str:
    return "NoExecute" if evicts else "NoSchedule"


def _cards(node: NodeState, features: Features, busy: Sequence[str]) -> Iterator[_Card]:
    inventory = node.inventory
    left = available_on(inventory.gpus, node.gpu_allocations)
    claimed = node.booked_gpus
    for name, shares in shares_of(node, busy).items():
        if (gpu := inventory.by_card[name]).address:
            yield _Card(
                gpu,
                pool_of(gpu, inventory.settings),
                name in inventory.healthy_shares,
                shares.total > 1 and features.consumable_capacity,
                shares,
                left[gpu.key],
                [one for one in claimed if one.share.gpu == gpu.key],
            )


def _must_wait_for_claims(card: _Card) -> bool:
    """Whether the scheduler would count some claim wrongly against the card's present shape."""
    has_copies = card.shares.total > 1 and not card.is_shareable
    return any(
        one.name != device_name(card.gpu, _copy_of(one) if has_copies else 0)
        or (one.share_id and not (card.is_shareable and one.shares))
        for one in card.claimed
    )


def _copy_of(claimed: ClaimedGpu) -> int:
    _, copy = slice_devices.address_and_copy(claimed.name) or ("", 0)
    return copy


def _free_cpus_near(node: NodeState, gpu: Gpu) -> int:
    if not node.aligns:
        return 0
    return (node.cpus.layout.memory.cpus_near(gpu.numa_node) & node.cpus.free).bit_count()


def _devices(card: _Card, features: Features) -> Iterator[Device]:
    """Yield a card's devices, the free ones first."""
    gpu = card.gpu
    attributes = slice_devices.attributes(gpu, card.pool, is_healthy=card.is_healthy)
    if card.is_shareable:
        attributes["share"] = Attribute(number=0)
        yield Device(device_name(gpu), attributes, _consumable(card), True)
        return
    capacity = {
        MEMORY: Capacity(_quantity(gpu.memory_bytes or 0)),
        MILLICORES: Capacity(str(MILLICORES_PER_GPU)),
    }

    def copy(number: int, *taints: Taint) -> Device:
        own = {**attributes, "share": Attribute(number=number)}
        return Device(device_name(gpu, number), own, capacity, taints=taints)

    held = set(map(_copy_of, card.claimed))
    unheld = (number for number in count() if number not in held)
    free = list(islice(unheld, max(min(card.shares.free, _MOST_FREE_COPIES), 0)))
    yield from map(copy, (*free, *sorted(held)))
    if features.taints and 0 not in (*free, *held):  # a monitor can still claim it
        yield copy(0, Taint(PLUGIN_TAINT, "NoSchedule"))


def _consumable(card: _Card) -> Mapping[str, Capacity]:
    """Each value is what claims hold plus what is free, so it is never less than they hold."""
    held, left = [one.share for one in card.claimed], card.left
    values = {
        SHARES: card.shares.by_claims + max(card.shares.free, 0),
        MILLICORES: sum(one.millicores for one in held) + max(left.millicores, 0),
        MEMORY: sum(one.memory for one in held) + max(left.memory or 0, 0),
        TILES: sum(len(one.tiles) for one in held) + len(left.tiles),
    }
    return {
        name: Capacity(
            _quantity(value) if name == MEMORY else str(value),
            RequestPolicy("1" if name == SHARES else "0", ValidRange("0")),
        )
        for name, value in values.items()
    }


def _quantity(size: int) -> str:
    return format_amount(pod.MEMORY, size)
