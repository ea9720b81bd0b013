"""What the kubelet will do with some pods, one after another, and why."""

from collections.abc import Sequence

from msgspec.structs import replace

from closeknit.admission import stall, why
from closeknit.admission.admit import Admission, Admitter, Step
from closeknit.admission.devices.likeness import Likeness
from closeknit.admission.fixes import Fixer
from closeknit.admission.overflow import Totals
from closeknit.admission.search.budget import DEFAULT_STEPS, Budget, UndecidedError
from closeknit.admission.setup import Setup
from closeknit.admission.turn import AFFINITY_ERROR, Turn
from closeknit.admission.verdict import ContainerPrediction, DeviceOutlook, PodPrediction, Verdict
from closeknit.model.kubelet import Assignments, KubeletNode, Scope, TopologyPolicy
from closeknit.model.pod import Pod

_AFTER_UNDECIDED = "An earlier pod is undecided, so the state of the node is not known."


def predict(
    node: KubeletNode, pods: Sequence[Pod], *, with_fixes: bool = True, steps: int = DEFAULT_STEPS
) -> list[PodPrediction]:
    """Each pod may use `steps` steps of search."""
    setup = Setup(node)
    pods = [replace(pod, uid=pod.uid or f"#{number}") for number, pod in enumerate(pods)]
    last_asked = {name: at for at, p in enumerate(pods) for c in p.containers for name in c.limits}
    likeness = Likeness.on(setup, node.assignments) if len(pods) > 1 else None
    residents = {uid: node.pod_names.get(uid, uid) for uid in node.assignments.pods}
    totals = Totals(setup)
    states: Sequence[Assignments] = [node.assignments]
    predictions: list[PodPrediction] = []
    for at, pod in enumerate(pods):
        if not states:
            predictions.append(
                PodPrediction(name=pod.name, verdict=Verdict.UNDECIDED, why=(_AFTER_UNDECIDED,))
            )
            continue
        if at and _repeats_a_refusal(pod, pods[at - 1], predictions[-1], node):
            predictions.append(replace(predictions[-1], name=pod.name))
            continue
        asked_later = {name for name, last in last_asked.items() if last > at}
        admission = Admitter(setup, pod, Budget(steps)).admit(states, likeness, asked_later)
        prediction = _describe(setup, pod, admission, states[0], Budget(steps))
        if with_fixes and (refused := admission.refused) and not admission.undecided:
            # Where the node's state is in doubt, so is what the earlier pods hold.
            earlier = {one.uid: one.name for one in pods[:at]} if len(states) == 1 else {}
            fixes = Fixer(setup, states, pod, refused).fixes(prediction.needs, residents | earlier)
            prediction = replace(prediction, fixes=tuple(fixes))
        if admission.verdict is Verdict.ADMITTED:
            prediction = replace(prediction, warnings=(*prediction.warnings, *totals.add(pod)))
        predictions.append(prediction)
        states = admission.after
    return predictions


def _repeats_a_refusal(pod: Pod, last: Pod, its: PodPrediction, node: KubeletNode) -> bool:
    """A replica of a pod that was refused before it took anything meets the very same node."""
    return (
        its.verdict is Verdict.REFUSED
        and len(its.containers) == 1
        and replace(pod, name=last.name, uid=last.uid) == last
        and {pod.uid, last.uid}.isdisjoint(node.assignments.pods)
    )


def _describe(
    setup: Setup, pod: Pod, admission: Admission, before: Assignments, budget: Budget
) -> PodPrediction:
    refused = admission.refused
    refusal = refused.refusals[0] if refused and not admission.undecided else None
    by_pod = setup.settings.scope is Scope.POD and setup.settings.policy is not TopologyPolicy.NONE
    # The table shows what failed; for a pod that gets in, all of it against the node as it was.
    turn, subject = Turn(before), None
    if refused and refusal and not (by_pod and refusal.reason == AFFINITY_ERROR):
        turn, subject = refused.before, refused.container
    elif refused:
        turn = refused.before
    admitter, merges = Admitter(setup, pod, budget), stall.merges_of(admission)
    try:
        needs = admitter.needs(turn, subject)
        if admission.undecided and setup.settings.policy is not TopologyPolicy.NONE:
            open_one = pod.containers[len(admission.steps)]
            merges.append(admitter.hint_lists(turn, None if by_pod else open_one))
    except UndecidedError:
        needs = ()
    return PodPrediction(
        name=pod.name,
        verdict=admission.verdict,
        reason=refusal.reason if refusal else None,
        message=refusal.message if refusal else None,
        why=tuple(why.explain(setup, pod, admission, budget)),
        warnings=tuple(filter(None, [*setup.warnings(), stall.stall_warning(setup, merges)])),
        containers=tuple(map(_summarize, admission.steps)),
        needs_of=subject.name if subject else None,
        needs=needs,
    )


def _summarize(steps: Sequence[Step]) -> ContainerPrediction:
    """Where courses differ, show the first on which the container is served."""
    served = [step for step in steps if not step.refusals]
    shown = (served or steps)[0]
    devices = {}
    for resource in shown.devices:
        certain = frozenset.intersection(*(step.devices[resource][0] for step in served))
        possible = frozenset.union(*(step.devices[resource][1] for step in served))
        devices[resource] = DeviceOutlook(
            shown.container.limits[resource],
            tuple(sorted(certain)),
            tuple(sorted(possible - certain)),
        )
    fates = {(step.decision.hint, step.cpus, step.memory, bool(step.refusals)) for step in steps}
    return ContainerPrediction(
        name=shown.container.name,
        hint=shown.decision.hint,
        cpus=shown.cpus,
        memory_numa=shown.memory,
        devices=devices,
        varies=len(fates) > 1,
    )
