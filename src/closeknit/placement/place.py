"""Places one container. These functions change the ledger that they are given; see `decide`."""

from msgspec.structs import replace

from closeknit.model import wording
from closeknit.model.idset import CpuSet, NodeSet
from closeknit.model.pod import MILLI, Qos
from closeknit.model.workload import NotPlacedError, Placed, Placement, Sharing, Workload
from closeknit.placement import reasons, zones
from closeknit.placement.demand import Anchor, Demand, anchor_of, hinted_cpus, memory_amounts
from closeknit.placement.ledger import Ledger
from closeknit.placement.locality import is_local
from closeknit.placement.memory_map import ORDINARY
from closeknit.placement.permissions import may_use_reserved
from closeknit.placement.picking import Picker
from closeknit.placement.ranking import Option, Ranker
from closeknit.placement.steering import steer


def place(
    ledger: Ledger, workload: Workload, demand: Demand, before: Placed | None = None
) -> Ledger:
    """Raise NotPlacedError, with nothing changed, if it fits nowhere."""
    _check_memory(ledger, workload)
    if demand.sharing is Sharing.PRESERVED:
        return place_at_root(ledger, workload, demand)
    if demand.sharing is Sharing.RESERVED:
        return _place_reserved(ledger, workload, demand)
    ranker = Ranker(ledger, workload, demand, before)
    options, unfit = ranker.options()
    for option in options:
        picker = _picker(ledger, ranker, option, demand)
        had = before.placement.exclusive.bits if before else 0
        if demand.exclusive and not steer(ledger, picker, workload, demand, had):
            unfit[option.pool] = "too few suitable CPUs"
            continue
        placement = Placement(
            pool=option.pool.name,
            sharing=demand.sharing,
            millicores=demand.millicores,
            exclusive=CpuSet(picker.picked),
            idle=CpuSet(picker.idle),
            cpu_class=demand.cpu_class,
            why=(demand.because, *reasons.why_pool(workload, option, options, unfit)),
            unmet=ranker.pull.unmet,
        )
        if settled := _settle(ledger, workload, demand, placement, before):
            return relieve(settled, workload.title)
        unfit[option.pool] = "too little memory within its strict hints"
    may_borrow = may_use_reserved(ledger.policy, workload.namespace)
    is_modest = not (demand.exclusive or demand.millicores or anchor_of(workload) is Anchor.FIXED)
    if is_modest and may_borrow:
        return place_at_root(
            ledger, workload, demand, "No shared CPU is left, so it borrows the reserved ones."
        )
    raise NotPlacedError(reasons.why_not(ledger, workload, demand))


def _picker(ledger: Ledger, ranker: Ranker, option: Option, demand: Demand) -> Picker:
    policy = ledger.policy
    supply, spares = ledger.free, ranker.spares(option.pool, option.anchor)
    if option.isolated:
        supply = policy.isolated.bits & ~ledger.taken
        spares = [supply.bit_count()] * len(spares)
    full_cores = demand.full_cores and demand.exclusive > 0
    return Picker(
        policy, option.pool, supply, spares, neighbours=ledger.taken, full_cores=full_cores
    )


def _check_memory(ledger: Ledger, workload: Workload) -> None:
    """Only exact figures can refuse a container. A Burstable one's request is an estimate."""
    memory = ledger.policy.memory
    for page_size, size in memory_amounts(ledger.policy, workload).items():
        used = sum(bytes_ for (_, page), bytes_ in ledger.zones.items() if page == page_size)
        if page_size == ORDINARY:
            size, used = size * (workload.qos is Qos.GUARANTEED), ledger.guaranteed_bytes
        left = max(memory.capacity(memory.everything, page_size) - used, 0)
        if size > left and memory.everything:
            what = f"{wording.size(page_size)} huge pages" if page_size else "memory"
            raise NotPlacedError(
                f"it needs {wording.size(size)} of {what}, and {wording.size(left)} is left"
            )


