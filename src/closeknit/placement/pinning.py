"""What the runtime and the containers are told, as it follows from a ledger."""

from collections.abc import Iterable, Iterator

from closeknit.model.idset import CpuSet, IdSet
from closeknit.model.pod import MILLI
from closeknit.model.runtime import Pinning
from closeknit.model.workload import Placed, Placement, Sharing, Workload
from closeknit.placement.cgroups import shares_for
from closeknit.placement.ledger import Ledger
from closeknit.placement.memory_map import KINDS
from closeknit.placement.policy import Policy


def shared_cpus(ledger: Ledger, placed: Placed) -> CpuSet:
    sharing, reserved = placed.placement.sharing, ledger.policy.reserved
    if sharing is Sharing.POOL:  # an empty cpuset would mean "no change"
        return CpuSet(ledger.pool_of(placed).cpus & ledger.free) or reserved
    return reserved if sharing is Sharing.RESERVED else CpuSet()


def visible_cpus(policy: Policy, workload: Workload, cpus: CpuSet) -> CpuSet:
    if not workload.wishes.hide_hyperthreads:
        return cpus
    threads = (core & cpus.bits for core in policy.cores)
    return CpuSet(sum([bits & -bits for bits in threads]))


def pinning_of(ledger: Ledger, placed: Placed) -> Pinning:
    policy, workload, placement = ledger.policy, placed.workload, placed.placement
    pins_memory = policy.settings.pin_memory and not workload.wishes.preserve_memory
    mems = placement.mems if pins_memory and placement.mems else None
    if not policy.settings.pin_cpu or placement.sharing is Sharing.PRESERVED:
        return Pinning(mems=mems)
    cpus = visible_cpus(policy, workload, placement.exclusive | shared_cpus(ledger, placed))
    return Pinning(cpus, mems, shares_of(placement))


def shares_of(placement: Placement) -> int:
    """A container competes only for the CPUs that it shares."""
    return shares_for(placement.millicores or len(placement.exclusive) * MILLI)


def touched(old: Ledger, new: Ledger) -> list[str]:
    """The ids in `new` whose pinning may differ from that in `old`."""
    if new.policy is not old.policy:
        return list(new.placed)
    flipped = old.free ^ new.free
    pools = {pool.name for pool in new.policy.pools if pool.cpus & flipped}
    before = old.placed.get
    return [
        id_
        for id_, placed in new.placed.items()
        if placed is not before(id_) or placed.placement.pool in pools
    ]


def difference(ledger: Ledger, actual: Pinning, wanted: Pinning) -> Pinning | None:
    """Just the settings that are to change. A pin cannot be cleared, only widened to all."""
    machine, memory = ledger.policy.machine, ledger.policy.memory
    cpus = wanted.cpus or (actual.cpus and machine.cpus)
    mems = wanted.mems or (actual.mems and IdSet(memory.everything))
    change = Pinning(
        cpus if cpus != actual.cpus else None,
        mems if mems != actual.mems else None,
        wanted.shares if wanted.shares != actual.shares else None,
    )
    return change if change.cpus or change.mems or change.shares else None


def exported(ledger: Ledger, placed: Placed) -> dict[str, IdSet]:
    """The variables of the container's resources.sh."""
    policy, placement = ledger.policy, placed.placement
    values = {
        "ALL_MEMS": placement.mems,
        "EXCLUSIVE_CPUS": placement.exclusive - policy.isolated,
        "ISOLATED_CPUS": placement.exclusive & policy.isolated,
        "SHARED_CPUS": shared_cpus(ledger, placed) if placement.millicores else CpuSet(),
    }
    for kind in KINDS:
        values[f"{kind.upper()}_MEMS"] = placement.mems & IdSet(policy.memory.of_kinds([kind]))
    return {name: ids for name, ids in values.items() if ids}


def exported_to_each(
    ledger: Ledger, containers: Iterable[Placed]
) -> Iterator[tuple[str, dict[str, IdSet]]]:
    """By container ID. Most have the same few sets, which are worked out once."""
    alike: dict[object, dict[str, IdSet]] = {}
    for placed in containers:
        at = placed.placement
        key = at.pool, at.sharing, at.millicores > 0, at.exclusive.bits, at.mems.bits
        if key not in alike:
            alike[key] = exported(ledger, placed)
        yield placed.workload.id, alike[key]
