"""What must follow from a change of the state, as a value. The agent applies it in one place."""

from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import TYPE_CHECKING

from msgspec import Struct

from closeknit.allocator.state import NodeState
from closeknit.gpu.fractions.allocation import DeviceAllocation
from closeknit.model.reason import Reason

if TYPE_CHECKING:
    from closeknit.cpupolicy.container import CpuAllocation

_Reasons = tuple[Reason, ...]


class PodWarning(Struct, frozen=True):
    """The warnings that one container has newly got."""

    pod: str  # namespace/name
    pod_uid: str
    container: str
    reasons: tuple[Reason, ...]


class Effects(Struct, frozen=True):
    """What differs between two states. Only real containers are listed, and no reservations."""

    old: NodeState
    new: NodeState
    placed: "Sequence[CpuAllocation]" = ()  # new or changed
    repinned: Sequence[str] = ()  # the IDs of the containers whose pinning may differ
    gone: Sequence[str] = ()  # includes the allocations that exited containers have given up
    allocated: Sequence[DeviceAllocation] = ()  # new, or with other devices
    warnings: Sequence[PodWarning] = ()
    resynced: bool = False  # then `placed` and `kept` list every container
    kept: "Sequence[CpuAllocation]" = ()  # for exited containers and balloons; new or changed

    @property
    def has_new_layout(self) -> bool:
        """Whether a running policy has got other settings, or another machine."""
        old, new = self.old, self.new
        return bool(old.policy and new.policy) and old.cpus.layout is not new.cpus.layout

    @property
    def has_new_classes(self) -> bool:
        """Whether the CPU classes, or the CPUs that are in them, may have changed."""
        old, new = self.old, self.new
        if not (old.policy and new.policy):
            return False
        return self.has_new_layout or old.cpus.class_cpus is not new.cpus.class_cpus

    @property
    def has_new_claims(self) -> bool:
        old, new = self.old, self.new
        return old.claims is not new.claims or old.refused_claims is not new.refused_claims

    @property
    def can_wait(self) -> bool:
        """Whether updates can wait for a reply, as nothing runs on a reservation's CPUs yet."""
        return bool(self.allocated)


def effects_of(
    old: NodeState, new: NodeState, remembered: "Mapping[str, CpuAllocation] | None" = None
) -> Effects:
    """Compare two states. For a resync, `remembered` holds what was known before it."""
    allocated, warnings = [], []
    for key, one in new.devices.items() if new.devices is not old.devices else ():
        before = old.devices.get(key)
        if one.has_owner and (before is None or before.ids != one.ids):
            allocated.append(one)
        if fresh := _fresh(one.warnings, before.warnings if before else ()):
            warnings.append(PodWarning(one.pod, key.pod_uid, key.container, fresh))
    if old.policy is None or new.policy is None or new.policy is old.policy:
        return Effects(old, new, allocated=allocated, warnings=warnings)

    now, then, resynced = new.cpus.placed, old.cpus.placed, remembered is not None
    is_same_layout = new.cpus.layout is old.cpus.layout and not resynced
    pools = new.cpus.pools_changed_since(old.cpus) if is_same_layout else None
    is_changed = repeat(True) if resynced else map(is_not, now.values(), map(then.get, now))
    differing = list(compress(now.values(), is_changed))
    repinned = placed = [one for one in differing if not one.container.is_reservation]
    if pools is None or pools:
        repinned = [
            one
            for id_, one in now.items()
            if (pools is None or one is not then.get(id_) or one.placement.pool in pools)
            and not one.container.is_reservation
        ]
    # Most changes remove nothing, and counting shows that sooner than comparing all IDs.
    have_all_stayed = len(now) - len(then) == sum(o.container.id not in then for o in differing)
    left = () if have_all_stayed else then.keys() - now.keys()
    gone = [id_ for id_ in left if _is_journaled(new, then[id_])]
    kept = [one for one in differing if one.container.is_reservation and _is_journaled(new, one)]
    for changed in (one for one in placed if one.placement.warnings):
        container, known = changed.container, (remembered or then).get(changed.container.id)
        told = known.placement.warnings if known else ()
        if fresh := _fresh(changed.placement.warnings, told, by_code=resynced):
            pod = f"{container.namespace}/{container.pod_name}"
            warnings.append(PodWarning(pod, container.pod_uid, container.name, fresh))
    ids = [one.container.id for one in repinned]
    return Effects(old, new, placed, ids, gone, allocated, warnings, resynced, kept)


def _is_journaled(node: NodeState, placed: "CpuAllocation") -> bool:
    """Until the runtime has said what runs, the journal knows the balloons better than we do."""
    return bool(placed.container.pod_id) or (placed.container.is_balloon and node.synchronized)


def _fresh(now: _Reasons, told: _Reasons, *, by_code: bool = False) -> _Reasons:
    """Compare sentences, since a warning from an old state file has no code.

    A resync goes `by_code` too: an upgrade may have reworded a warning that still holds.
    """
    if not now or now == told:
        return ()
    sentences, codes = set(map(str, told)), {one.code for one in told if by_code}
    return tuple(one for one in now if one.code not in codes and str(one) not in sentences)
