"""Plays a pod's arrival with the kubelet's model and the allocator together."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.admission.admit import Admission, Admitter
from closeknit.admission.device_manager import DeviceGroups
from closeknit.admission.search.regions import Budget
from closeknit.admission.setup import Setup
from closeknit.admission.verdict import Verdict
from closeknit.allocator.cpu_offer import offered_cpus, prefer_cpus
from closeknit.allocator.gpu_shares import held_devices, withheld_from
from closeknit.allocator.picks import Pick, admit_with_picks, picks_of
from closeknit.allocator.pods import KubeletDevices, NodeClaims
from closeknit.allocator.state import NodeState
from closeknit.gpu.fractions.allocation import DeviceAllocation, gpu_counts
from closeknit.model.devices import CPUS_RESOURCE, PreferredRequest
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import Assignments, Owner, TopologyPolicy
from closeknit.model.pod import Pod

_STEPS = 100_000  # limits the search, since a scheduler has hundreds of nodes to check
_CLAIMS = Owner("#claims", "")  # no pod has this UID

_Held = Mapping[str, Mapping[str, frozenset[str]]]  # IDs by container and resource


class State(Struct, frozen=True):
    assignments: Sequence[Assignments]  # every state that the kubelet may be in; empty if unknown
    node: NodeState = NodeState()
    # A pod in `node` has devices of these resources that may be anywhere, and so may its CPUs.
    guessed: frozenset[str] = frozenset()
    claims: NodeClaims = NodeClaims()


class Arrival(Struct, frozen=True):
    admission: Admission  # unless the kubelet may admit the pod, the rest is as it was before
    after: State
    during_init: Mapping[str, NodeState] = field(default_factory=dict)  # see `admit_pod`
    picks: Sequence[Pick] = ()
    always_fits: bool = True  # False if its strict hints may fail, depending on the picks


def with_withheld(assignments: Assignments, node: NodeState) -> Assignments:
    """Count the IDs that the GPU plugin withholds for claims as held, as no pod can get them."""
    if not (node.claims or _CLAIMS in assignments.devices):
        return assignments
    devices = {owner: held for owner, held in assignments.devices.items() if owner != _CLAIMS}
    if withheld := withheld_from(Assignments(devices=devices), node):
        devices[_CLAIMS] = withheld
    return replace(assignments, devices=devices)


def simulate(setup: Setup, state: State, pod: Pod, *, is_last: bool) -> Arrival:
    """Raise PodRefusedError if the agent refuses the pod. What it already has stays as it is.

    Unless the pod `is_last`, the result keeps every state that the kubelet's picks can lead to.
    """
    before, first = state.node, state.assignments[0]
    is_admitted = pod.uid in first.pods
    if CPUS_RESOURCE in setup.devices and any(CPUS_RESOURCE in c.limits for c in pod.containers):
        setup = _with_free_tokens(setup, state)
    has_gpus = any(gpu_counts(one, before.inventory.resources) for one in pod.containers)
    admit = partial(_admit, setup, state, pod, is_last, Budget(_STEPS))
    admission = Admission(Verdict.ADMITTED, (), state.assignments) if is_admitted else admit(())
    devices = KubeletDevices(
        busy=held_devices(first) if has_gpus else {},
        claims=state.claims,
        known=setup.devices,
        held={one.name: first.devices.get(Owner(pod.uid, one.name), {}) for one in pod.containers},
    )
    # Under another policy, the model keeps a state for each NUMA node that a device may be on.
    untracked = state.guessed if setup.settings.policy is TopologyPolicy.NONE else ()
    arrival = Arrival(admission, state)
    # A container's GPUs decide the next container's hint, and a hint decides which GPUs are on
    # offer. So the two models take turns until the hints stay the same.
    for _ in pod.containers:
        if admission.verdict in (Verdict.REFUSED, Verdict.UNDECIDED):
            break
        hints, picks = _hints(admission), picks_of(before, pod, admission, untracked)
        picked = replace(devices, hints=hints, held=_with_tokens(devices.held, pod, admission))
        node, during_init, always_fits = admit_with_picks(
            before, pod, picked, picks, bool(state.guessed)
        )
        guessed = state.guessed.union(pick.resource for pick in picks if not pick.is_certain)
        after = State((), node, guessed, state.claims)
        arrival = Arrival(admission, after, during_init, picks, always_fits)
        # Without hints, the choice of GPUs matters to the kubelet only for later pods.
        if is_admitted or not has_gpus or (is_last and not hints):
            break
        admission = admit(node.devices_of(pod.uid))
        if _hints(admission) == hints:
            break
    if admission.verdict is Verdict.REFUSED:
        return Arrival(admission, state)
    states = [with_withheld(one, arrival.after.node) for one in admission.after]
    return replace(arrival, admission=admission, after=replace(arrival.after, assignments=states))


def _with_free_tokens(setup: Setup, state: State) -> Setup:
    """List only the free tokens as healthy, so that each of the kubelet's states has as many."""
    held = {id_ for one in state.assignments for id_ in held_devices(one).get(CPUS_RESOURCE, ())}
    held.update(*(one.ids for one in state.node.tokens.values()))
    offered = offered_cpus(state.node, held)
    tokens = tuple(replace(one, healthy=False) if one.id in held else one for one in offered)
    return Setup(replace(setup.node, devices={**setup.node.devices, CPUS_RESOURCE: tokens}))


def _with_tokens(held: _Held, pod: Pod, admission: Admission) -> _Held:
    """Add the tokens that the containers have got on the first branch."""
    granted = admission.after[0].devices
    tokens = {name: granted.get(Owner(pod.uid, name), {}).get(CPUS_RESOURCE) for name in held}
    return {**held} | {n: {**held[n], CPUS_RESOURCE: ids} for n, ids in tokens.items() if ids}


def _admit(
    setup: Setup,
    state: State,
    pod: Pod,
    is_last: bool,
    budget: Budget,
    allocations: Sequence[DeviceAllocation],
) -> Admission:
    def prefer(resource: str, choice: PreferredRequest) -> Collection[str]:
        """Repeat the allocator's choice. The GPUs of earlier containers are no longer on offer."""
        if resource == CPUS_RESOURCE:
            return prefer_cpus(state.node, choice)
        offer = set(choice.available)
        own = (one.ids for one in allocations if one.key.resource == resource)
        return next((ids for ids in own if len(ids) == choice.size and offer.issuperset(ids)), ())

    has_preference = allocations or setup.devices.get(CPUS_RESOURCE)
    admitter = Admitter(setup, pod, budget, prefer if has_preference else None)
    if is_last and len(state.assignments) == 1:
        return admitter.admit(state.assignments)
    groups = DeviceGroups.for_node(setup, state.assignments[0])
    return admitter.admit(state.assignments, groups, () if is_last else setup.devices)


def _hints(admission: Admission) -> Mapping[str, NodeSet | None]:
    """Return each container's hint on the first branch that admits the container."""
    return {
        step.container.name: step.decision.hint.numa
        for steps in admission.steps
        for step in reversed(steps)
        if step.decision.hint and not step.refusals
    }
