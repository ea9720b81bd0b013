"""The sentences that go with a placement: why there, and which wishes it does not meet."""

from collections.abc import Iterator, Mapping, Sequence

from closeknit.model import wording
from closeknit.model.idset import CpuSet, NodeSet
from closeknit.model.pod import MILLI, Qos
from closeknit.model.policy import Priority
from closeknit.model.workload import Placement, Sharing, Workload
from closeknit.placement.cpu_classes import unmet_class
from closeknit.placement.demand import Demand, hinted_cpus, leading_hints
from closeknit.placement.ledger import Ledger
from closeknit.placement.permissions import (
    denied_cpus,
    may_use_isolated,
    may_use_reserved,
    not_listed,
)
from closeknit.placement.policy import Policy
from closeknit.placement.pools import Pool
from closeknit.placement.ranking import SHORTCOMINGS, Option, Rank

_MOST_NAMED = 3


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED + 1
    return wording.listing(names if rest < 2 else [*names[: _MOST_NAMED - 1], f"{rest} more"])


def _devices(workload: Workload) -> str:
    return _some([hint.source for hint in leading_hints(workload)])


def why_pool(
    workload: Workload, chosen: Option, options: Sequence[Option], unfit: Mapping[Pool, str]
) -> Iterator[str]:
    losers = dict(unfit)
    for option in options:
        if option.pool is not chosen.pool and option.pool not in losers:
            fields = zip(Rank._fields, option.rank, chosen.rank, strict=True)
            losers[option.pool] = SHORTCOMINGS[next(name for name, a, b in fields if a != b)]
    losers.pop(chosen.pool, None)
    near = f", near {_devices(workload)}" if hinted_cpus(workload) & chosen.pool.cpus else ""
    yield f"Its pool is {chosen.pool.name}{near}."
    by_cause: dict[str, list[str]] = {}
    for pool, cause in losers.items():
        by_cause.setdefault(cause, []).append(pool.name)
    for cause, names in by_cause.items():
        yield f"Not {_some(names)}: {cause}."


def unmet_wishes(
    ledger: Ledger, workload: Workload, demand: Demand, placement: Placement
) -> Iterator[str]:
    """`ledger` does not hold the container yet."""
    policy, wishes, exclusive = ledger.policy, workload.wishes, placement.exclusive.bits
    shared = policy.pool_named[placement.pool].cpus & ledger.free & ~exclusive
    shared = shared if placement.sharing is Sharing.POOL else 0
    yield from ignored_wishes(policy, workload, bool(exclusive))
    yield from beyond_turbo_room(ledger, placement)
    if near := hinted_cpus(workload):
        if far := (exclusive | shared) & ~near:
            yield f"Its CPUs {CpuSet(far)} are not near {_devices(workload)}."
        if far := placement.mems.bits & policy.memory.with_cpus & ~policy.memory.near(near):
            yield f"Its memory nodes {NodeSet(far)} are not near {_devices(workload)}."
    if wishes.isolated_cpus and demand.isolated and exclusive & ~policy.isolated.bits:
        yield "It asks for isolated CPUs, and too few are free."
    preferred = policy.by_priority.get(demand.priority, [-1])[0]
    if demand.priority in (Priority.HIGH, Priority.LOW) and (other := exclusive & ~preferred):
        yield f"Its CPUs {CpuSet(other)} are not of {demand.priority} priority."
    if exclusive and (split := exclusive & policy.with_siblings(ledger.taken)):
        yield f"Its CPUs {CpuSet(split)} share a core with another container's: no core was idle."
    if (
        workload.qos is Qos.BURSTABLE
        and 0 < shared.bit_count() * MILLI < workload.resources.cpu_limit
    ):
        yield f"Its pool has {wording.count(shared.bit_count(), 'CPU')}, less than its limit."
    kinds = policy.memory.kinds_in(policy.memory.everything)
    if lacking := [kind for kind in wishes.memory_kinds or () if kind not in kinds]:
        yield f"This machine has no {wording.listing(sorted(lacking), 'or')} memory."


def beyond_turbo_room(ledger: Ledger, placement: Placement) -> Iterator[str]:
    turbo, name = ledger.policy.classes and ledger.policy.classes.turbo, placement.cpu_class
    if turbo and name and turbo.is_high(name):
        cpus = (placement.exclusive | placement.idle).bits
        for problem in turbo.overfull(ledger.high_cpus(name, cpus), touching=cpus):
            yield f"Its CPU class {name!r} is short of room. {problem}"
        if split := cpus & ~ledger.policy.whole_cores(cpus):
            yield f"Its CPU class {name!r} gives no priority on the split core {CpuSet(split)}."


def ignored_wishes(policy: Policy, workload: Workload, has_exclusive_cpus: bool) -> Iterator[str]:
    yield from denied_cpus(policy, workload)
    yield from unmet_class(policy, workload, has_exclusive_cpus)
    yield from workload.wishes.ignored
    name = workload.wishes.scheduling_class
    if name is not None and name not in policy.settings.scheduling_classes:
        yield f"There is no scheduling class {name!r}."


def why_not(ledger: Ledger, workload: Workload, demand: Demand) -> str:
    """No pool can serve."""
    policy, wishes = ledger.policy, workload.wishes
    asked = wording.count(demand.exclusive, "exclusive CPU")
    if demand.exclusive and wishes.isolation_required:
        if not may_use_isolated(policy, namespace := workload.namespace):
            return f"{not_listed('isolatedCPUs', namespace)}, and it requires isolated CPUs"
        free = (policy.isolated.bits & ~ledger.taken).bit_count()
        if free < demand.exclusive:
            needed = wording.count(demand.exclusive, "isolated CPU")
            return f"it requires {needed}, and {free} {'is' if free == 1 else 'are'} free"
    if not (demand.exclusive or ledger.free or may_use_reserved(policy, workload.namespace)):
        return f"no shared CPU is left, and {not_listed('reservedCPUs', workload.namespace)}"
    if demand.millicores:
        shared = f"{demand.millicores}m of shared CPU"
        asked = f"{asked} and {shared}" if demand.exclusive else shared
    if wishes.strict_hints and (near := hinted_cpus(workload)):
        return (
            f"it would fail strict hint: it needs {asked} and its memory near "
            f"{_devices(workload)}, where {(near & ledger.free).bit_count()} CPUs are free"
        )
    free, spare = ledger.free.bit_count(), max(ledger.spare(policy.root), 0)
    cores = ", and only idle cores count" if demand.full_cores else ""
    kept = f", of which those who share them need {free - spare}" if free > spare else ""
    return f"it needs {asked}, and the node has {wording.count(free, 'free CPU')}{kept}{cores}"
