"""Places whole pods from their manifests, as the daemon would when the runtime creates them."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from closeknit.model.idset import CpuSet, NodeSet
from closeknit.model.pod import Pod, Role
from closeknit.model.workload import NotPlacedError, Placed, Workload
from closeknit.placement import decide
from closeknit.placement.ledger import Ledger
from closeknit.placement.pinning import pinning_of


class ContainerPlan(Struct, frozen=True, kw_only=True):
    name: str
    pool: str
    cpus: CpuSet
    exclusive_cpus: CpuSet
    mems: NodeSet
    cpu_class: str | None
    gpus: tuple[str, ...] = ()
    env: dict[str, str]
    why: tuple[str, ...]
    unmet: tuple[str, ...]


class PodPlan(Struct, frozen=True, kw_only=True):
    name: str
    placed: bool
    error: str | None = None
    containers: tuple[ContainerPlan, ...] = ()


def plan_pods(
    ledger: Ledger, pods: Sequence[Pod], workloads_of: Callable[[Pod], Sequence[Workload]]
) -> tuple[Ledger, list[PodPlan]]:
    """Containers are shown as they end up, and init containers as they were when they ran."""
    outcomes: list[str | list[tuple[Ledger | None, str]]] = []
    for pod in pods:
        draft, ran = ledger, list[tuple[Ledger | None, str]]()
        try:
            for container, workload in zip(pod.containers, workloads_of(pod), strict=True):
                draft = decide.admit(draft, workload)
                ran.append((draft if container.role is Role.INIT else None, workload.id))
                if container.role is Role.INIT:
                    draft = decide.release(draft, [workload.id])
        except NotPlacedError as error:
            outcomes.append(f"closeknit cannot place {workload.title}: {error}.")
        else:
            ledger = draft
            outcomes.append(ran)
    return ledger, [
        PodPlan(name=pod.name, placed=False, error=outcome)
        if isinstance(outcome, str)
        else PodPlan(
            name=pod.name,
            placed=True,
            containers=tuple(
                describe(then or ledger, (then or ledger).placed[id_]) for then, id_ in outcome
            ),
        )
        for pod, outcome in zip(pods, outcomes, strict=True)
    ]


def describe(ledger: Ledger, placed: Placed) -> ContainerPlan:
    """What is not pinned is shown as the whole machine."""
    policy, placement, pinning = ledger.policy, placed.placement, pinning_of(ledger, placed)
    return ContainerPlan(
        name=placed.workload.name,
        pool=placement.pool,
        cpus=pinning.cpus or policy.machine.cpus,
        exclusive_cpus=placement.exclusive if pinning.cpus else CpuSet(),
        mems=pinning.mems or NodeSet(policy.memory.everything),
        cpu_class=placement.cpu_class,
        env={},
        why=placement.why + placement.unmet,
        unmet=placement.unmet,
    )
