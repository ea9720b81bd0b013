"""Books a container's request on the cards that the kubelet has given it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from closeknit.gpu.fractions.masks import mask_environment, tiles_in
from closeknit.gpu.fractions.portions import Portion, gpu_counts
from closeknit.gpu.fractions.room import Room, rooms
from closeknit.gpu.stock import Request, Stock
from closeknit.model import wording
from closeknit.model.devices import NotGrantedError
from closeknit.model.gpu import Gpu
from closeknit.model.gpu_claim import Claim, Share

_MOST_CARDS_NAMED = 8


def ordered_gpus(stock: Stock, request: Request) -> list[tuple[Gpu, tuple[int, ...] | None]]:
    """Those of the annotation's GPUs that belong to this resource, each with its tiles."""
    cards = {device.name for device in stock.resources[request.resource].devices}
    named = (
        (stock.by_key.get(o.gpu) or stock.by_card.get(o.gpu), o.tiles) for o in request.orders.gpus
    )
    return [(gpu, tiles) for gpu, tiles in named if gpu and gpu.card in cards]


def book(
    stock: Stock,
    claims: Sequence[Claim],
    request: Request,
    ids: Sequence[str],
    *,
    already_running: bool = False,
    mask: str = "",
) -> Claim:
    """Raise NotGrantedError if it does not fit.

    One that already runs is booked all the same, on the tiles of its `mask` if it has one.
    """
    left = rooms(stock.gpus, claims, request.pod.uid)
    gpus = [gpu for device_id in ids if (gpu := stock.gpu_of(device_id))]
    portions = stock.portions(request.container, request.resource)
    shown = tiles_in(mask, gpus, sum(portion.tiles for portion in portions))
    gpus = _line_up(gpus, portions, left)
    gpus.sort(key=lambda gpu: -sum(key == gpu.key for key, _ in shown))  # remainders come first
    orders = ordered_gpus(stock, request)
    followed = sorted(gpu.key for gpu, _ in orders) == sorted(gpu.key for gpu in gpus)
    wanted_tiles = [tiles for _, tiles in orders] if followed else [None] * len(gpus)
    gpus = [gpu for gpu, _ in orders] if followed else gpus
    shares, unmet, before = [], [], dict(left)
    for gpu, portion, tiles in zip(gpus, portions, wanted_tiles, strict=False):
        room = left[gpu.key]
        if not (before[gpu.key] if mask else room).holds(portion):
            if not already_running:
                raise NotGrantedError(_no_room(stock, request, gpu, portion, before))
            unmet.append(f"{gpu.card} is over-committed: it had {room} left for {portion}.")
        free = [tile for tile in room.tiles if (gpu.key, tile) in shown] or room.tiles
        if tiles is not None and not (len(set(tiles)) == portion.tiles and set(tiles) <= set(free)):
            followed, tiles = False, None
        own = tuple(sorted(set(tiles or free[: portion.tiles])))
        # The mask cannot be read while a card is away, nor split between two shares of one.
        if mask and len({one.key for one in gpus}) < len(ids):
            own = tuple(free if len(gpus) == len(ids) else room.tiles)
        shares.append(Share(gpu.key, portion.millicores, portion.memory, own))
        left[gpu.key] = room.less(shares[-1])
    if request.orders.source and not followed:
        problem = request.orders.problem or "it does not match the request, or what is free here"
        unmet.append(f"Its annotation {request.orders.source} was not followed: {problem}.")
    source = f", as {request.orders.source} says" if followed and orders else ""
    return Claim(
        key=request.key,
        pod=f"{request.pod.namespace}/{request.pod.name}",
        role=request.container.role,
        position=request.pod.containers.index(request.container),
        ids=tuple(sorted(ids)),
        shares=tuple(shares),
        why=(f"It gets {wording.listing(_describe(stock, share) for share in shares)}{source}.",),
        unmet=(*unmet, *filter(None, [_why_no_mask(stock, request, shares)])),
    )


def _line_up(
    gpus: Sequence[Gpu], portions: Sequence[Portion], left: Mapping[str, Room]
) -> list[Gpu]:
    """The first portions carry the remainders, so each goes to a GPU that has room for it."""
    left, lined_up = dict(left), []
    waiting = sorted(gpus, key=lambda g: (-len(left[g.key].tiles), -left[g.key].millicores, g.key))
    for portion in portions[: len(gpus)]:
        gpu = next((one for one in waiting if left[one.key].holds(portion)), waiting[0])
        waiting.remove(gpu)
        lined_up.append(gpu)
        left[gpu.key] = left[gpu.key].after(portion)
    return lined_up + waiting


def _describe(stock: Stock, share: Share) -> str:
    parts = (
        [str(Portion(share.millicores, share.memory))] if share.millicores or share.memory else []
    )
    parts += [f"tile {'+'.join(map(str, share.tiles))}"] if share.tiles else []
    return " of ".join(filter(None, [", ".join(parts), stock.by_key[share.gpu].card]))


def _no_room(
    stock: Stock, request: Request, given: Gpu, portion: Portion, left: Mapping[str, Room]
) -> str:
    devices = stock.resources[request.resource].devices
    states = [
        f"{d.name} has {left[stock.by_card[d.name].key]}" for d in devices[:_MOST_CARDS_NAMED]
    ]
    count = request.container.limits[request.resource]
    able = sum(left[stock.by_card[device.name].key].holds(portion) for device in devices)
    if able >= count:
        why = f"the kubelet gave it {given.card}, which has too little left"
    elif able:
        why = f"only {wording.count(able, 'card')} {'has' if able == 1 else 'have'} that much left"
    else:
        why = "no card has that much left"
    where = "1 GPU" if count == 1 else f"each of {count} GPUs"
    return (
        f"closeknit: {request.title} needs {portion} on {where} of {request.resource}, and {why}. "
        f"Left: {'; '.join(states)}"
    )


def _why_no_mask(stock: Stock, request: Request, shares: Sequence[Share]) -> str | None:
    if not mask_environment(shares, stock.by_key, None):
        return None
    if request.orders.assumes_like_cards and not stock.has_like_cards:
        return "It gets no tile mask: GAS annotations assume like cards, and this node's differ."
    if len(gpu_counts(request.container, stock.resources)) > 1:
        return "It gets no tile mask: it asks for several GPU resources, which share one variable."
    return None


def environment(
    stock: Stock, request: Request, claim: Claim, hierarchy: str | None
) -> dict[str, str]:
    if _why_no_mask(stock, request, claim.shares):
        return {}
    return mask_environment(claim.shares, stock.by_key, hierarchy)


def check_distinct(stock: Stock, ids: Sequence[str], resource: str) -> None:
    cards = Counter(gpu.card for device_id in ids if (gpu := stock.gpu_of(device_id)))
    if twice := [card for card, count in cards.items() if count > 1]:
        raise NotGrantedError(
            f"closeknit: {len(ids)} of {resource} would be {twice[0]} more than once, and "
            "distinctGPUs forbids that. Too few different GPUs are free"
        )
