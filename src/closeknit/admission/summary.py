"""Sums up all the courses of one admission as one prediction."""

from collections.abc import Sequence

from closeknit.admission import stall, why
from closeknit.admission.admit import Admission, Admitter, Step
from closeknit.admission.search.budget import Budget, UndecidedError
from closeknit.admission.setup import Setup
from closeknit.admission.turn import AFFINITY_ERROR, Turn
from closeknit.admission.verdict import ContainerPrediction, DeviceOutlook, PodPrediction
from closeknit.model.kubelet import Assignments, Scope, TopologyPolicy
from closeknit.model.pod import Pod


def summarize(
    setup: Setup, pod: Pod, admission: Admission, before: Assignments, budget: Budget
) -> PodPrediction:
    refused = admission.refused
    refusal = refused.refusals[0] if refused and not admission.undecided else None
    messages = {r.message for steps in admission.steps for step in steps for r in step.refusals}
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
        other_messages=tuple(sorted(messages - {refusal.message})) if refusal else (),
        why=tuple(why.explain(setup, pod, admission, budget)),
        warnings=tuple(filter(None, [*setup.warnings(), stall.stall_warning(setup, merges)])),
        containers=tuple(map(_container, admission.steps)),
        needs_of=subject.name if subject else None,
        needs=needs,
    )


def _container(steps: Sequence[Step]) -> ContainerPrediction:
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
