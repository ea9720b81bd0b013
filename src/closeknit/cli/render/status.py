"""The agent's status, in words and as JSON."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from closeknit.admission.phrases import some_of
from closeknit.agent.monitoring.status_format import (
    AgentStatus,
    ClaimSummary,
    GpuStatus,
    InterruptStatus,
    Observation,
    ProblemStatus,
    Verification,
)
from closeknit.allocator.describe import PodPlan
from closeknit.allocator.gpu_shares import ShareHolder
from closeknit.allocator.observation import Location, Tally
from closeknit.cli.render.plain import RED, paragraph, sparse_table, styled
from closeknit.cli.render.plan import cpu_map, pod_document, pod_lines
from closeknit.model import wording
from closeknit.model.idset import CpuSet, IdSet
from closeknit.model.machine import Machine

_Verifications = Mapping[tuple[str, str], Verification]  # by pod and container


def status_lines(status: AgentStatus, machine: Machine) -> Iterator[str]:
    yield from paragraph(f"closeknit {status.version}", "")
    for part in status.parts:
        lines = paragraph(f"{part.name}: {part.state}")
        yield from lines if part.fine else (styled(line, RED) for line in lines)
    if status.gpus:
        yield from ("", *sparse_table([row for gpu in status.gpus for row in _gpu_rows(gpu)]))
    if status.claims:
        yield from ("", *sparse_table([row for one in status.claims for row in claim_rows(one)]))
    if status.interrupts:
        yield from ("", *sparse_table([*_interrupt_rows(status.interrupts)]))
    if status.observation:
        yield from _observation_lines(status.observation)
    verifications = _verifications(status)
    for pod in status.pods:
        yield from ("", *pod_lines(pod))
        for container in pod.containers:
            if found := verifications.get((pod.name, container.name)):
                whose = f"{container.name}: " if len(pod.containers) > 1 else ""
                yield from paragraph(whose + verified_text(found), "  Verified: ")
    if status.occupancy.reserved or status.occupancy.has_balloons:
        yield from ("", *cpu_map(machine, status.occupancy))


def _gpu_rows(gpu: GpuStatus) -> Iterator[dict[str, str]]:
    """Yield a row for each user. Only the first row describes the GPU."""
    used = "?" if gpu.shares_used is None else f"{gpu.shares_used:,}"
    row = {
        "GPU": gpu.card,
        "ADDRESS": gpu.pci_address or "",
        "RESOURCE": gpu.resource,
        "NUMA": "" if gpu.numa_node is None else str(gpu.numa_node),
        "UNHEALTHY": gpu.unhealthy or "",
        "SHARES": f"{used} of {gpu.shares:,}",
    }
    shares = {_holder_name(one): one.shares for one in gpu.holders or ()}
    # A container that uses a claim holds no share itself.
    users = dict.fromkeys((*shares, *gpu.users, *(f"claim {one}" for one in gpu.claims)))
    for name in users or [""]:
        count = shares.get(name, 0)
        yield row | {"USED BY": f"{name} ({count:,} shares)" if count > 1 else name}
        row = dict.fromkeys(row, "")


def _holder_name(holder: ShareHolder) -> str:
    if holder.claim:
        return f"claim {holder.claim}"
    return f"{holder.pod}/{holder.container}" if holder.pod else "a pod that is not yet known"


def _gpu_document(gpu: GpuStatus) -> dict[str, object]:
    holders = [
        {"pod": one.pod, "container": one.container, "claim": one.claim, "shares": one.shares}
        for one in gpu.holders or ()
    ]
    return {
        "card": gpu.card,
        "pci_address": gpu.pci_address,
        "resource": gpu.resource,
        "numa_node": gpu.numa_node,
        "shares": gpu.shares,
        "shares_used": gpu.shares_used,
        "holders": None if gpu.holders is None else holders,
        "unhealthy": gpu.unhealthy,
        "users": gpu.users,
        "claims": gpu.claims,
    }


def _interrupt_rows(interrupts: Iterable[InterruptStatus]) -> Iterator[dict[str, str]]:
    """One mask can move hundreds, so those that were moved alike share a row."""
    alike = defaultdict(list)
    for one in interrupts:
        alike[one.cpus, one.original_cpus, one.asked_by].append(one)
    for (cpus, original, asked_by), group in alike.items():
        handler, more = group[0].description.rpartition(" ")[2], len(group) - 1
        yield {
            "IRQ": str(IdSet.of(one.number for one in group)),
            "HANDLER": f"{handler} and {more:,} more" if handler and more else handler,
            "CPUS": str(cpus),
            "ORIGINAL": str(original),
            "ASKED BY": some_of(asked_by),
        }


def _interrupt_document(interrupt: InterruptStatus) -> dict[str, object]:
    return {
        "number": interrupt.number,
        "description": interrupt.description,
        "cpus": interrupt.cpus,
        "original_cpus": interrupt.original_cpus,
        "asked_by": interrupt.asked_by,
    }


def observed_sentence(tally: Tally) -> str:
    containers = wording.count(tally.with_gpus, "GPU container")
    return (
        f"Remote now: {tally.remote_now:,} of {containers}. "
        f"Remote if enforced: {tally.remote_if_enforced:,}. Would be refused: {tally.refused:,}."
    )


def _observation_lines(seen: Observation) -> Iterator[str]:
    def place(at: Location | None) -> str:
        if at is None:
            return "refused"
        return ", ".join(filter(None, (f"CPUs {at.cpus}", f"memory {at.mems}", at.locality)))

    def exclusive(at: Location | None, own: CpuSet) -> str:
        if not (at and own):
            return ""
        return f", exclusive only {own}" if at.cpus - own else ", exclusive"

    yield from ("", *paragraph(observed_sentence(seen.tally), "Observed: "))
    rows = [
        {
            "CONTAINER": f"{one.pod}/{one.name}",
            "GPUS": ",".join(one.gpus),
            "NOW": place(one.now),
            "IF ENFORCED": place(one.enforced) + exclusive(one.enforced, one.exclusive_cpus),
        }
        for one in seen.containers
    ]
    yield from sparse_table(rows) if rows else ()
    for one in (one for one in seen.containers if one.refusal):
        yield from paragraph(f"{one.pod}/{one.name}: {one.refusal}.", "  Would be refused: ")
    if count := sum(not one.is_from_kernel for one in seen.containers):
        whose = wording.count(count, "container")
        yield from paragraph(f"For {whose}, NOW is the runtime's word, and not the kernel's.")


def _observation_document(seen: Observation) -> dict[str, object]:
    def place(at: Location | None) -> dict[str, object] | None:
        return {"cpus": at.cpus, "mems": at.mems, "locality": at.locality} if at else None

    containers = [
        {
            "pod": one.pod,
            "name": one.name,
            "gpus": one.gpus,
            "now": place(one.now),
            "now_from": "kernel" if one.is_from_kernel else "runtime",
            "enforced": place(one.enforced),
            "exclusive_cpus": one.exclusive_cpus,
            "refusal": one.refusal,
        }
        for one in seen.containers
    ]
    return tally_document(seen.tally) | {"containers": containers}


def tally_document(tally: Tally) -> dict[str, object]:
    return {
        "gpu_containers": tally.with_gpus,
        "remote_now": tally.remote_now,
        "remote_if_enforced": tally.remote_if_enforced,
        "refused": tally.refused,
    }


def claim_rows(claim: ClaimSummary) -> Iterator[dict[str, str]]:
    devices = [(one.name, one.holds) for one in claim.devices] or [("", "nothing: refused")]
    for name, holds in devices:
        yield {"CLAIM": claim.name, "DEVICE": name, "HOLDS": holds, "PODS": some_of(claim.pods)}


def _verifications(status: AgentStatus) -> _Verifications:
    return {(one.pod, one.container): one for one in status.verifications}


def verified_text(found: Verification) -> str:
    if found.against is None:
        return "never."
    share = found.local_memory
    memory = "" if share is None else f" {int(share * 100)}% of its memory is local."
    if found.at is None:
        is_kernels = found.against == "kernel"
        return f"against the kernel.{memory}" if is_kernels else "only against the runtime."
    ago = f"{max(time.time() - found.at, 0):.0f} s ago"
    if found.against != "kernel":
        return f"not against the kernel. The runtime's record was right {ago}."
    return f"{ago}, against the kernel.{memory}"


def _pod_document(pod: PodPlan, verifications: _Verifications) -> dict[str, Any]:
    document: dict[str, Any] = pod_document(pod)
    for container in document["containers"]:
        found = verifications.get((pod.name, container["name"]))
        at = found.at if found else None
        container["verified_at"] = at and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))
        container["verified_against"] = found and found.against
        container["local_memory_ratio"] = found and found.local_memory
    return document


def status_document(status: AgentStatus) -> dict[str, object]:
    """Keys are promised, so each is spelt out here."""
    verifications = _verifications(status)
    return {
        "version": status.version,
        "parts": [{"name": p.name, "state": p.state, "fine": p.fine} for p in status.parts],
        "problems": [*map(problem_document, status.problems)],
        "gpus": [_gpu_document(gpu) for gpu in status.gpus],
        "claims": [*map(claim_document, status.claims)],
        "interrupts": status.interrupts and [*map(_interrupt_document, status.interrupts)],
        "observation": status.observation and _observation_document(status.observation),
        "pods": [_pod_document(pod, verifications) for pod in status.pods],
    }


def problem_document(problem: ProblemStatus) -> dict[str, object]:
    return {
        "kind": problem.kind,
        "severity": problem.severity,
        "part": problem.part,
        "pod": problem.pod,
        "container": problem.container,
        "cause": problem.cause,
        "fix": problem.fix,
    }


def claim_document(claim: ClaimSummary) -> dict[str, object]:
    return {
        "name": claim.name,
        "uid": claim.uid,
        "driver": claim.driver,
        "pods": claim.pods,
        "devices": [
            {"request": one.request, "name": one.name, "holds": one.holds} for one in claim.devices
        ],
        "refusal": claim.refusal,
    }
