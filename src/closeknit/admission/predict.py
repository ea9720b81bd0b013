"""What the kubelet will do with some pods, one after another, and why."""

from collections.abc import Sequence

from msgspec.structs import replace

from closeknit.admission.admit import Admitter
from closeknit.admission.devices.likeness import Likeness
from closeknit.admission.fixes import Fixer
from closeknit.admission.overflow import Totals
from closeknit.admission.search.budget import DEFAULT_STEPS, Budget
from closeknit.admission.setup import Setup
from closeknit.admission.summary import summarize
from closeknit.admission.verdict import PodPrediction, Verdict
from closeknit.model.kubelet import Assignments, KubeletNode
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
    left_no_trace = False  # the last pod was refused, and the node is as it was before
    for at, pod in enumerate(pods):
        if not states:
            predictions.append(
                PodPrediction(name=pod.name, verdict=Verdict.UNDECIDED, why=(_AFTER_UNDECIDED,))
            )
            continue
        if left_no_trace and _is_replica(pod, pods[at - 1], node):
            predictions.append(replace(predictions[-1], name=pod.name))
            continue
        asked_later = {name for name, last in last_asked.items() if last > at}
        admission = Admitter(setup, pod, Budget(steps)).admit(states, likeness, asked_later)
        prediction = summarize(setup, pod, admission, states[0], Budget(steps))
        if with_fixes and (refused := admission.refused) and not admission.undecided:
            # Where the node's state is in doubt, so is what the earlier pods hold.
            earlier = {one.uid: one.name for one in pods[:at]} if len(states) == 1 else {}
            fixes = Fixer(setup, states, pod, refused).fixes(prediction.needs, residents | earlier)
            prediction = replace(prediction, fixes=tuple(fixes))
        if admission.verdict is Verdict.ADMITTED:
            prediction = replace(prediction, warnings=(*prediction.warnings, *totals.add(pod)))
        predictions.append(prediction)
        left_no_trace = admission.verdict is Verdict.REFUSED and admission.after == states
        states = admission.after
    return predictions


def _is_replica(pod: Pod, of: Pod, node: KubeletNode) -> bool:
    is_new = {pod.uid, of.uid}.isdisjoint(node.assignments.pods)
    return is_new and replace(pod, name=of.name, uid=of.uid) == of
