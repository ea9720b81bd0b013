"""Gives the agent's verdict on a pod the table and the checked fixes that the kubelet's has."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission.fixes import Fixer, unit_of
from closeknit.admission.setup import ALLOCATE_ERROR, Setup
from closeknit.admission.totals import OUT_OF, NodeTotals
from closeknit.admission.verdict import (
    CardRoom,
    ContainerPrediction,
    DevicePrediction,
    Need,
    PodPrediction,
    Verdict,
)
from closeknit.allocator.arrival import State, simulate
from closeknit.allocator.describe import describe
from closeknit.allocator.gpu_shares import held_devices, shares_of
from closeknit.allocator.pods import PodRefusedError
from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.demand import Anchor, demand_of
from closeknit.gpu.fractions import allocation as fractions
from closeknit.gpu.fractions.constraints import constraints_in
from closeknit.gpu.inventory import DeviceRequest
from closeknit.model.pod import CPU, MEMORY, MILLI, ContainerSpec, Pod, is_memory
from closeknit.model.wording import binary_quantity
from closeknit.parse.quantity import format_amount
from closeknit.scheduler.arrival import arrive, depart
from closeknit.scheduler.fit import Fit
from closeknit.scheduler.node_class import NodeClass, inventory_of

NOT_CREATED = "CreateContainerError"

_STEPS_PER_TRIAL = 1000  # so at most 200 trials for each kind of fix
_ROOM = "The kubelet admits it, and the agent has room for it."


class Trial(Struct, frozen=True):
    """A pod that arrives on a node."""

    node_class: NodeClass
    state: State
    pod: Pod


def with_agents_verdict(
    kubelets: PodPrediction, fit: Fit, trial: Trial, names: Mapping[str, str]
) -> PodPrediction:
    """Join the kubelet's prediction and `fit`, which is the kubelet's and the agent's together.

    `names` has the pods that a fix may move, by UID.
    """
    is_too_large = (kubelets.reason or "").startswith(OUT_OF)  # which `fit` does not check
    if fit.verdict is Verdict.REFUSED or is_too_large:
        is_agents = kubelets.verdict is not Verdict.REFUSED
        refused = _refusal(kubelets, fit, trial) if is_agents else kubelets
        return replace(refused, fixes=_AgentFixer(trial).joint_fixes(names))
    if fit.verdict is Verdict.ADMITTED and trial.node_class.layout:
        containers = tuple(_placements(kubelets, trial))
        return replace(_plain(kubelets, fit), why=(_ROOM,), containers=containers)
    return kubelets if kubelets.verdict is fit.verdict else _plain(kubelets, fit)


def _plain(kubelets: PodPrediction, fit: Fit) -> PodPrediction:
    return PodPrediction(
        name=kubelets.name,
        verdict=fit.verdict,
        message=fit.reason or None,
        why=(_sentence(fit.reason) if fit.reason else _ROOM,),
        warnings=kubelets.warnings,
    )


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:].rstrip('.')}."


def _placements(kubelets: PodPrediction, trial: Trial) -> Iterator[ContainerPrediction]:
    """The agent picks its own GPUs, and the kubelet picks the devices of other plugins."""
    pod = trial.pod.without(trial.node_class.left_to_claims)
    with suppress(PodRefusedError):  # the fit may count on a reservation of the pod's own
        arrival = simulate(trial.node_class.kubelet, trial.state, pod, is_last=True)
        admitted = {one.name: one for one in kubelets.containers}
        for spec in pod.containers:
            node = arrival.during_init.get(spec.name, arrival.after.node)
            plan = describe(node, pod.uid, spec.name)
            base = admitted.get(spec.name) or ContainerPrediction(name=spec.name)
            gpus = {
                one.key.resource: DevicePrediction(len(one.ids), one.ids, ())
                for one in node.devices_of(pod.uid, spec.name)
            }
            yield replace(
                base,
                pool=plan.pool,
                cpus=plan.exclusive_cpus or base.cpus,
                memory_numa=base.memory_numa or plan.mems or None,
                devices={**base.devices, **gpus},
                varies=base.varies or not all(pick.is_certain for pick in arrival.picks),
            )


def _refusal(kubelets: PodPrediction, fit: Fit, trial: Trial) -> PodPrediction:
    plain, pod = _plain(kubelets, fit), trial.pod.without(trial.node_class.left_to_claims)
    try:
        simulate(trial.node_class.kubelet, trial.state, pod, is_last=True)
    except PodRefusedError as error:
        if isinstance(subject := error.subject, DeviceRequest):
            return replace(plain, reason=ALLOCATE_ERROR, cards=tuple(_cards(trial, subject)))
        if isinstance(subject, Container):
            cause = f"The CPU policy cannot place {subject.name}: {error.reason}"
            needs = tuple(_needs(trial, subject))
            return replace(plain, reason=NOT_CREATED, why=(_sentence(cause),), needs=needs)
    return plain


def _free_shares(state: State) -> dict[str, int]:
    """Count the free shares of each healthy card."""
    inventory, held = state.node.inventory, held_devices(state.assignments[0])
    busy = (id_ for resource in inventory.resources for id_ in held.get(resource, ()))
    shares = shares_of(state.node, busy)
    # What the plugin withholds for claims is among the busy IDs already.
    return {card: shares[card].total - shares[card].by_plugin for card in inventory.healthy_shares}


def _cards(trial: Trial, request: DeviceRequest) -> Iterator[CardRoom]:
    node, free = trial.state.node, _free_shares(trial.state)
    inventory = node.inventory
    need = inventory.needs_of(request.container, request.resource)[0]
    left = fractions.available_on(inventory.gpus, node.gpu_allocations)
    yield CardRoom("", None, 1, need.millicores, need.memory, need.tiles)
    for device in inventory.resources[request.resource].devices:
        if device.name in free:
            gpu = inventory.by_card[device.name]
            millicores, memory = max((room := left[gpu.key]).millicores, 0), room.memory
            amounts = millicores, memory and max(memory, 0), len(room.tiles)
            yield CardRoom(device.name, gpu.numa_node, free[device.name], *amounts)


def _needs(trial: Trial, container: Container) -> Iterator[Need]:
    """Return what the container needs, against what is free before its pod arrives."""
    node = trial.state.node
    layout, inventory, free = node.cpus.layout, node.inventory, _free_shares(trial.state)
    numa_nodes = [one for one in layout.machine.numa_nodes if one.cpus]
    spec = next(one for one in trial.pod.containers if one.name == container.name)
    has_gpus = node.devices_of(trial.pod.uid, spec.name)  # a stuck pod has got them already
    for resource, count in fractions.gpu_counts(
        spec, () if has_gpus else inventory.resources
    ).items():
        by_node = Counter[int | None]()
        for device in inventory.resources[resource].devices:
            by_node[inventory.by_card[device.name].numa_node] += free.get(device.name, 0)
        yield Need(resource, count, {one.id: by_node[one.id] for one in numa_nodes}, by_node[None])
    demand = demand_of(layout, container)
    if count := demand.exclusive + -(-demand.millicores // MILLI):
        room = node.cpu_policy.cpu_room(Anchor.FIXED, full_cores=demand.full_cores)
        yield Need(CPU, count, {one.id: room(one.cpus.bits) for one in numa_nodes})
    if (size := spec.in_force.get(MEMORY)) and layout.settings.pin_memory:
        sized = (one.id for one in layout.machine.numa_nodes if one.memory_bytes)
        yield Need(MEMORY, size, {id_: node.cpu_policy.memory_room(1 << id_) for id_ in sized})


class _AgentFixer(Fixer):
    """Verifies each fix on the kubelet's model and the allocator together."""

    def __init__(self, trial: Trial) -> None:
        setup, states = trial.node_class.kubelet, trial.state.assignments
        totals = NodeTotals(replace(setup.node, assignments=states[0]) if states else setup.node)
        super().__init__(setup, states, trial.pod, totals)
        self._class, self._state = trial.node_class, trial.state

    def joint_fixes(self, movable: Mapping[str, str]) -> tuple[str, ...]:
        if not self._states:
            return ()
        usual = self._of_every_kind(self._smaller_requests(), movable)
        return (*usual, *self._within_budget([self._fewer_constraints()]))

    def _fewer_constraints(self) -> Iterator[str]:
        for name in constraints_in(self._pod):
            others = {key: text for key, text in self._pod.annotations.items() if key != name}
            if self._admits(replace(self._pod, annotations=others)):
                yield f"Remove the annotation {name}."

    def _admits(
        self, pod: Pod | None = None, setup: Setup | None = None, gone: Collection[str] = ()
    ) -> bool:
        return self._fits(pod or self._pod, setup or self._setup, depart(self._state, gone), gone)

    def _fits(self, pod: Pod, setup: Setup, state: State, gone: Collection[str] = ()) -> bool:
        self._budget.spend(_STEPS_PER_TRIAL)
        node_class = copy(self._class)
        node_class.kubelet, node_class.inventory = setup, state.node.inventory
        if self._totals.shortage(pod, gone):
            return False
        return arrive(node_class, state, pod)[0].verdict is Verdict.ADMITTED

    def _holders(self) -> list[str]:
        """The pods that hold the most come first, since they are the likeliest to make room."""
        node, weights = self._state.node, Counter(dict.fromkeys(super()._holders(), 0))
        weights.update(one.key.pod_uid for one in node.owned_devices)
        for placed in node.cpus.placed.values() if node.policy else ():
            if not placed.container.is_balloon:
                weights[placed.container.pod_uid] += placed.container.resources.cpu
        return [uid for uid, _ in weights.most_common()]

    def _admits_with_shares(self, setup: Setup, resource: str, count: int) -> bool:
        node = self._state.node
        if resource not in (old := node.inventory).resources:
            return self._admits(setup=setup)
        pools = tuple(
            replace(p, shares=count) if p.name == resource else p for p in old.settings.pools
        )
        shares = count if pools == old.settings.pools else old.settings.shares
        settings = replace(old.settings, shares=shares, pools=pools)
        inventory = inventory_of(settings, old.gpus, old.labels)
        state = replace(self._state, node=replace(node, inventory=inventory))
        return self._fits(self._pod, setup, state)

    def _smaller_requests(self) -> Iterator[str]:
        for container in self._pod.containers:
            for resource, asked in container.requests.items():
                if most := self._most(container, resource, asked):
                    new, old = (_written(resource, one) for one in (most, asked))
                    yield f"Ask for {resource}: {new} instead of {old}{self._in(container)}."

    def _most(self, container: ContainerSpec, resource: str, asked: int) -> int:
        """Bisect for an amount that is admitted while the next one is not. Return 0 if none is."""
        is_size = is_memory(resource) or resource == fractions.MEMORY
        unit = unit_of(resource) if is_size else MILLI if resource == CPU and asked > MILLI else 1

        def admits(units: int) -> bool:
            return self._admits(self._changed(container, resource, units * unit))

        low, high = 1, -(-asked // unit)
        if low >= high or not admits(low):
            return 0
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if admits(middle) else (low, middle)
        return low * unit


def _written(resource: str, amount: int) -> str:
    is_size = resource == fractions.MEMORY
    return binary_quantity(amount) if is_size else format_amount(resource, amount)
