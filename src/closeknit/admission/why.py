"""Explains a verdict of the admission model in sentences."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from closeknit.admission import phrases
from closeknit.admission.admit import Admission, Merge, Step
from closeknit.admission.memory_manager import describe_groups
from closeknit.admission.search.regions import Budget, UndecidedError, members
from closeknit.admission.setup import AFFINITY_ERROR, Setup
from closeknit.admission.topology_manager import (
    HintList,
    narrowest_width,
    non_empty,
    preferred_mask,
)
from closeknit.admission.verdict import Verdict
from closeknit.model import wording
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import TopologyPolicy
from closeknit.model.pod import CPU, MEMORY, MILLI, ContainerSpec, Pod, Qos, Role, is_memory

_MOST_FAULTS = 4


def explain(setup: Setup, pod: Pod, admission: Admission, budget: Budget) -> list[str]:
    sentences: list[str] = []
    try:
        sentences += _Explainer(setup, pod, budget).sentences_for(admission)
    except UndecidedError:
        sentences.append("The search used up its steps before it could find the whole cause.")
    return sentences


class _Explainer:
    def __init__(self, setup: Setup, pod: Pod, budget: Budget) -> None:
        self._setup = setup
        self._pod = pod
        self._budget = budget
        self._policy = setup.settings.policy

    def sentences_for(self, admission: Admission) -> Iterator[str]:
        if admission.undecided is not None:
            yield admission.undecided
        if admission.verdict is Verdict.SOMETIMES:
            yield (
                "The kubelet picks an earlier container's devices at random, and some picks leave "
                "room while others do not. After an unlucky pick:"
            )
        if step := admission.refused:
            yield from self._refusal(step, admission)
        elif admission.verdict is Verdict.ADMITTED:
            yield from self._admission(admission)
            yield from self._devices_without_node()

    def _devices_without_node(self) -> Iterator[str]:
        asked = {name for one in self._pod.containers for name, n in one.limits.items() if n}
        for name in sorted(asked):
            devices = self._setup.node.devices.get(name, ())
            if not (lost := sum(not device.numa for device in devices)):
                continue
            if lost == len(devices):
                yield (
                    f"The devices of {name} have no NUMA node, as in many virtual machines, so "
                    "the kubelet aligns nothing with them."
                )
            else:
                yield (
                    f"{lost} of the {len(devices)} devices of {name} "
                    f"{'has' if lost == 1 else 'have'} no NUMA node. Hints leave such devices out, "
                    "and the kubelet takes them last."
                )

    def _with_subject(self, step: Step, sentence: str, of_merge: bool = True) -> str:
        """Put the container's name in front, if the pod has several containers."""
        if len(self._pod.containers) == 1:
            return sentence
        whole = of_merge and step.decision.container is None
        subject = "All containers together" if whole else f"Container {step.container.name}"
        return f"{subject}: {sentence}"

    def _refusal(self, step: Step, admission: Admission) -> Iterator[str]:
        if step.refusals[0].reason != AFFINITY_ERROR:
            yield from (self._with_subject(step, r.why, of_merge=False) for r in step.refusals)
            if len(step.refusals) > 1:
                yield "The kubelet reports any one of these."
            return
        yield self._with_subject(step, self._nothing_preferred(step.decision))
        earlier = [
            steps[0] for steps in admission.steps[: self._pod.containers.index(step.container)]
        ]
        kept = [
            s.container.name
            for s in earlier
            if s.container.role is not Role.INIT and _holds_resources(s)
        ]
        if kept:
            yield f"{phrases.some_of(kept)} came first, and the kubelet never backtracks."

    def _nothing_preferred(self, decision: Merge) -> str:
        lists = decision.lists
        if empty := next((hints for hints in lists if not hints.regions), None):
            have = f"the whole node has {phrases.only(sum(empty.needs[0].free.values()))} free"
            return empty.obstacle or f"The request is for {_what(empty)}, and {have}."
        single = self._policy is TopologyPolicy.SINGLE_NUMA_NODE
        if single and (wide := [hints for hints in lists if hints.ideal_width > 1]):
            needs = (f"{_verb(hints, 'need')} {_width(hints.ideal_width)}" for hints in wide)
            return f"{wording.listing(needs)}, and single-numa-node admits only one."
        widest = max(lists, key=lambda hints: hints.ideal_width)
        if narrow := [h for h in lists if h.ideal_width < widest.ideal_width and not h.socket_rule]:
            return self._unequal_widths(widest, narrow[0])
        for hints in lists:
            if not preferred_mask([hints], self._budget, single):
                return self._too_fragmented(decision, hints)
        return self._no_common_nodes(decision)

    def _unequal_widths(self, wide: HintList, narrow: HintList) -> str:
        verb = "admits" if self._policy is TopologyPolicy.RESTRICTED else "prefers"
        sentence = (
            f"{_verb(wide, 'need')} {_width(wide.ideal_width)} but {_verb(narrow, 'need')} "
            f"{narrow.ideal_width}, and {self._policy} {verb} only equal widths."
        )
        return sentence + ("" if narrow.needs[0].amount else " A limit of 0 is still a request.")

    def _too_fragmented(self, decision: Merge, hints: HintList) -> str:
        if bound := self._blocked_by_reuse_or_groups(decision, hints, []):
            return bound
        free = "; ".join(phrases.by_node(need.resource, need.free) for need in hints.needs)
        rule = {
            TopologyPolicy.SINGLE_NUMA_NODE: "single-numa-node admits only one",
            TopologyPolicy.RESTRICTED: "restricted admits only the width on an empty machine",
            TopologyPolicy.BEST_EFFORT: "only the width on an empty machine is preferred",
        }[self._policy]
        ideal = wording.count(hints.ideal_width, "empty NUMA node")
        width = _width(narrowest_width(hints, self._budget))
        start = f"{_what(hints)} would fit on {ideal}, but what is free ({free}) takes {width}"
        return f"{start}, and {rule}.{self._width_note(hints)}"

    def _width_note(self, hints: HintList) -> str:
        """Name what counts towards the ideal width although it is never free."""
        need = hints.needs[0]
        if need.resource == CPU:
            reserved = self._setup.reserved_cpus.bits
            sizes = [
                (cpus & ~reserved).bit_count() for cpus in self._setup.cpu_topology.nodes.values()
            ]
            if sum(sorted(sizes)[-hints.ideal_width :]) < need.amount:
                return " Reserved CPUs count towards that width, so an idle node refuses it too."
        if not all(device.healthy for device in self._setup.node.devices.get(need.resource, ())):
            return " Unhealthy devices count towards that width."
        return ""

    def _blocked_by_reuse_or_groups(
        self, decision: Merge, hints: HintList, others: Sequence[HintList]
    ) -> str | None:
        """Return the cause if only init containers' reuse or memory groups prevent a fit."""
        if hints.relaxed is None:
            return None
        if not (mask := preferred_mask([_untied(hints), *others], self._budget)):
            return None
        room = f"There is room for {_what(hints)} on {phrases.nodes(NodeSet(mask))}"
        if is_memory(hints.needs[0].resource):
            return f"{room}, but {describe_groups(decision.before.assignments.node_memory)}."
        tied = NodeSet(hints.regions[0].required)
        inits = phrases.some_of(c.name for c in self._pod.containers if c.role is Role.INIT)
        return (
            f"{room}, but the init container {inits} was placed "
            f"{f'on {phrases.nodes(tied)}' if tied else 'elsewhere'}, and the hint must include "
            "all that an init container leaves for reuse."
        )

    def _no_common_nodes(self, decision: Merge) -> str:
        lists = decision.lists
        # Several resources may be tied at once, as an init container's CPUs and devices are.
        for choice in (lists, [_untied(hints) for hints in lists]):
            for at, hints in enumerate(lists):
                others = [*choice[:at], *choice[at + 1 :]]
                if bound := self._blocked_by_reuse_or_groups(decision, hints, others):
                    return bound
        widest = max(lists, key=lambda hints: hints.ideal_width)
        width = widest.ideal_width
        for hints in lists:
            if hints.socket_rule and hints.ideal_width < width:
                sockets = wording.count(hints.socket_rule.count, "socket")
                return (
                    f"{self._unequal_widths(widest, hints)} With align-by-socket a wider hint "
                    f"counts for the CPUs too, but only if it spans exactly {sockets}, and no "
                    f"such {width} nodes have room for everything."
                )
        if width > 1:
            what = wording.listing(map(_what, lists))
            return f"{what} each fit on {_width(width)}, but not on the same {width} nodes."
        nodes = members(self._setup.all_nodes)
        places = [(h, NodeSet.of(n for n in nodes if h.prefers(1 << n))) for h in lists]
        everywhere = NodeSet.union(fit for _, fit in places)
        clauses = (
            f"{_verb(h, 'fit')} only on {phrases.nodes(fit)}"
            for h, fit in places
            if fit != everywhere
        )
        return f"{wording.listing(clauses)}, so no single NUMA node has everything."

    def _admission(self, admission: Admission) -> Iterator[str]:
        first = [steps[0] for steps in admission.steps]
        if self._policy is TopologyPolicy.NONE:
            yield "The Topology Manager's policy is none, so nothing is aligned."
        for step in {id(step.decision): step for step in first}.values():
            if step.decision.hint and step.decision.lists:
                yield from self._hint(step)
        if self._policy is not TopologyPolicy.NONE and not any(s.decision.lists for s in first):
            if any(step.memory for step in first):
                yield "The memory manager gives no hint, which is read as no preference."
            else:
                yield "The pod requests nothing that is tied to a NUMA node, so any node will do."
        for step in first:
            hint = step.decision.hint
            if hint and hint.numa and step.memory and not step.memory <= hint.numa:
                beyond = f"The memory comes from {phrases.nodes(step.memory)}, beyond the hint."
                yield self._with_subject(step, beyond, of_merge=False)
        yield from self._unpinned()

    def _hint(self, step: Step) -> Iterator[str]:
        hint, lists = step.decision.hint, step.decision.lists
        assert hint is not None
        nodes = hint.numa or NodeSet(self._setup.all_nodes)
        if hint.preferred:
            order = "closest" if self._setup.settings.prefer_closest else "lowest"
            rank = "is the lowest" if len(nodes) == 1 else f"are the {order}"
            room = f"with room for {_amounts(lists)}{self._among_which(lists, nodes)}"
            yield self._with_subject(step, f"NUMA {phrases.nodes(nodes)} {rank} {room}.")
            return
        yield self._with_subject(step, self._nothing_preferred(step.decision))
        short = [_what(hints) for hints in lists if hints.regions and not hints.lists(nodes.bits)]
        sentence = f"best-effort admits the pod anyway, with {phrases.nodes(nodes)} as the hint."
        if short:
            sentence += (
                " That hint is only what the resources' hints have in common, and does not hold "
                f"{wording.listing(short)}: the rest comes from other nodes."
            )
        yield sentence
        account = step.decision.before.assignments.node_memory
        for hints in lists:
            widest = max((region.universe.bit_count() for region in hints.regions), default=0)
            needed = max(other.ideal_width for other in lists)
            if is_memory(hints.needs[0].resource) and widest < needed:
                groups = describe_groups(account)
                yield f"Memory offers no hint wider than {_width(widest)}: {groups}."

    def _among_which(self, lists: Sequence[HintList], nodes: NodeSet) -> str:
        """Qualify "the lowest with room" if a lower one has room, but is ruled out."""
        if not any(hints.relaxed for hints in lists):
            return ""
        single = self._policy is TopologyPolicy.SINGLE_NUMA_NODE
        distances = None if single else self._setup.distances
        untied = [_untied(hints) for hints in lists]
        if (best := preferred_mask(untied, self._budget, single, distances)) in (None, nodes.bits):
            return ""
        assert best is not None
        if all(is_memory(h.needs[0].resource) for h in lists if not h.lists(best)):
            return ", among those that the memory manager's groups allow"
        return ", among those that include what an init container left for reuse"

    def _unpinned(self) -> Iterator[str]:
        """Say why the pod gets no pinning, since users often expect it."""
        settings, pod = self._setup.settings, self._pod
        managed = {"exclusive CPUs": settings.static_cpus, "pinned memory": settings.static_memory}
        if not (missed := wording.listing((name for name, on in managed.items() if on), "or")):
            return
        shared = [c.name for c in pod.containers if c.in_force.get(CPU, 0) % MILLI]
        if pod.has_pod_level_resources:
            yield f"The pod gets no {missed}, because it sets pod-level resources."
        elif pod.qos is Qos.BURSTABLE:
            yield (
                f"The pod gets no {missed}, because it is Burstable: {burstable_cause(pod)}. "
                "Every container needs CPU and memory requests equal to its limits."
            )
        elif settings.static_cpus and shared:
            yield f"A fraction of a CPU is shared, not exclusive: {phrases.some_of(shared)}."


