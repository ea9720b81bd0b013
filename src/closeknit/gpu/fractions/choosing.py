"""Chooses the cards for a container whose request is known."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from closeknit.gpu import allocation
from closeknit.gpu.fractions.booking import book, ordered_gpus
from closeknit.gpu.fractions.portions import Portion, heirs
from closeknit.gpu.fractions.room import Room, rooms
from closeknit.gpu.locality import closest
from closeknit.gpu.pools import pool_named
from closeknit.gpu.settings import Policy
from closeknit.gpu.shares import card_of
from closeknit.gpu.stock import Request, Stock
from closeknit.model.devices import Choice, NotGrantedError
from closeknit.model.gpu_claim import Claim


def follow_orders(
    stock: Stock, claims: Sequence[Claim], request: Request, choice: Choice
) -> list[str] | None:
    """The IDs that the pod's annotation calls for, if they are free and the cards have room."""
    gpus = ordered_gpus(stock, request)
    if not gpus or len(gpus) != choice.size:
        return None
    by_card = defaultdict(list)
    for id_ in reversed(dict.fromkeys([*choice.must_include, *sorted(choice.available)])):
        by_card[card_of(id_)].append(id_)
    ids = [free.pop() for gpu, _ in gpus if (free := by_card.get(gpu.card or ""))]
    if len(ids) != choice.size or not set(choice.must_include) <= set(ids):
        return None
    left = rooms(stock.gpus, claims, request.pod.uid)
    for portion in _handed_on(stock, request):
        if not all(left[gpu.key].holds(portion) for gpu, _ in gpus):
            return None
    return ids if _fits(stock, claims, request, ids) else None


def _fits(stock: Stock, claims: Sequence[Claim], request: Request, ids: Sequence[str]) -> bool:
    try:
        book(stock, claims, request, ids)
    except NotGrantedError:
        return False
    return True


def choose(stock: Stock, claims: Sequence[Claim], request: Request, choice: Choice) -> list[str]:
    """Fewer IDs than asked for if too few cards have room."""
    pool, resource = pool_named(request.resource, stock.settings), stock.resources[request.resource]
    own = stock.portions(request.container, request.resource)
    handed_on = _handed_on(stock, request)
    if not any(own) and not any(handed_on):
        return allocation.prefer(pool.policy, resource, choice, pool.distinct)
    left = rooms(stock.gpus, claims, request.pod.uid)
    ids = _deal(stock, request, choice, left, [_largest([portion, *handed_on]) for portion in own])
    return ids if len(ids) == choice.size else _deal(stock, request, choice, left, own)


def _handed_on(stock: Stock, request: Request) -> list[Portion]:
    """What the containers that inherit an init container's cards will need of each."""
    return [
        stock.portions(heir, request.resource)[0]
        for heir in heirs(request.pod, request.container, request.resource)
    ]


def _largest(portions: Iterable[Portion]) -> Portion:
    return Portion(
        *map(max, zip(*((p.millicores, p.memory, p.tiles) for p in portions), strict=True))
    )


def _deal(
    stock: Stock,
    request: Request,
    choice: Choice,
    left: Mapping[str, Room],
    portions: list[Portion],
) -> list[str]:
    pool, resource = pool_named(request.resource, stock.settings), stock.resources[request.resource]
    left, held, chosen = dict(left), Counter[int](), list[str]()
    available = set(choice.available)
    key_of = [stock.by_card[device.name].key for device in resource.devices]

    def take(device_id: str, portion: Portion) -> None:
        chosen.append(device_id)
        available.discard(device_id)
        if (at := resource.positions.get(device_id)) is not None:
            held[at] += 1
            left[key_of[at]] = left[key_of[at]].after(portion)

    def rank(at: int) -> tuple[int, float]:
        """Unless asked to balance, fill cards up: scattered leftovers get pods refused."""
        room, gpu = left[key_of[at]], stock.by_key[key_of[at]]
        free = room.millicores / 1000 + len(room.tiles) / gpu.tiles
        free += (room.memory or 0) / gpu.memory_bytes if gpu.memory_bytes else 1
        return held[at], -free if pool.policy is Policy.BALANCED else free

    for device_id, portion in zip(choice.must_include, portions, strict=False):
        take(device_id, portion)
    for portion in portions[len(chosen) : choice.size]:
        able = [
            at
            for at, device in enumerate(resource.devices)
            if left[key_of[at]].holds(portion)
            and not available.isdisjoint(device.ids)
            and not (pool.distinct and held[at])
        ]
        if not able:
            break
        least = min(map(rank, able))
        equals = [at for at in able if rank(at) == least]
        beside = [resource.devices[at] for at in held]
        candidates = [resource.devices[at] for at in equals]
        best = candidates[closest(candidates, choice.size - len(chosen), beside)[0]]
        take(next(id_ for id_ in best.ids if id_ in available), portion)
    return chosen
