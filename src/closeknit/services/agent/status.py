"""Gathers the agent's status from its parts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from closeknit.formats.reports.agent_status import AgentStatus, GpuStatus, PartStatus
from closeknit.gpu.pools import pool_of
from closeknit.gpu.shares import card_of
from closeknit.model.gpu_claim import Claim
from closeknit.model.occupancy import Occupancy, Occupant
from closeknit.model.pod import Role
from closeknit.placement.report import ContainerPlan, PodPlan, describe, occupancy_of
from closeknit.services.cpu_policy.service import CpuPolicy
from closeknit.services.gpu.plugin import GpuPlugin

_WAITING = "Its CPUs are held until the runtime creates it."


def gather(
    version: str, parts: Sequence[PartStatus], gpu: GpuPlugin | None, cpu: CpuPolicy | None
) -> AgentStatus:
    claims = list(gpu.broker.books.claims.values()) if gpu and gpu.broker else []
    by_pod: dict[str, list[ContainerPlan]] = defaultdict(list)
    if cpu:
        ledger = cpu.books.ledger
        occupancy = occupancy_of(ledger)
        for placed in ledger.placed.values():
            one, workload = describe(ledger, placed, claims), placed.workload
            one = replace(one, why=(_WAITING, *one.why)) if workload.is_hold else one
            by_pod[f"{workload.namespace}/{workload.pod_name}"].append(one)
    for claim in _unplaced(claims, cpu):
        by_pod[claim.pod].append(_gpus_only(claim))
    if not cpu:
        occupants = (
            Occupant(name=f"{pod}/{c.name}", gpus=c.gpus) for pod in by_pod for c in by_pod[pod]
        )
        occupancy = Occupancy(occupants=tuple(occupants))
    pods = tuple(
        PodPlan(name=name, placed=True, containers=tuple(by_pod[name])) for name in sorted(by_pod)
    )
    gpus = tuple(_gpus(gpu, pods)) if gpu else ()
    return AgentStatus(
        version=version, parts=tuple(parts), gpus=gpus, pods=pods, occupancy=occupancy
    )


def _unplaced(claims: Sequence[Claim], cpu: CpuPolicy | None) -> Iterator[Claim]:
    """A container keeps its GPUs while it waits to restart, or the runtime is away."""
    placed = cpu.books.ledger.placed.values() if cpu else ()
    shown = {(one.workload.pod_uid, one.workload.name) for one in placed}
    for claim in claims:
        if claim.key[:2] not in shown and not (cpu and claim.role is Role.INIT):
            yield claim


def _gpus_only(claim: Claim) -> ContainerPlan:
    cards = tuple(dict.fromkeys(map(card_of, claim.ids)))
    return ContainerPlan(
        name=claim.key.container, gpus=cards, why=claim.why + claim.unmet, unmet=claim.unmet
    )


def _gpus(plugin: GpuPlugin, pods: Sequence[PodPlan]) -> Iterator[GpuStatus]:
    stock = plugin.scanner.stock
    for card, gpu in stock.by_card.items():
        pool = pool_of(gpu, stock.settings)
        yield GpuStatus(
            card=card,
            pci_address=gpu.address,
            resource=pool.name,
            numa_node=gpu.numa_node,
            shares=pool.shares,
            unhealthy=plugin.health.unhealthy.get(gpu.key) if plugin.health else None,
            users=tuple(f"{p.name}/{c.name}" for p in pods for c in p.containers if card in c.gpus),
        )
