"""Builds a ledger for containers that already run: after a restart, or under a new configuration.

Whatever can stay, stays. Exclusive CPUs are claimed first, then those who share go back to their
pools, and only then is anything placed anew.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.workload import NotPlacedError, Placed, Placement, Sharing, Workload
from closeknit.placement import reasons, zones
from closeknit.placement.cpu_classes import class_of, is_about_class, unmet_class
from closeknit.placement.demand import Demand, demand_of
from closeknit.placement.ledger import Ledger
from closeknit.placement.permissions import may_keep
from closeknit.placement.pinning import visible_cpus
from closeknit.placement.place import place, place_at_root, relieve
from closeknit.placement.policy import Policy

_SQUEEZED = "It has to share all CPUs:"
_ADOPTED = "It was found running there, with no record of why."


class Running(Struct, frozen=True):
    workload: Workload
    cpus: CpuSet = EMPTY  # as the runtime reports them; empty if it is not pinned
    mems: NodeSet = EMPTY


class Adoption(Struct, frozen=True):
    ledger: Ledger
    moved: list[str]  # ids of those that had exclusive CPUs, and now have others
    homeless: dict[str, str]  # id -> why it does not fit; it shares the root's CPUs


def adopt(policy: Policy, running: Sequence[Running], remembered: Mapping[str, Placed]) -> Adoption:
    """Where two claim one CPU, a remembered container wins, and then the earlier in `running`."""
    ledger = Ledger(policy)
    users = Counter(one.cpus for one in running if one.cpus)
    claims = [
        (one, *_claim(ledger, one, remembered.get(one.workload.id), users)) for one in running
    ]
    claims.sort(key=lambda claim: claim[0].workload.id not in remembered)
    pending = []
    for one, placement, is_whole in claims:
        if placement and is_whole and (kept := _still_valid(ledger, one.workload, placement)):
            ledger.add(Placed(one.workload, kept))
        else:
            pending.append((one.workload, placement))
    _hold_siblings(ledger)
    ledger = relieve(ledger, "exclusive CPUs")

    # Those that have some exclusive CPUs to keep go first, so that no newcomer takes them.
    pending.sort(key=lambda item: (not (item[1] and item[1].exclusive), -item[0].resources.cpu))
    moved, homeless = [], {}
    for workload, had in pending:
        demand = demand_of(policy, workload)
        before = Placed(workload, had) if had else None
        try:
            ledger = place(ledger, workload, demand, before)
        except NotPlacedError as error:
            homeless[workload.id] = str(error)
            ledger = _squeeze_in(ledger, workload, demand, error)
        now = ledger.placed[workload.id].placement
        if had and had.exclusive and had.exclusive != now.exclusive:
            moved.append(workload.id)
    return Adoption(ledger, moved, homeless)


def reconfigure(ledger: Ledger, policy: Policy, where: str = "cpuPolicy") -> Adoption:
    """Containers keep the kind of CPUs that they have, whatever is now preferred.

    Raise InputError if the new policy would take something from a running container.
    """
    for name in ledger.class_cpus:
        if policy.classes and name not in policy.classes.settings.classes:
            users = (
                p.workload.title for p in ledger.placed.values() if p.placement.cpu_class == name
            )
            problem = f"drops the CPU class {name}, which is in use by {wording.listing(users)}"
            raise InputError(where, problem, "Keep the class until those have gone")
    adoption = adopt(
        policy, [Running(one.workload) for one in ledger.placed.values()], ledger.placed
    )
    homeless = (ledger.placed[container_id] for container_id in adoption.homeless)
    if losers := [one.workload.title for one in homeless if one.placement.exclusive]:
        problem = f"leaves no room for the exclusive CPUs of {wording.listing(losers)}"
        raise InputError(where, problem, "Make more CPUs available, or move those pods first")
    return adoption


def _hold_siblings(ledger: Ledger) -> None:
    """Only now that all claims stand: an idle sibling must not displace a running container."""
    policy = ledger.policy
    for placed in [placed for placed in ledger.placed.values() if placed.placement.exclusive]:
        if demand_of(policy, placed.workload).full_cores:
            cores = policy.with_siblings(placed.placement.exclusive.bits)
            idle = cores & (policy.sharable | policy.isolated).bits & ~ledger.taken
            if (idle & ledger.free).bit_count() <= max(ledger.spare(policy.root), 0):
                ledger.amend(placed.workload.id, idle=CpuSet(idle))
            placement = ledger.placed[placed.workload.id].placement
            unmet = (*placement.unmet, *reasons.beyond_turbo_room(ledger, placement))
            ledger.amend(placed.workload.id, unmet=unmet)


def _squeeze_in(ledger: Ledger, workload: Workload, demand: Demand, why: NotPlacedError) -> Ledger:
    """It runs already, so it must at least keep off others' exclusive CPUs."""
    sharing = demand.sharing if demand.sharing is not Sharing.NONE else Sharing.POOL
    shared = replace(demand, sharing=sharing, millicores=workload.resources.cpu)
    return place_at_root(ledger, workload, shared, f"{_SQUEEZED} {why}.")


