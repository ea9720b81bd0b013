"""The policy's decisions. Each returns a new ledger and leaves the old one as it was.

So there is no separate dry run: an offer is a decision whose ledger the caller does not keep.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from closeknit.model.idset import NodeSet
from closeknit.model.policy import SchedulingClass
from closeknit.model.workload import NotPlacedError, Placed, Sharing, Workload
from closeknit.placement import zones
from closeknit.placement.cpu_classes import check_class
from closeknit.placement.demand import Anchor, Demand, GpuSite, anchor_of, demand_of, hinted_cpus
from closeknit.placement.ledger import Ledger
from closeknit.placement.place import is_cold, place
from closeknit.placement.policy import Policy
from closeknit.placement.pools import Pool


def admit(ledger: Ledger, workload: Workload, sites: Sequence[GpuSite] = ()) -> Ledger:
    """Raise NotPlacedError if it cannot be placed. A restarted container gets its CPUs again."""
    if workload.wishes.errors:
        raise NotPlacedError(workload.wishes.errors[0].rstrip("."))
    demand = _demand_among(ledger, workload, sites)
    check_class(ledger.policy, workload, demand.exclusive > 0)
    draft = ledger.copy()
    earlier = workload.id if workload.id in draft.placed else draft.earlier_instance(workload)
    before = draft.remove(earlier) if earlier else None
    if before and workload.wishes.cold_start_seconds:
        before = None  # it starts cold again
    return place(draft, workload, demand, before)


def resize(ledger: Ledger, workload: Workload, sites: Sequence[GpuSite] = ()) -> Ledger:
    """It keeps what it can of its CPUs. If it no longer fits, raise NotPlacedError."""
    draft = ledger.copy()
    before = draft.remove(workload.id)
    if workload.resources == before.workload.resources:
        draft.add(Placed(workload, before.placement))
        return draft
    return place(draft, workload, _demand_among(ledger, workload, sites), before)


def _demand_among(ledger: Ledger, workload: Workload, sites: Sequence[GpuSite]) -> Demand:
    """One with no GPU keeps off the CPUs beside idle GPUs, then beside those with a share free.

    Exclusive CPUs are not given back when a GPU comes free, so they keep off busy ones too.
    """
    demand = demand_of(ledger.policy, workload)
    if workload.gpus or not sites:
        return demand
    users = card_users(ledger.placed.values(), {site.card for site in sites})
    idle = open_ = every = 0
    for site in sites:
        idle |= site.cpus if not users[site.card] else 0
        open_ |= site.cpus if users[site.card] < site.shares else 0
        every |= site.cpus
    if not (demand.exclusive and ledger.policy.sharable.bits & ~every):
        every = open_
    return replace(demand, keep_off=(idle, open_, every)) if every else demand


def card_users(among: Iterable[Placed], cards: set[str]) -> Counter[str]:
    """One that has all of several cards is most often a monitor, which takes no share."""
    held = (placed.workload.gpus for placed in among if placed.workload.gpus)
    return Counter(c for gpus in held if len(gpus) < 2 or cards.difference(gpus) for c in gpus)


def release(ledger: Ledger, container_ids: Iterable[str]) -> Ledger:
    if not (known := [id_ for id_ in container_ids if id_ in ledger.placed]):
        return ledger
    draft = ledger.copy()
    for container_id in known:
        draft.remove(container_id)
    return _bring_home(draft, ledger)


def _bring_home(ledger: Ledger, before: Ledger) -> Ledger:
    """A container that shares CPUs away from its devices returns when there is room for it."""
    for placed in [placed for placed in ledger.placed.values() if placed.placement.unmet]:
        workload, placement = placed.workload, placed.placement
        if placement.sharing is not Sharing.POOL or placement.exclusive:
            continue
        home = ledger.policy.root.smallest_around(hinted_cpus(workload))
        pool, demand = ledger.pool_of(placed), demand_of(ledger.policy, workload)
        if anchor_of(workload) is Anchor.LOOSE or pool not in home.lineage[1:] or demand.exclusive:
            continue
        between = home.lineage[: home.depth - pool.depth]
        # Its affinity may be what keeps it away, and is too costly to weigh at every release.
        if workload.wishes.affinity and _can_join(before, between, placement.millicores):
            continue
        if _can_join(ledger, between, placement.millicores):
            draft = ledger.copy()
            try:
                ledger = place(draft, workload, demand, draft.remove(workload.id))
            except NotPlacedError:  # the node is overfull, so it had better stay
                continue
    return ledger


def _can_join(ledger: Ledger, pools: Iterable[Pool], millicores: int) -> bool:
    return all(ledger.spare(pool, joining=millicores) >= 0 for pool in pools)


def end_cold_start(ledger: Ledger, container_id: str) -> Ledger:
    placed = ledger.placed.get(container_id)
    if placed is None or not is_cold(ledger, placed):
        return ledger
    placement = placed.placement
    cpus = (
        placement.exclusive.bits
        if placement.sharing is Sharing.NONE
        else ledger.pool_of(placed).cpus
    )
    draft = ledger.copy()
    mems = placement.mems | NodeSet(zones.home_zone(ledger, placed.workload, cpus))
    draft.amend(container_id, mems=mems, why=(*placement.why, "Its cold start is over."))
    return draft


def scheduling_class(policy: Policy, workload: Workload) -> SchedulingClass | None:
    settings = policy.settings
    names = (
        workload.wishes.scheduling_class,
        settings.namespace_scheduling.get(workload.namespace),
        settings.qos_scheduling.get(workload.qos),
    )
    known = settings.scheduling_classes
    return next((known[name] for name in names if name is not None and name in known), None)
