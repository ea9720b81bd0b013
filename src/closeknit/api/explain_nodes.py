"""Answers `explain` from what the nodes have published, with the scheduler's own models."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission.phrases import some_of
from closeknit.admission.totals import NodeTotals
from closeknit.admission.verdict import PodPrediction, Verdict
from closeknit.allocator.cpu_offer import offered_cpus
from closeknit.allocator.gpu_shares import held_devices, withheld_from
from closeknit.api.explain import Explanation, as_replicas, explain_pods, what_if
from closeknit.api.explain_running import Placed
from closeknit.api.remote import if_allowed, where_of
from closeknit.gpu.fractions.allocation import MEMORY, MILLICORES, TILES
from closeknit.gpu.fractions.constraints import not_followed
from closeknit.kube.client import Cluster
from closeknit.kube.pods import BoundPod, pods_on
from closeknit.model.devices import CPUS_RESOURCE
from closeknit.model.dra import ResourceClaim
from closeknit.model.errors import InputError
from closeknit.model.kubelet import KubeletNode
from closeknit.model.pod import Pod
from closeknit.report import reader
from closeknit.report.node import NodeReport, NodeUsage, names_in, with_tokens, with_unhealthy
from closeknit.report.node_report import SETUP, USAGE, decode_setup, decode_usage, encode_setup
from closeknit.scheduler.advice import Trial, with_agents_verdict
from closeknit.scheduler.arrival import state_of
from closeknit.scheduler.cache import NodeCache
from closeknit.scheduler.fit import NO_STATE, Fit, NoRoomError
from closeknit.scheduler.node_class import NodeClass

_NOW = 0.0  # nothing waits or expires within one command
_WITHOUT_CLAIMS = "What its claims get is not known, so the agent's verdict leaves them out."


class Published(Struct, frozen=True):
    """What the API server has of one node."""

    texts: Mapping[str, str]  # the annotations of its NodeResourceTopology
    pods: Sequence[BoundPod] | None = None  # None if they were not listed

    @property
    def has_report(self) -> bool:
        return self.texts.keys() >= {SETUP, USAGE}


class NodeAnswer(Struct, frozen=True):
    node: str
    verdict: Verdict | None  # None if the node's state is unknown
    why: str = ""


class Survey(Struct, frozen=True):
    """One pod, tried alone on every node."""

    pod: str
    answers: Sequence[NodeAnswer]
    claims: PodPrediction | None = None  # of its claims alone, if it has any
    running: tuple[str, Placed] | None = None  # its node and what it has, if it runs already

    @property
    def verdict(self) -> Verdict:
        seen = {answer.verdict for answer in self.answers}
        if Verdict.ADMITTED in seen:
            return Verdict.ADMITTED
        return Verdict.REFUSED if seen == {Verdict.REFUSED} else Verdict.UNDECIDED


async def fetch_reports(cluster: Cluster, node: str | None) -> dict[str, Published]:
    """Return one node's report with its pods, or every node's report without pods."""
    if node is None:
        found = await reader.annotations_of_all(cluster)
        return {name: Published(texts) for name, texts in found.items()}
    texts, pods = await asyncio.gather(
        reader.annotations_of(cluster, node), if_allowed(pods_on(cluster, node), [])
    )
    return {node: Published(texts, pods)}


def survey(reports: Mapping[str, Published], pods: Sequence[Pod]) -> list[Survey]:
    cache, unknown, names = NodeCache(time.time_ns), {}, sorted(reports)
    totals: dict[str, NodeTotals] = {}
    for name, published in reports.items():
        if not published.has_report:
            unknown[name] = NO_STATE.reason
            continue
        try:
            usage = decode_usage(published.texts[USAGE], where_of(name))
            _load(cache, name, published.texts, usage)
            for one in published.pods or ():
                cache.put_pod(name, one.pod, _NOW, key=one.key, bound_at=one.bound_at)
            if (node := cache.node(name)) and node.report:
                totals[name] = _totals_of(node.report.node_class, usage)
        except InputError as error:
            unknown[name] = f"its report {error.problem}"
    surveys = []
    for pod in pods:
        fits = _fit(cache, replace(pod, uid=pod.uid or "explain"), names)
        fits = {name: _within(totals.get(name), pod, fit) for name, fit in fits.items()}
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
    published: Published,
    pods: Sequence[Pod],
    *,
    replicas: int | None,
    changes: Mapping[str, object],
    notes: list[str],
    claims: Sequence[Sequence[ResourceClaim]] = (),
) -> Explanation | None:
    """Return None for a node that has published no report.

    `claims` has each pod's claims as kube-scheduler would allocate them, or none if that is
    unknown: one for each of `pod.claims`, and then any that stands for extended resources.
    """
    if not published.has_report:
        return None
    texts, where = published.texts, where_of(name)
    report = NodeReport(decode_setup(texts[SETUP], where), decode_usage(texts[USAGE], where))
    setup, own = report.setup, () if replicas else {pod.uid for pod in pods}
    unreported = [pod for pod in _unreported(name, published, notes) if pod.uid not in own]
    ahead = [
        replace(pod, name=pod.title)
        for pod in unreported
        if pod.uid not in report.usage.assignments.pods
    ]
    if unreported:
        names = some_of(pod.title for pod in unreported)
        notes.append(f"Bound to {name} but not yet reported, and counted first: {names}.")
    kubelet = what_if(_kubelet_of(report, where), changes, notes)
    agents_own = (MILLICORES, MEMORY, TILES) if setup.gpu and setup.gpu.fractions else ()
    result = explain_pods(kubelet, [pod.without(agents_own) for pod in pods], replicas, ahead)
    notes += map(str, setup.gpu_labels.reasons())
    for pod in pods if setup.gpu else ():
        unfollowed = not_followed(pod, reads_pods=bool(agents_own or setup.cpu_policy))
        notes += [f"{pod.name}: {reason}" for reason in unfollowed]
    if not (setup.cpu_policy or (setup.gpu and setup.gpu.fractions) or setup.dra_drivers):
        return result
    cache, changed = (
        NodeCache(time.time_ns),
        encode_setup(replace(setup, kubelet=kubelet.settings)),
    )
    _load(cache, name, {**texts, SETUP: changed}, report.usage)
    for at, pod in enumerate(unreported):
        cache.put_pod(name, pod, _NOW, bound_at=at)
    names_by_uid = names_in(report.usage) | {pod.uid: pod.name for pod in ahead}
    each, predictions = replicas or 1, list[PodPrediction]()
    for at, prediction in enumerate(result.pods):
        pod = pods[at // each]
        uid = pod.uid if pod.uid and not replicas else f"explain-{at}"
        pod = replace(pod, name=prediction.name, uid=uid)
        allocated = claims[at] if claims and not replicas else ()
        pod = _with_claims(cache, pod, allocated)
        fit = _fit(cache, pod, [name])[name]
        if (node := cache.node(name)) and node.report:
            trial = Trial(
                node.report.node_class, node.state(node.report), cache.claims.essential(pod)
            )
            is_repeat = bool(replicas and at % each and predictions[-1].verdict is Verdict.REFUSED)
            prediction = (
                replace(predictions[-1], name=prediction.name)
                if is_repeat
                else with_agents_verdict(prediction, fit, trial, names_by_uid)
            )
        names_by_uid[uid] = prediction.name
        is_partial = pod.claims and not allocated and (setup.cpu_policy or setup.dra_drivers)
        if is_partial and _WITHOUT_CLAIMS not in prediction.warnings:
            prediction = replace(prediction, warnings=(*prediction.warnings, _WITHOUT_CLAIMS))
        predictions.append(prediction)
        with suppress(NoRoomError):
            cache.reserve(pod, name, _NOW)
    groups = as_replicas(pods, predictions) if replicas else None
    return Explanation(result.node, predictions, groups)


def _with_claims(cache: NodeCache, pod: Pod, allocated: Sequence[ResourceClaim]) -> Pod:
    """Give the pod's claims their names, and put those that are allocated into the cache."""
    names = [one.claim or f"{pod.uid}-{one.name}" for one in pod.claims] + [f"{pod.uid}-extended"]
    for claim, name in zip(allocated, names, strict=False):
        uid = claim.metadata.uid if name == claim.metadata.name else ""
        metadata = replace(claim.metadata, name=name, uid=uid or f"{pod.namespace}_{name}")
        cache.put_claim(replace(claim, metadata=metadata))
    entries = [replace(one, claim=name) for one, name in zip(pod.claims, names, strict=False)]
    extended = names[-1] if len(allocated) > len(entries) else ""
    pod = replace(pod, claims=tuple(entries), extended_claim=extended)
    bearing = {one.name for one in cache.claims.essential(pod).claims}
    return replace(pod, claims=tuple(one for one in entries if one.name in bearing))