def _claim(
    ledger: Ledger, one: Running, record: Placed | None, users: Mapping[CpuSet, int]
) -> tuple[Placement | None, bool]:
    """Return what it has, and whether that is all that it should have."""
    policy, workload = ledger.policy, one.workload
    demand = demand_of(policy, workload)
    if record:
        had = record.placement
        if not may_keep(policy, workload.namespace, had.sharing):
            return None, False
        own = visible_cpus(policy, workload, had.exclusive)
        # The record is written before the reply, which may never have arrived.
        if not one.cpus or not had.exclusive or own <= one.cpus or not _could_be_own(one, demand):
            was_squeezed = any(note.startswith(_SQUEEZED) for note in had.unmet)
            return had, record.workload.resources == workload.resources and not was_squeezed
    if not one.cpus or demand.sharing in (Sharing.RESERVED, Sharing.PRESERVED):
        return None, False
    exclusive = _own_cpus(policy, one, demand, users)
    placement = Placement(
        pool=policy.root.smallest_around(one.cpus.bits).name,
        sharing=demand.sharing,
        millicores=demand.millicores,
        exclusive=exclusive,
        mems=one.mems,
        why=(demand.because, _ADOPTED),
        unmet=tuple(reasons.ignored_wishes(policy, workload, bool(exclusive))),
    )
    return placement, len(exclusive) == demand.exclusive and one.cpus != policy.machine.cpus


def _could_be_own(one: Running, demand: Demand) -> bool:
    return demand.sharing is Sharing.NONE and len(one.cpus) == demand.exclusive


def _own_cpus(policy: Policy, one: Running, demand: Demand, users: Mapping[CpuSet, int]) -> CpuSet:
    """Tell from a cpuset alone which of its CPUs are exclusive."""
    if not demand.exclusive:
        return EMPTY
    if _could_be_own(one, demand):
        return one.cpus
    others = CpuSet.union(cpus for cpus, count in users.items() if cpus != one.cpus or count > 1)
    # Others that were never pinned, or pinned to everything, say nothing about it.
    private = one.cpus - others or (EMPTY if demand.sharing is Sharing.POOL else one.cpus)
    hidden = EMPTY
    if one.workload.wishes.hide_hyperthreads:
        hidden = CpuSet(policy.with_siblings(private.bits)) - private - others
    in_order = [*(private & policy.isolated), *(private - policy.isolated), *hidden]
    return CpuSet.of(in_order[: demand.exclusive])


def _still_valid(ledger: Ledger, workload: Workload, placement: Placement) -> Placement | None:
    """The placement, mended where the machine or the configuration has changed under it."""
    policy = ledger.policy
    usable = (policy.sharable | policy.isolated).bits & ~ledger.taken
    if placement.exclusive.bits & ~usable:
        return None
    pool = policy.pool_named.get(placement.pool)
    if pool is None or placement.exclusive.bits & ~pool.cpus:
        if not placement.exclusive:
            return None
        pool = policy.root.smallest_around(placement.exclusive.bits)
    if pool.parent and not (placement.exclusive or pool.cpus & policy.sharable.bits):
        return None
    mems = placement.mems.bits & policy.memory.everything
    mems = mems or zones.home_zone(ledger, workload, placement.exclusive.bits or pool.cpus)
    unmet = [note for note in placement.unmet if not is_about_class(note)]
    return replace(
        placement,
        pool=pool.name,
        idle=EMPTY,
        mems=NodeSet(mems),
        cpu_class=class_of(policy, workload) if placement.exclusive else None,
        unmet=(*unmet, *unmet_class(policy, workload, bool(placement.exclusive))),
    )
