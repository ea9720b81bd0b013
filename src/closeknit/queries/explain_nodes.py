"""Answers `explain` from what the nodes have published, with the scheduler's own models."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission.verdict import PodPrediction, Verdict
from closeknit.cluster import topology_reader
from closeknit.cluster.client import Cluster
from closeknit.formats.reports.node_report import (
    SETUP,
    USAGE,
    decode_setup,
    decode_usage,
    encode_setup,
)
from closeknit.model.errors import InputError
from closeknit.model.pod import Pod
from closeknit.queries.explain import Explanation, Replicas, explain_pods, what_if
from closeknit.scheduling.fit import NO_STATE, Fit, NoRoomError
from closeknit.scheduling.fleet import Fleet
from closeknit.scheduling.report import NodeReport, NodeUsage
from closeknit.services.scheduler.fleet import new_fleet

_NOW = 0.0  # nothing waits or expires within one command
_USUAL_KUBECONFIG = "~/.kube/config"


class NodeAnswer(Struct, frozen=True):
    node: str
    verdict: Verdict | None  # None if the node's state is unknown
    why: str = ""


class Survey(Struct, frozen=True):
    """One pod, tried alone on every node."""

    pod: str
    answers: Sequence[NodeAnswer]

    @property
    def verdict(self) -> Verdict:
        seen = {answer.verdict for answer in self.answers}
        if Verdict.ADMITTED in seen:
            return Verdict.ADMITTED
        return Verdict.REFUSED if seen == {Verdict.REFUSED} else Verdict.UNDECIDED


def fetch_reports(kubeconfig: str | None, node: str | None) -> dict[str, Mapping[str, str]]:
    """Return the annotations by node: of that one, or of all."""
    if not (kubeconfig or os.environ.get("KUBECONFIG")):
        usual = Path(_USUAL_KUBECONFIG).expanduser()
        kubeconfig = str(usual) if usual.exists() else None

    async def fetch() -> dict[str, Mapping[str, str]]:
        cluster = Cluster.connect(kubeconfig)
        try:
            if node is None:
                return await topology_reader.annotations_of_all(cluster)
            return {node: await topology_reader.annotations_of(cluster, node)}
        finally:
            await cluster.close()

    return asyncio.run(fetch())


def survey(reports: Mapping[str, Mapping[str, str]], pods: Sequence[Pod]) -> list[Survey]:
    fleet, unknown, names = new_fleet(), {}, sorted(reports)
    for name, texts in reports.items():
        if not texts.keys() >= {SETUP, USAGE}:
            unknown[name] = NO_STATE.reason
            continue
        try:
            usage = decode_usage(texts[USAGE], f"The report of node {name}")
            _load(fleet, name, texts, usage)
        except InputError as error:
            unknown[name] = f"its report {error.problem}"
    surveys = []
    for pod in pods:
        fits = fleet.fits(replace(pod, uid=pod.uid or "explain"), names, _NOW)
        answers = [
            NodeAnswer(name, None, unknown[name])
            if name in unknown
            else NodeAnswer(name, fits[name].verdict, fits[name].reason)
            for name in names
        ]
        surveys.append(Survey(pod.name, answers))
    return surveys


def explain_on_node(
    name: str,
    texts: Mapping[str, str],
    pods: Sequence[Pod],
    *,
    replicas: int | None,
    changes: Mapping[str, object],
    notes: list[str],
) -> Explanation | None:
    """Return None for a node that has published no report."""
    if not texts.keys() >= {SETUP, USAGE}:
        return None
    where = f"The report of node {name}"
    report = NodeReport(decode_setup(texts[SETUP], where), decode_usage(texts[USAGE], where))
    setup = report.setup
    result = explain_pods(what_if(report.kubelet_node, changes, notes), pods, replicas)
    if not (setup.cpu_policy or (setup.gpu and setup.gpu.fractions)):
        return result
    fleet, changed = new_fleet(), encode_setup(replace(setup, kubelet=result.node.settings))
    _load(fleet, name, {**texts, SETUP: changed}, report.usage)
    each, predictions = replicas or 1, []
    for at, said in enumerate(result.pods):
        pod = pods[at // each]
        uid = pod.uid if pod.uid and not replicas else f"explain-{at}"
        pod = replace(pod, name=said.name, uid=uid)
        predictions.append(_joined(said, fleet.fits(pod, [name], _NOW)[name], report))
        with suppress(NoRoomError):
            fleet.reserve(pod, name, _NOW)
    groups = [
        Replicas(group.name, predictions[at * each : (at + 1) * each])
        for at, group in enumerate(result.replicas or ())
    ]
    return Explanation(result.node, predictions, groups or None)


def _load(fleet: Fleet, name: str, texts: Mapping[str, str], usage: NodeUsage) -> None:
    """The fleet takes a pod that it was not told of for a deleted one."""
    fleet.set_report(name, texts[SETUP], texts[USAGE], _NOW)
    placed = (one.workload.pod_uid for one in usage.placed)
    for uid in {*usage.assignments.pods, *placed, *(one.key.pod_uid for one in usage.claims)}:
        fleet.put_pod(name, Pod(name=uid, uid=uid, containers=()), _NOW)


def _joined(said: PodPrediction, fit: Fit, report: NodeReport) -> PodPrediction:
    """The kubelet's account stands, unless the agent decides otherwise or gives out the CPUs."""
    has_policy = report.setup.cpu_policy is not None
    if said.verdict is fit.verdict and not (has_policy and fit.verdict is Verdict.ADMITTED):
        return said
    why = fit.reason or "the kubelet admits it, and the agent has room for it"
    return PodPrediction(
        name=said.name,
        verdict=fit.verdict,
        message=fit.reason or None,
        why=(f"{why[0].upper()}{why[1:].rstrip('.')}.",),
        warnings=said.warnings,
    )