def _fit(cache: NodeCache, pod: Pod, names: Sequence[str]) -> dict[str, Fit]:
    """The extender relies on kube-scheduler to check that a node offers a resource at all."""
    fits = cache.fits(pod, names, _NOW)
    asked = {name for one in pod.containers for name, count in one.limits.items() if count}
    for name, fit in fits.items():
        report = node.report if (node := cache.node(name)) else None
        left = asked & report.node_class.left_to_claims if report else ()
        if left and fit.verdict is not Verdict.REFUSED:
            why = f"no device plugin here offers {min(left)}, so only a DeviceClass could serve it"
            fits[name] = Fit(Verdict.UNDECIDED, why)
    return fits


def _totals_of(node_class: NodeClass, usage: NodeUsage) -> NodeTotals:
    held = usage.assignments
    account = held.node_memory or node_class.unused_memory  # the class's own sizes are rounded
    return NodeTotals(
        replace(node_class.kubelet.node, assignments=replace(held, node_memory=account))
    )


def _within(totals: NodeTotals | None, pod: Pod, fit: Fit) -> Fit:
    """Refuse a pod that is too large for the whole node, which the extender does not check."""
    short = totals.shortage(pod) if totals and fit.verdict is not Verdict.REFUSED else None
    return Fit(Verdict.REFUSED, f"{short.reason}: {short.why}") if short else fit


