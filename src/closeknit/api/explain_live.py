"""Explains the pods and workloads that a user names: why they wait or fail, or what they have."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission.totals import OUT_OF
from closeknit.admission.verdict import PodPrediction, Verdict, worst
from closeknit.api import remote
from closeknit.api.explain import explain_pods
from closeknit.api.explain_cluster import read_dra_view
from closeknit.api.explain_nodes import Published, explain_on_node
from closeknit.api.explain_pending import (
    Candidate,
    NodeGroup,
    Nodes,
    barring,
    joined,
    lacking,
    node_groups,
    worth_counting,
)
from closeknit.api.explain_running import Placed, placement_of
from closeknit.api.explain_sources import Sources, Unseen
from closeknit.api.pod_files import limit_pods, require_pods
from closeknit.kube.client import Cluster
from closeknit.kube.live_pods import LivePod, Statement, warnings_about
from closeknit.kube.workloads import Workload, WorkloadLookup
from closeknit.model import dra, wording
from closeknit.model.errors import InputError
from closeknit.model.kinds import POD, ClusterChoice, Target
from closeknit.model.pod import Pod
from closeknit.model.pod_rules import PodRules
from closeknit.parse.manifests import Manifests, decode_manifests
from closeknit.scheduler.advice import NOT_CREATED
from closeknit.scheduler.filters import Obstacle
from closeknit.structured.release import StatedRelease

_IMAGE = "Its image cannot be pulled.", "Check the image's name, and the pod's imagePullSecrets."
_VOLUME = "A volume is not ready.", "Check the volume that the Event names."
# The usual faults that no placement causes, each with its cause and its fix.
_OTHER_FAULTS = {
    **dict.fromkeys(("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull"), _IMAGE),
    "InvalidImageName": _IMAGE,
    **dict.fromkeys(("FailedMount", "FailedAttachVolume"), _VOLUME),
    "CreateContainerConfigError": (
        "Its spec cannot be used as it is.",
        "Mend what the message names.",
    ),
    "OOMKilled": ("A container ran out of memory.", "Raise its memory limit, or make it use less."),
    "Evicted": ("The kubelet has evicted it.", "Relieve the pressure that the message names."),
    "FailedPrepareDynamicResources": (
        "A driver has not prepared one of its claims. The kubelet tries again about every minute.",
        "Follow the driver's message in the Event, or read the driver's log on the node.",
    ),
    "Error": ("A container's program has failed.", "Read its output with `kubectl logs`."),
}
_AGENTS_WORD = (
    "closeknit's agent has refused it, for the reason above. For a table and fixes the node needs "
    "a report: set the chart's reporter.enabled."
)
_HAS_ROOM = "The node has room for it now. So the room was taken then, or the cause is another."
_CREATE_AGAIN = "The kubelet never tries a refused pod again, so delete it and create it anew."


class State(StrEnum):
    """From the most to the least in need of attention."""

    FAILED = "failed"
    STUCK = "stuck"
    PENDING = "pending"
    TEMPLATE = "template"  # of a workload that has no pods
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"


class Finding(Struct, frozen=True, kw_only=True):
    """The answer for one pod, and for those that are like it."""

    name: str
    state: State
    verdict: Verdict  # ADMITTED if all is well, and REFUSED if something certainly is not
    like: tuple[str, ...] = ()
    node: str = ""
    said: tuple[Statement, ...] = ()
    cause: PodPrediction | None = None  # for the pod as a whole
    groups: tuple[NodeGroup, ...] = ()
    placed: Placed | None = None


class Subject(Struct, frozen=True):
    workload: Workload
    said: tuple[Statement, ...]
    findings: Sequence[Finding]

    @property
    def verdict(self) -> Verdict:
        has_failed = bool(self.workload.complaints)
        own = Verdict.REFUSED if has_failed else Verdict.ADMITTED if self.findings else None
        return worst(own or Verdict.UNDECIDED, *(one.verdict for one in self.findings))


def explain_targets(
    choice: ClusterChoice,
    targets: Sequence[Target],
    agent_namespace: str | None,
    stated: StatedRelease,
    notes: list[str],
) -> list[Subject]:
    async def question(cluster: Cluster) -> list[Subject]:
        lookup = WorkloadLookup(cluster, choice.namespace or cluster.namespace, notes)
        explainer = _Explainer(lookup, Sources(cluster, agent_namespace, notes), stated)
        return await asyncio.gather(*map(explainer.subject, targets))

    return remote.ask(choice, question)


def fetch_manifests(
    choice: ClusterChoice, targets: Sequence[Target], notes: list[str]
) -> Manifests:
    """Read the objects as if the user had saved them to a file."""

    async def question(cluster: Cluster) -> list[Workload]:
        lookup = WorkloadLookup(cluster, choice.namespace or cluster.namespace, notes)
        return await asyncio.gather(*map(lookup.get, targets))

    content = msgspec.json.encode([one.content for one in remote.ask(choice, question)])
    given, said = decode_manifests(content, where := ", ".join(map(str, targets)))
    notes += said
    require_pods(list(given.pods), where)
    return given


def _state_of(live: LivePod) -> State:
    phases = {"Failed": State.FAILED, "Succeeded": State.SUCCEEDED}
    if live.is_overdue:
        return State.STUCK
    if live.pod.phase in phases:
        return phases[live.pod.phase]
    if not live.bound.node:
        return State.PENDING
    if any(live.status.faults()):
        return State.STUCK
    return State.STARTING if live.pod.phase == "Pending" else State.RUNNING


def _likeness(live: LivePod) -> object:
    """Pods with the same value get one answer. A pod that holds something is like no other."""
    pod, state = live.pod, _state_of(live)
    if state is State.SUCCEEDED:
        return state
    if pod.phase == "Running" or state is State.STARTING or live.bound.problem or live.is_overdue:
        return pod.uid
    reasons = [one.reason for one in live.status.faults()]
    rules = replace(live.rules, volumes=(), containers=())  # each pod has its own token's volume
    parts = state, live.bound.node, reasons, pod.containers, rules, live.bound.nominated_node
    return msgspec.json.encode(parts)


def _is_news(event: Statement, said: Sequence[Statement]) -> bool:
    """Many Events repeat a status, and the scheduler's are from before it found a node."""
    texts = (text for one in said for text in (f"Error: {one.reason}", one.message) if text)
    is_repeat = any(text in event.message or event.message in text for text in texts)
    return event.reason != "FailedScheduling" and not is_repeat


