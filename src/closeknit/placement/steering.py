"""Narrows the pick of CPUs wish by wish: devices, the CPUs it has, its class, its priority."""

from closeknit.model.wishes import HintKind
from closeknit.model.workload import Workload
from closeknit.placement.demand import Demand, hinted_cpus, leading_hints
from closeknit.placement.ledger import Ledger
from closeknit.placement.picking import Picker

_ANY = -1


def steer(ledger: Ledger, picker: Picker, workload: Workload, demand: Demand, had: int) -> bool:
    """Make the picker take the exclusive CPUs, and say whether it found them all."""
    policy, near = ledger.policy, hinted_cpus(workload)

    def take(count: int, among: int) -> int:
        """What a wish cannot hold in full, it still gives all that it has."""
        count = picker.take(count, among & had) if had else count
        for cpus in ledger.class_alternatives(
            demand.cpu_class, count, picker.left & among, picker.picked
        ):
            if picker.capacity(cpus) >= count:
                among &= cpus
                break
        for cpus in policy.by_priority.get(demand.priority, ()):
            if picker.capacity(among & cpus) >= count:
                count = picker.take(count, among & cpus)
        for cpus in (*policy.by_priority.get(demand.priority, ()), _ANY):
            count = picker.take(count, among & cpus) if count else 0
        return count

    missing = demand.exclusive
    for share, cpus in _shares_by_hint(workload, missing):
        missing -= share - take(share, cpus)
    if near:
        missing = take(missing, near)
    if near and workload.wishes.strict_hints:
        return not missing
    for cpus in () if had else reversed(demand.keep_off):
        if picker.capacity(~cpus) >= missing:
            missing = take(missing, ~cpus)
    return not take(missing, _ANY)


def _shares_by_hint(workload: Workload, count: int) -> list[tuple[int, int]]:
    """`pick-resources-by-hints`: even shares near each device, or else one CPU near each."""
    reported = [hint for hint in workload.hints if hint.kind is HintKind.POD_RESOURCE]
    hints = reported or leading_hints(workload)
    if not workload.wishes.pick_by_hints or not 0 < len(hints) <= count:
        return []
    share = 1 if count % len(hints) else count // len(hints)
    return [(share, hint.cpus.bits) for hint in hints]