def _kubelet_of(report: NodeReport, where: str) -> KubeletNode:
    """Return the node's kubelet, with the tokens and GPUs as the agent lists them for it."""
    setup, usage = report.setup, report.usage
    if CPUS_RESOURCE in setup.devices or usage.claims:
        node = state_of(NodeClass(setup, where), usage).node
        held = held_devices(usage.assignments)
        if CPUS_RESOURCE in setup.devices:
            setup = with_tokens(setup, offered_cpus(node, held.get(CPUS_RESOURCE, ())))
        setup = with_unhealthy(setup, withheld_from(usage.assignments, node))
    return NodeReport(setup, usage).kubelet_node


def _unreported(name: str, published: Published, notes: list[str]) -> list[Pod]:
    """Return the bound pods that the report lacks. Raise InputError if it is not valid."""
    cache = NodeCache(time.time_ns)
    cache.set_report(name, published.texts[SETUP], published.texts[USAGE])
    if published.pods is None:
        notes.append("You may not list pods, so those that are not yet reported are not counted.")
    for one in published.pods or ():
        cache.put_pod(name, one.pod, _NOW, key=one.key, bound_at=one.bound_at)
    if (node := cache.node(name)) and node.awaits_claims:
        notes.append("A pod is starting with claims, which count only once they are prepared.")
    return cache.unreported(name)


def _load(cache: NodeCache, name: str, texts: Mapping[str, str], usage: NodeUsage) -> None:
    """Add the report's pods too, since the cache takes an unknown pod for a deleted one."""
    cache.set_report(name, texts[SETUP], texts[USAGE])
    uids = {one.container.pod_uid for one in usage.placed if not one.container.is_holder}
    uids.update(usage.assignments.pods, (one.key.pod_uid for one in usage.allocations))
    for uid in uids.union(*(claim.pod_uids for claim in usage.claims)):
        cache.put_pod(name, Pod(name=uid, uid=uid, containers=()), _NOW)
