"""A node's placements, as `plan` and `status` show them."""

from collections.abc import Iterable

from msgspec import Struct, field

from closeknit.model.gpu_claim import Claim
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.occupancy import Occupancy, Occupant
from closeknit.model.workload import Placed
from closeknit.placement.ledger import Ledger
from closeknit.placement.pinning import pinning_of, shared_cpus


class ContainerPlan(Struct, frozen=True, kw_only=True):
    name: str
    pool: str = ""
    cpus: CpuSet = EMPTY
    exclusive_cpus: CpuSet = EMPTY
    mems: NodeSet = EMPTY
    cpu_class: str | None = None
    gpus: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    why: tuple[str, ...] = ()  # ends with `unmet`
    unmet: tuple[str, ...] = ()


class PodPlan(Struct, frozen=True, kw_only=True):
    name: str
    placed: bool
    error: str | None = None
    containers: tuple[ContainerPlan, ...] = ()


def describe(ledger: Ledger, placed: Placed, claims: Iterable[Claim] = ()) -> ContainerPlan:
    """What is not pinned is shown as the whole machine."""
    policy, workload, placement = ledger.policy, placed.workload, placed.placement
    pinning = pinning_of(ledger, placed)
    own = [claim for claim in claims if claim.key[:2] == (workload.pod_uid, workload.name)]
    unmet = (*(note for claim in own for note in claim.unmet), *placement.unmet)
    return ContainerPlan(
        name=workload.name,
        pool=placement.pool,
        cpus=pinning.cpus or policy.machine.cpus,
        exclusive_cpus=placement.exclusive if pinning.cpus else EMPTY,
        mems=pinning.mems or NodeSet(policy.memory.everything),
        cpu_class=placement.cpu_class,
        gpus=workload.gpus,
        why=(*(note for claim in own for note in claim.why), *placement.why, *unmet),
        unmet=unmet,
    )


def occupancy_of(ledger: Ledger) -> Occupancy:
    policy = ledger.policy
    occupants = tuple(
        Occupant(
            name=f"{placed.workload.pod_name}/{placed.workload.name}",
            exclusive_cpus=placed.placement.exclusive,
            shared_cpus=shared_cpus(ledger, placed),
            gpus=placed.workload.gpus,
        )
        for placed in ledger.placed.values()
    )
    if not policy.settings.pin_cpu:
        return Occupancy(
            occupants=tuple(Occupant(name=one.name, gpus=one.gpus) for one in occupants)
        )
    return Occupancy(
        occupants=occupants,
        reserved=policy.reserved,
        free_isolated=policy.isolated - CpuSet(ledger.taken),
        idle=CpuSet.union(placed.placement.idle for placed in ledger.placed.values()),
        unavailable=policy.machine.cpus - policy.allowed,
    )
