"""Memory zones. A zone is full when those who must stay within it ask for more than it holds."""

from collections.abc import Mapping
from operator import itemgetter

from closeknit.model.idset import NodeSet
from closeknit.model.pod import Qos
from closeknit.model.workload import Placed, Workload
from closeknit.placement.demand import Anchor, anchor_of, hinted_cpus, memory_amounts, memory_kinds
from closeknit.placement.ledger import Ledger
from closeknit.placement.memory_map import ORDINARY

_YIELDING_ORDER = {Qos.BEST_EFFORT: 0, Qos.BURSTABLE: 1, Qos.GUARANTEED: 2}

_Standing = tuple[Anchor, bool, int]


def home_zone(ledger: Ledger, workload: Workload, cpus: int, cold: bool = False) -> int:
    memory = ledger.policy.memory
    return memory.home(memory.near(cpus), memory_kinds(ledger.policy, workload, cold))


def _full_around(ledger: Ledger, zone: int, amounts: Mapping[int, int]) -> tuple[int, int] | None:
    """A zone and page size that these amounts would overfill, if they joined `zone`."""
    for page_size, size in amounts.items():
        used = [(z, bytes_) for (z, page), bytes_ in ledger.zones.items() if page == page_size]
        for around in sorted({zone, *(z for z, _ in used if not zone & ~z)}) if size else ():
            inside = sum([bytes_ for z, bytes_ in used if not z & ~around])
            if inside + size > ledger.policy.memory.capacity(around, page_size):
                return around, page_size
    return None


def has_room(ledger: Ledger, workload: Workload, zone: int) -> bool:
    return _full_around(ledger, zone, memory_amounts(ledger.policy, workload)) is None


def widened(ledger: Ledger, workload: Workload, zone: int) -> int:
    """The first zone outwards that has room with nobody moving; at worst, all of the machine."""
    memory, amounts = ledger.policy.memory, memory_amounts(ledger.policy, workload)
    while _full_around(ledger, zone, amounts) and memory.wider(zone) != zone:
        zone = memory.wider(zone)
    return zone


def up_to_limit(ledger: Ledger, workload: Workload, zone: int) -> int:
    """A container must not be killed for lack of memory below its own limit."""
    memory = ledger.policy.memory
    while memory.capacity(zone, ORDINARY) < workload.resources.memory_limit:
        if memory.wider(zone) == zone:
            break
        zone = memory.wider(zone)
    return zone


def make_room(ledger: Ledger, workload: Workload, zone: int) -> Ledger | None:
    """Widen the zones of containers that rank lower, if that lets this one have its own."""
    amounts = memory_amounts(ledger.policy, workload)
    if any(size > ledger.policy.memory.capacity(zone, page) for page, size in amounts.items()):
        return None
    lower, draft = _yielding(ledger, _standing(ledger, workload, zone)), ledger.copy()
    tried = set()  # room in one zone can bring to light that a wider one is full
    while (full := _full_around(draft, zone, amounts)) and full not in tried:
        tried.add(full)
        around, page_size = full
        for placed in lower:
            if _full_around(draft, zone, amounts) != full:
                break
            if memory_amounts(ledger.policy, placed.workload).get(page_size):
                _move_out(draft, draft.placed[placed.workload.id], around, workload)
    return None if full else draft


def _standing(ledger: Ledger, workload: Workload, zone: int) -> _Standing:
    """One whose memory is apart from its devices anyway has the least to lose."""
    anchor = anchor_of(workload)
    near = hinted_cpus(workload) if anchor is Anchor.DRAWN else 0
    is_near = bool(near) and not ledger.policy.memory.beyond(zone, near)
    return anchor, is_near, _YIELDING_ORDER[workload.qos]


def _yielding(ledger: Ledger, newcomer: _Standing) -> list[Placed]:
    """Among equals it is the newcomer that spreads out, so that nothing running is touched."""
    found = []
    for placed in ledger.placed.values():
        workload = placed.workload
        own = _standing(ledger, workload, placed.placement.mems.bits)
        if own < newcomer and own[0] is not Anchor.FIXED and not workload.wishes.preserve_memory:
            found.append(((own, -workload.resources.memory), placed))
    return [placed for _, placed in sorted(found, key=itemgetter(0))]


def _move_out(draft: Ledger, placed: Placed, full: int, newcomer: Workload) -> None:
    memory, zone = draft.policy.memory, placed.placement.mems.bits
    if zone & ~full or memory.wider(full) == full:
        return
    while not zone & ~full:
        zone = memory.wider(zone)
    draft.remove(placed.workload.id)
    zone = widened(draft, placed.workload, zone)
    draft.add(placed)
    note = (
        f"Its memory was widened to the nodes {NodeSet(zone)}, to make room for {newcomer.title}."
    )
    draft.amend(placed.workload.id, mems=NodeSet(zone))
    draft.annotate(placed.workload.id, note)