def _place_reserved(ledger: Ledger, workload: Workload, demand: Demand) -> Ledger:
    left = len(ledger.policy.reserved) * MILLI - ledger.reserved_millicores
    if demand.millicores <= max(left, 0):
        return place_at_root(ledger, workload, demand)
    problem = f"It asks for {demand.millicores}m, and the reserved CPUs have {max(left, 0)}m left"
    cure = "Raise reservedResources.cpu."
    if ledger.spare(ledger.policy.root, joining=demand.millicores) < 0:
        return place_at_root(ledger, workload, demand, f"{problem}. {cure}")
    shared = replace(demand, sharing=Sharing.POOL, because="It is meant for the reserved CPUs.")
    return place_at_root(ledger, workload, shared, f"{problem}, so it shares the others. {cure}")


def place_at_root(ledger: Ledger, workload: Workload, demand: Demand, *unmet: str) -> Ledger:
    """Never fails, and gives no exclusive CPU."""
    root = ledger.policy.root
    home = zones.home_zone(ledger, workload, root.cpus)
    placement = Placement(
        pool=root.name,
        sharing=demand.sharing,
        millicores=demand.millicores,
        mems=NodeSet(zones.widened(ledger, workload, home)),
        why=(demand.because,),
        unmet=(*unmet, *reasons.ignored_wishes(ledger.policy, workload, False)),
    )
    ledger.add(Placed(workload, placement))
    return ledger


def _settle(
    ledger: Ledger, workload: Workload, demand: Demand, placement: Placement, before: Placed | None
) -> Ledger | None:
    """Add the container with memory near its CPUs, unless that breaks a strict hint."""
    policy, near = ledger.policy, hinted_cpus(workload)
    pool = policy.pool_named[placement.pool]
    cpus = (
        pool.cpus
        if placement.sharing is Sharing.POOL
        else placement.exclusive.bits | near & pool.cpus
    )
    cold = bool(workload.wishes.cold_start_seconds) and (before is None or is_cold(ledger, before))
    zone = home = zones.up_to_limit(ledger, workload, zones.home_zone(ledger, workload, cpus, cold))
    if not zones.has_room(ledger, workload, home):
        ledger = zones.make_room(ledger, workload, home) or ledger
        zone = zones.widened(ledger, workload, home)
    if anchor_of(workload) is Anchor.FIXED and policy.memory.beyond(zone, near):
        return None
    why = placement.why
    if zone != home:
        why += (
            f"Memory spills over to the nodes {NodeSet(zone & ~home)}: {NodeSet(home)} is full.",
        )
    placement = replace(placement, mems=NodeSet(zone), why=why)
    unmet = (*placement.unmet, *reasons.unmet_wishes(ledger, workload, demand, placement))
    ledger.add(Placed(workload, replace(placement, unmet=unmet)))
    return ledger


def is_cold(ledger: Ledger, placed: Placed) -> bool:
    """Whether it still waits for the DRAM that its cold start keeps from it."""
    workload, memory = placed.workload, ledger.policy.memory
    if not workload.wishes.cold_start_seconds:
        return False
    warm = zones.home_zone(ledger, workload, ledger.policy.root.cpus)
    return bool(set(memory.kinds_in(warm)) - set(memory.kinds_in(placed.placement.mems.bits)))


def _attachment(ledger: Ledger, placed: Placed) -> tuple[Anchor, bool]:
    """Those with no ties give way first, then those that are apart from their devices anyway."""
    return anchor_of(placed.workload), is_local(ledger, placed)


def relieve(ledger: Ledger, cause: str) -> Ledger:
    """Move containers that share out of each pool that has too few CPUs left for them."""
    for pool in ledger.policy.pools:
        if pool.parent is None or ledger.spare(pool) >= 0:
            continue
        sharers = [
            placed
            for placed in ledger.placed.values()
            if placed.placement.sharing is Sharing.POOL and pool in ledger.pool_of(placed).lineage
        ]
        sharers.sort(
            key=lambda placed: (*_attachment(ledger, placed), -placed.placement.millicores)
        )
        for placed in sharers:
            if ledger.spare(pool) >= 0:
                break
            workload, old = placed.workload, placed.placement
            home = zones.home_zone(ledger, workload, pool.parent.cpus, is_cold(ledger, placed))
            why = "which is full" if cause == workload.title else f"to make room for {cause}"
            ledger.amend(workload.id, pool=pool.parent.name, mems=old.mems | NodeSet(home))
            ledger.annotate(
                workload.id, f"It was moved to {pool.parent.name} from {old.pool}, {why}."
            )
    return ledger
