"""CPUs that are held for a container which has its GPUs, until the runtime creates it.

A hold never makes a container fail, nor keeps one of its own pod from its devices. One that has
given way returns when there is room beside its GPUs again.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from closeknit.model.workload import NotPlacedError, Workload
from closeknit.placement import decide
from closeknit.placement.ledger import Ledger
from closeknit.placement.locality import is_local


def hold(ledger: Ledger, workload: Workload) -> Ledger:
    """Unchanged if it does not fit."""
    try:
        return decide.admit(ledger, workload)
    except NotPlacedError:
        return ledger


def renew(ledger: Ledger, holds: Iterable[Workload]) -> Ledger:
    for workload in holds:
        if ledger.earlier_instance(workload) is None:
            after = hold(ledger, workload)
            if after is not ledger and is_local(after, after.placed[workload.id]):
                ledger = after
    return ledger


def make_way(
    ledger: Ledger,
    holds: Sequence[Workload],
    workload: Workload,
    place: Callable[[Ledger], Ledger],
) -> Ledger:
    """Place a container that is here. Its own pod's holds give way first, then the newest."""
    standing = [one for one in reversed(holds) if one.id in ledger.placed]
    others = [one.id for one in standing if one.pod_uid != workload.pod_uid]
    own = [o.id for o in standing if o.pod_uid == workload.pod_uid and o.name != workload.name]
    try:
        after = place(ledger)
    except NotPlacedError as error:
        for count in range(0 if own else 1, len(others) + 1):
            with suppress(NotPlacedError):
                return renew(place(decide.release(ledger, own + others[:count])), holds)
        raise error from None
    # An init container has the same GPUs as those after it, and is gone before they come.
    if own and not is_local(after, after.placed[workload.id]):
        with suppress(NotPlacedError):
            lent = place(decide.release(ledger, own))
            if is_local(lent, lent.placed[workload.id]):
                return renew(lent, holds)
    return after
