"""All that the models know of one node."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from closeknit.admission.release import without_pods
from closeknit.model.gpu_claim import Claim
from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import Assignments, Owner
from closeknit.placement import decide
from closeknit.placement.ledger import Ledger
from closeknit.scheduling.kind import Kind
from closeknit.scheduling.report import NodeUsage

_EVERYONE = Owner("", "")


class State(Struct, frozen=True):
    assignments: Sequence[Assignments]  # each that the kubelet may be in; none if it is not known
    ledger: Ledger | None = None
    claims: tuple[Claim, ...] = ()


def state_of(kind: Kind, usage: NodeUsage, gone: Collection[str] = ()) -> State:
    ledger = None
    if kind.policy:
        ledger = Ledger(kind.policy)
        for placed in usage.placed:
            ledger.add(placed)
        ended = [one.workload.id for one in usage.placed if one.workload.pod_uid in gone]
        ledger = decide.release(ledger, ended)
    claims = tuple(claim for claim in usage.claims if claim.key.pod_uid not in gone)
    return State([without_pods(usage.assignments, gone)], ledger, claims)


def held_devices(assignments: Assignments) -> Mapping[str, frozenset[str]]:
    held: dict[str, frozenset[str]] = {}
    for resources in assignments.devices.values():
        for resource, ids in resources.items():
            held[resource] = ids.union(held.get(resource, ()))
    return held


def anonymous(assignments: Assignments) -> Assignments:
    """The same to any new pod, and small: it does not say who has what."""
    return Assignments(
        devices={_EVERYONE: held_devices(assignments)},
        cpus={_EVERYONE: CpuSet.union(assignments.cpus.values())},
        node_memory=assignments.node_memory,
    )
