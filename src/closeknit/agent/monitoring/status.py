"""Gathers the agent's status from the store and its parts."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import convert
from msgspec.structs import replace

from closeknit.agent.monitoring.status_format import (
    AgentStatus,
    GpuStatus,
    PartStatus,
    ProblemStatus,
    Verification,
)
from closeknit.agent.monitoring.status_pods import with_pods
from closeknit.agent.parts import Parts
from closeknit.agent.problems import Problem, Severity
from closeknit.gpu.settings import pool_of
from closeknit.model import wording

if TYPE_CHECKING:
    from closeknit.agent.cpu.irq_tuner import IrqTuner
    from closeknit.report.overview_wire import Health

_MOST_REPORTED = 50  # problems


def gather(
    version: str, parts: Parts, more: Iterable[PartStatus], local_memory: Mapping[str, float]
) -> AgentStatus:
    status = _without_pods(version, parts, more, list(parts.problems()), local_memory)
    irqs = _irq_tuner(parts)
    return with_pods(replace(status, interrupts=tuple(irqs.moved() if irqs else ())), parts.node)


def _irq_tuner(parts: Parts) -> "IrqTuner | None":
    return parts.cpu.applier.tuner.irqs if parts.cpu else None


def health_of(version: str, parts: Parts, more: Iterable[PartStatus]) -> "Health":
    """Return the status for the node's report. It has no times, so it seldom changes."""
    from closeknit.report.overview_wire import Health  # only an agent that reports needs it

    worst_first = sorted(parts.problems(), key=lambda one: -list(Severity).index(one.severity))
    status = _without_pods(version, parts, more, worst_first[:_MOST_REPORTED], {})
    if seen := status.observation:  # most containers only share, and would fill the report
        notable = (one for one in seen.containers if one.gpus or one.exclusive_cpus or one.refusal)
        status = replace(status, observation=replace(seen, containers=tuple(notable)))
    against = {f"{one.pod}/{one.container}": one.against for one in status.verifications}
    usual = next((one for one, _ in Counter(against.values()).most_common(1)), None)
    return replace(
        convert(status, Health, from_attributes=True),
        verified_against=usual,
        verified_otherwise={name: one for name, one in against.items() if one != usual},
    )


def _without_pods(
    version: str,
    parts: Parts,
    more: Iterable[PartStatus],
    problems: Sequence[Problem],
    local_memory: Mapping[str, float],
) -> AgentStatus:
    return AgentStatus(
        version=version,
        parts=(*_parts(parts, problems), *more),
        problems=tuple(map(_problem, problems)),
        gpus=tuple(_gpus(parts)),
        claims=tuple(one for driver in parts.drivers for one in driver.summaries()),
        observation=parts.observer.observation() if parts.observer else None,
        verifications=tuple(_verifications(parts, local_memory)),
    )


def _parts(parts: Parts, problems: Sequence[Problem]) -> Iterator[PartStatus]:
    """Yield a line for each part and each problem. A part's own error replaces its usual line."""
    offered = f"offers {wording.count(len(parts.node.inventory.gpus), 'GPU')}"
    if parts.gpu and parts.gpu.is_retired:
        offered = "leaves the GPUs to claims"
    without_policy = "only observes, and changes nothing" if parts.observer else "is off"
    usual = {
        "GPU plugin": offered if parts.gpu else "is off",
        "CPU policy": "is connected to the runtime" if parts.cpu else without_policy,
        "Cluster": None if parts.link else "is not configured",
    }
    usual |= {driver.title: driver.state() for driver in parts.drivers}
    if irqs := _irq_tuner(parts):
        usual[irqs.title] = irqs.state()
    for name in usual | dict.fromkeys(one.part for one in problems):
        own = [one for one in problems if one.part == name]
        is_down = any(one.severity is Severity.ERROR and not one.subject for one in own)
        if (state := usual.get(name)) and not is_down:
            yield PartStatus(name, state, fine=True)
        for one in own:
            yield PartStatus(name, one.text, fine=one.severity is Severity.NOTICE)


def _problem(problem: Problem) -> ProblemStatus:
    subject = problem.subject
    return ProblemStatus(
        kind=problem.kind,
        severity=problem.severity.value,
        part=problem.part,
        pod=subject.pod if subject else None,
        container=subject.container or None if subject else None,
        cause=str(problem.reason),
        fix=problem.fix or None,
    )


def _verifications(parts: Parts, local_memory: Mapping[str, float]) -> Iterator[Verification]:
    if parts.cpu is None:
        return
    boot = time.time() - time.monotonic()
    for container_id, placed in parts.node.cpus.placed.items():
        if not (container := placed.container).is_reservation:
            history = parts.cpu.verifier.history_of(container_id)
            yield Verification(
                pod=f"{container.namespace}/{container.pod_name}",
                container=container.name,
                at=None if history.verified_at is None else boot + history.verified_at,
                against=history.verified_against,
                local_memory=local_memory.get(container_id),
            )


def _gpus(parts: Parts) -> Iterator[GpuStatus]:
    inventory, health = parts.node.inventory, parts.gpu.health if parts.gpu else None
    for card, gpu in inventory.by_card.items():
        pool = pool_of(gpu, inventory.settings)
        label = inventory.labels.disabled.get(card)
        fault = health.unhealthy.get(gpu.key) if health else None
        yield GpuStatus(
            card=card,
            pci_address=gpu.address,
            resource=pool.name,
            numa_node=gpu.numa_node,
            shares=pool.shares,
            unhealthy=fault or (label and "disabled by a label"),
            claims=tuple(
                claim.title
                for claim in parts.node.claims.values()
                if any(one.share.gpu == gpu.key for one in claim.booked_gpus)
            ),
        )