def burstable_cause(pod: Pod) -> str:
    """Say which containers keep a Burstable pod from being Guaranteed, and by what."""
    faults = [
        f"{'' if one.role is Role.APP else 'init '}container {one.name} {fault}"
        for one in pod.containers
        if (fault := _not_guaranteed(one))
    ]
    rest = len(faults) - _MOST_FAULTS
    return "; ".join(faults[:_MOST_FAULTS]) + f"; and {rest} more" * (rest > 0)


def _not_guaranteed(container: ContainerSpec) -> str:
    limits, requests = container.limits, container.requests
    names = {CPU: "CPU", MEMORY: "memory"}
    lacking = [word for name, word in names.items() if not limits.get(name)]
    lower = [word for name, word in names.items() if requests.get(name, 0) < limits.get(name, 0)]
    faults = [f"has no {' or '.join(lacking)} limit"] * bool(lacking)
    faults += [f"requests less {' and '.join(lower)} than its limit"] * bool(lower)
    return " and ".join(faults)


def _untied(hints: HintList) -> HintList:
    """Return the hints as they would be without init containers' reuse and memory groups."""
    return replace(hints, regions=non_empty(hints.relaxed)) if hints.relaxed else hints


def _amounts(lists: Sequence[HintList]) -> str:
    return phrases.amounts_of({n.resource: n.amount for hints in lists for n in hints.needs})


def _what(hints: HintList) -> str:
    return _amounts([hints])


def _verb(hints: HintList, verb: str) -> str:
    first = hints.needs[0]
    singular = len(hints.needs) == 1 and (first.amount == 1 or is_memory(first.resource))
    return f"{_what(hints)} {verb}{'s' * singular}"


def _width(count: int) -> str:
    return wording.count(count, "NUMA node")


def _holds_resources(step: Step) -> bool:
    return bool(step.cpus or step.memory or step.devices)