def _advice(name: str, why: Sequence[str], fixes: Sequence[str] = ()) -> PodPrediction:
    return PodPrediction(name=name, verdict=Verdict.UNDECIDED, why=(*why,), fixes=(*fixes,))


def _not_ending(live: LivePod) -> PodPrediction:
    pod, node = live.pod, live.bound.node
    why, fixes = ["It was deleted, and is still Terminating after its grace period."], []
    if finalizers := live.metadata.finalizers:
        why.append(f"It stays while it has the finalizer {wording.listing(finalizers)}.")
        fixes.append("Check the controller that is to remove the finalizer.")
    if node and (pod.claims or pod.extended_claim):
        why.append("The kubelet cannot end it without the drivers of its claims.")
        fixes.append(f"Check that they run on {node}. `closeknit doctor` on that host tells.")
    if node and not (finalizers and pod.has_finished):
        fixes.append(f"Check that the kubelet and the runtime of {node} work.")
    return _advice(pod.name, why, fixes)


class _Explainer:
    def __init__(self, lookup: WorkloadLookup, sources: Sources, stated: StatedRelease) -> None:
        self._lookup, self._sources, self._stated = lookup, sources, stated
        self._notes = sources.notes

    async def subject(self, target: Target) -> Subject:
        workload = await self._lookup.get(target)
        alike = defaultdict(list)
        for live in await self._lookup.pods_of(workload):
            alike[_likeness(live)].append(live)
        limit_pods(len(alike))
        said = workload.complaints
        if alike:
            findings = await asyncio.gather(*map(self._finding, alike.values()))
        else:
            said = said or await self._warnings(workload.namespace, workload.metadata.uid)
            findings = await self._templates(workload)
        order = list(State)
        findings.sort(key=lambda one: (order.index(one.state), one.name))
        return Subject(workload, said if workload.kind != POD else (), findings)

    async def _warnings(self, namespace: str, uid: str) -> tuple[Statement, ...]:
        reading = warnings_about(self._sources.cluster, namespace, uid)
        return tuple(await remote.if_allowed(reading, self._notes) or ())

    async def _finding(self, pods: Sequence[LivePod]) -> Finding:
        live, state = pods[0], _state_of(pods[0])
        found = Finding(
            name=live.pod.name,
            like=tuple(one.pod.name for one in pods[1:]),
            state=state,
            verdict=Verdict.ADMITTED,
            node=live.bound.node,
            said=tuple(live.status.faults()),
        )
        if live.bound.problem:
            cause = _advice(found.name, [f"closeknit cannot read it: {live.bound.problem}"])
            return replace(found, verdict=Verdict.UNDECIDED, cause=cause)
        if live.is_overdue:
            events = await self._warnings(live.pod.namespace, live.metadata.uid)
            said = tuple(one for one in events if _is_news(one, ()))
            return replace(found, verdict=Verdict.REFUSED, said=said, cause=_not_ending(live))
        if state is State.SUCCEEDED:
            return replace(found, said=(), node="" if found.like else found.node)
        if state is State.PENDING:
            return await self._pending(live, found)
        if live.pod.phase == "Running":
            found = await self._running(live, found)
        return found if state is State.RUNNING else await self._troubled(live, found)

    async def _running(self, live: LivePod, found: Finding) -> Finding:
        view = await self._sources.view(found.node)
        placed = (
            Placed(doubts=(view.why,)) if isinstance(view, Unseen) else placement_of(view, live.pod)
        )
        verdict = Verdict.UNDECIDED if placed.doubts else Verdict.ADMITTED
        is_wrong = any(one.severity != "notice" for one in placed.problems)
        return replace(found, placed=placed, verdict=Verdict.REFUSED if is_wrong else verdict)

    async def _troubled(self, live: LivePod, found: Finding) -> Finding:
        reasons = {one.reason for one in found.said}
        is_refused = live.status.was_rejected or NOT_CREATED in reasons
        events, cause = await asyncio.gather(
            self._warnings(live.pod.namespace, live.metadata.uid),
            self._refusal(live) if is_refused else asyncio.sleep(0),
        )
        events = tuple(one for one in events if _is_news(one, found.said))
        found = replace(found, said=(*found.said, *events), verdict=Verdict.REFUSED, cause=cause)
        if found.state is State.STARTING:
            if not any(one.reason.startswith("Failed") for one in events):
                why = "It has a node, whose kubelet has reported no fault so far."
                return replace(found, verdict=Verdict.UNDECIDED, cause=_advice(found.name, [why]))
            found = replace(found, state=State.STUCK)
        known = [_OTHER_FAULTS[one.reason] for one in found.said if one.reason in _OTHER_FAULTS]
        if not cause and known:
            found = replace(found, cause=_advice(found.name, known[0][:1], known[0][1:]))
        return found

    async def _refusal(self, live: LivePod) -> PodPrediction:
        """Try the pod again on its node, whose state at the time of the refusal is gone."""
        name, sources, is_final = live.bound.node, self._sources, live.status.was_rejected
        pod = replace(live.pod, uid="", phase="Pending") if is_final else live.pod
        texts, listed, pods = await asyncio.gather(
            sources.report(name), sources.nodes(name), sources.pods([name])
        )
        others = [one for one in pods.get(name, ()) if one.key != live.bound.key]
        found: list[Obstacle] = []
        if is_final and listed:
            candidate = Candidate(pod, live.rules, live.bound.overhead)
            found += barring(candidate, listed[0], is_bound=True)
            found += [] if pod.extended_claim else lacking(candidate, listed[0], others)
        if any(live.status.reason == OUT_OF + one.resource for one in found):
            return joined(pod, found, None)  # the models' fixes would not remove that cause
        cause = await self._tried(live, pod, Published(texts, others if name in pods else None))
        if found:
            return joined(pod, found, cause)
        if cause.verdict is Verdict.ADMITTED:
            cause = _advice(pod.name, [_HAS_ROOM])
        elif cause.reason not in (live.status.reason or NOT_CREATED, None):
            other = f"As the node is now, the refusal would be {cause.reason}."
            cause = replace(cause, why=(other, *cause.why))
        again = (_CREATE_AGAIN,) * (is_final and cause.verdict is Verdict.UNDECIDED)
        return replace(cause, fixes=(*cause.fixes, *again), containers=())

    async def _tried(self, live: LivePod, pod: Pod, published: Published) -> PodPrediction:
        name = live.bound.node
        result = explain_on_node(
            name, published, [pod], replicas=None, changes={}, notes=self._notes
        )
        if result:
            return result.pods[0]
        if _is_agents(live):  # a snapshot lacks the agent's configuration
            return _advice(pod.name, [_AGENTS_WORD])
        if isinstance(kubelet := await self._sources.kubelet(name), Unseen):
            return _advice(pod.name, ["The pod could not be tried again.", kubelet.why])
        return explain_pods(kubelet, [pod]).pods[0]

    async def _pending(self, live: LivePod, found: Finding) -> Finding:
        rules, why, fixes = live.rules, [], []
        found = await self._on_all_nodes(Candidate(live.pod, rules, live.bound.overhead), found)
        said, is_open = live.status.unscheduled, found.verdict is not Verdict.REFUSED
        if gates := [one.name for one in rules.scheduling_gates]:
            why.append(f"No scheduler tries it while it has the gate {wording.listing(gates)}.")
            fixes.append(
                "Have the controller that set the gate remove it, as Kueue does on admission."
            )
        elif live.bound.nominated_node:
            why.append(
                f"It has preempted pods on {live.bound.nominated_node}, and waits for them to go."
            )
        elif not said:
            why.append(f"The scheduler {rules.scheduler_name} has not tried it yet.")
            fixes.append(
                "If that lasts, check the pod's schedulerName, and that this scheduler runs."
            )
        elif is_open and found.groups:
            why.append(
                "The scheduler's verdict stands. Either it has not tried the pod since the "
                "cluster changed, or it applies a rule that closeknit does not check."
            )
        cause = found.cause or _advice(found.name, ())
        return replace(
            found,
            verdict=Verdict.REFUSED if said or not is_open else Verdict.UNDECIDED,
            said=(said,) if said else (),
            cause=replace(cause, why=(*why, *cause.why), fixes=(*fixes, *cause.fixes)),
        )

    async def _templates(self, workload: Workload) -> list[Finding]:
        given, said = decode_manifests(bytes(workload.content), workload.title)
        self._notes += said if given.pods else ()
        if not given.pods and not workload.complaints:
            fix = "Name a pod, or a workload such as a Deployment"
            raise InputError(workload.title, "owns no pod, and has no pod template", fix)
        trials = []
        for pod, spec in zip(given.pods, given.specs, strict=True):
            try:
                rules = msgspec.convert(spec.value, PodRules, strict=False)
            except msgspec.ValidationError as error:
                raise spec.error(f"is not a pod's spec ({error})", "Mend the workload") from error
            found = Finding(name=pod.name, state=State.TEMPLATE, verdict=Verdict.UNDECIDED)
            trials.append(self._on_all_nodes(Candidate(pod, rules), found))
        return await asyncio.gather(*trials)

    async def _on_all_nodes(self, candidate: Candidate, found: Finding) -> Finding:
        sources, given = self._sources, Manifests([candidate.pod])

        async def with_pods() -> Nodes:
            listed = await sources.nodes() or []
            return Nodes(listed, {}, await sources.pods(worth_counting(candidate, listed)))

        nodes, reports, dra_view = await asyncio.gather(
            with_pods(),
            sources.reports(),
            read_dra_view(sources.cluster, None, given, self._stated, self._notes),
        )
        listed = nodes.listed or [dra.Node(name) for name in reports]
        nodes = replace(nodes, listed=listed, reports=reports, dra_view=dra_view)
        groups, claims = node_groups(candidate, nodes, self._notes)
        verdicts = {one.answer.verdict for one in groups}
        verdict = Verdict.REFUSED if verdicts == {Verdict.REFUSED} else Verdict.UNDECIDED
        verdict = Verdict.ADMITTED if Verdict.ADMITTED in verdicts else verdict
        cause = claims if claims and claims.verdict is not Verdict.ADMITTED else None
        return replace(found, verdict=verdict, groups=tuple(groups), cause=cause)


def _is_agents(live: LivePod) -> bool:
    """Whether the refusal is that of the CPU policy or of fractions, which sign their messages."""
    return any(re.search(r"closeknit(:| cannot)", one.message) for one in live.status.faults())
