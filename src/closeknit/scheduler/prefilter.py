"""What is worked out once for pods that are alike: their fast paths, and their score."""

import itertools
from functools import cached_property
from hashlib import blake2b

from msgspec.structs import replace

from closeknit.allocator.picks import is_strict_beside_claim, strict_containers
from closeknit.cpupolicy.requests import containers_of_pod
from closeknit.gpu.fractions.allocation import gpu_counts
from closeknit.gpu.fractions.annotations import make_request
from closeknit.model.kubelet import TopologyPolicy
from closeknit.model.pod import Pod
from closeknit.model.runtime import OWN_LABEL
from closeknit.scheduler.fast_paths.cpus import CpuFastPath, StrictFastPath
from closeknit.scheduler.fast_paths.gpus import GpuFastPath
from closeknit.scheduler.fast_paths.kubelet import KubeletFastPath
from closeknit.scheduler.fit import FITS, Fit, refused_by_kubelet
from closeknit.scheduler.node_class import NodeClass
from closeknit.scheduler.summary import Summary

BEST_SCORE = 10
_MOST_CARDS = 64  # that one pod may request and still take the fast path
_MOST_CLASSES = 64
_MOST_WEIGHT = 8192  # of all equivalence classes together
_POD_NAME_KEYS = ("pod/name", "labels/io.kubernetes.pod.name")

_Needs = list[tuple[int, tuple[int, ...]]]  # each amount, with what is free on each NUMA node


class PreFilter:
    """The fast paths for one pod on one node class, in the order of the full models."""

    def __init__(self, node_class: NodeClass, pod: Pod) -> None:
        pod = pod.without(node_class.left_to_claims)
        self._node_class, self._pod = node_class, pod
        self._kubelet = KubeletFastPath(node_class, pod)
        requests = [
            make_request(pod, container, resource)
            for container in pod.containers
            for resource in gpu_counts(container, node_class.inventory.resources)
        ]
        self._has_claims = bool(node_class.dra_drivers and pod.claims)
        self._is_strict_beside_claim = bool(node_class.layout and is_strict_beside_claim(pod))
        self.needs_agent = bool(node_class.layout or requests or self._has_claims)
        counts = (one.container.limits[one.resource] for one in requests)
        self._counts_cards = sum(counts) <= _MOST_CARDS
        self._has_constraints = any(one.constraints for one in requests)  # sums know no names
        self._cards = [
            GpuFastPath(node_class, [one for one in requests if one.resource == resource])
            for resource in sorted({one.resource for one in requests if self._counts_cards})
        ]
        self._cpus: CpuFastPath | None = None
        self._strict: StrictFastPath | None = None
        self._has_strict = False
        self._needs_locality = bool(node_class.layout and strict_containers(pod))
        asked = {name for one in pod.containers for name, count in one.limits.items() if count}
        self._followed = asked & node_class.plugin_devices.by_id.keys()  # other plugins' resources
        if layout := node_class.layout:
            containers = containers_of_pod(layout, pod)
            names = [one.container.name for one in requests]
            strict = [name for name in names if containers[name].preferences.strict_hints]
            self._cpus = CpuFastPath(layout, pod, containers, strict)
            self._has_strict = bool(strict)
            # The agent follows an annotation that names a GPU, even one with no free CPUs nearby.
            if strict and self._cards and len(requests) == 1 and not requests[0].requested.source:
                self._strict = StrictFastPath(
                    node_class, layout, containers, strict[0], self._cards[0]
                )

    @cached_property
    def _refusal(self) -> Fit:
        return refused_by_kubelet(self._node_class.kubelet, self._pod)

    def fit(self, summary: Summary) -> Fit | None:
        """Return None if only the full models can tell."""
        if self._is_strict_beside_claim:
            return None
        if not self._has_claims:
            return self._count(summary)
        # A claim that is not allocated yet can only spare the pod some CPUs.
        is_open = not any(one.claim for one in self._pod.claims)
        return FITS if is_open and self._count(summary) is FITS else None

    def _count(self, summary: Summary) -> Fit | None:
        places = self._kubelet.decide(summary)
        if places is False:
            return self._refusal
        if places is None or not self._counts_cards or self._has_constraints:
            return None
        for cards in self._cards:
            fit = cards.decide(summary.cards[cards.resource], None if places is True else places)
            if fit is not FITS:
                return fit
        if not self._cpus:
            return FITS
        if not summary.pools:  # balloons are not decided by sums
            return None
        if self._needs_locality and (self._followed or summary.is_guess):
            return None
        fit = self._cpus.decide(summary.pools)
        if fit is not FITS or not self._has_strict:
            return fit
        return self._strict.decide(summary.pools, summary.cards) if self._strict else None

    def score(self, summary: Summary) -> int:
        """Return 10 if one NUMA node can hold the pod, 5 if it takes two, and so on.

        The score is halved if nothing on the node aligns CPUs with devices, or if the kubelet may
        pick devices that have no room beside them.
        """
        node_class, total = self._node_class, self._kubelet.total
        cpus = self._cpus.exclusive if self._cpus else total.cpus
        by_card = {one.resource: one for one in self._cards}
        nodes = range(len(node_class.numa))
        needs = [(cpus, summary.cpus)] if cpus else []
        for name, count in total.devices:
            if count and name not in by_card and not summary.devices[name][-1]:
                needs.append((count, summary.devices[name]))
        for name, one in by_card.items():
            if any(room := tuple(one.takes(summary.cards[name], at) for at in nodes)):
                needs.append((one.count, room))
        if not needs or len(nodes) == 1:
            return BEST_SCORE
        score = max(BEST_SCORE // _width(needs, list(nodes)), 1)
        aligns = node_class.layout or node_class.kubelet.settings.policy is not TopologyPolicy.NONE
        is_sure = aligns and not (self._followed and self._may_stray(summary, needs))
        return score if is_sure else max(score // 2, 1)

    def _may_stray(self, summary: Summary, needs: _Needs) -> bool:
        """Whether other plugins' devices may end up apart, or without free CPUs beside them."""
        places = self._kubelet.decide(summary)
        if places and not isinstance(places, bool):
            chosen = set(places.values())
        elif self._node_class.kubelet.settings.policy is not TopologyPolicy.NONE:
            return False  # the hint has several NUMA nodes, which the score counts already
        else:
            counts = dict(self._kubelet.total.devices)
            free = {name: summary.devices[name][:-1] for name in self._followed & counts.keys()}
            if all(counts[name] == sum(free[name]) for name in free):
                return False  # it gets all that are left
            chosen = {at for row in free.values() for at, count in enumerate(row) if count}
            if len(chosen) > 1 and sum(counts[name] for name in free) > 1:
                return True
        return any(room[at] < count for at in chosen for count, room in needs)


def _width(needs: _Needs, nodes: list[int]) -> int:
    """Count the NUMA nodes that the needs span, taking the most useful node each time."""
    if any(all(free[at] >= count for count, free in needs) for at in nodes):
        return 1
    width = 0
    while needs and nodes:
        nodes.remove(best := max(nodes, key=lambda at: sum(min(f[at] / n, 1) for n, f in needs)))
        needs = [(count - free[best], free) for count, free in needs if count > free[best]]
        width += 1
    return width


class EquivalenceClass:
    """Pods that get the same answer on every node, such as a Deployment's replicas."""

    def __init__(self, number: int, pod: Pod) -> None:
        self.number = number
        self.pod = replace(pod, uid="#new")  # no node holds anything of it
        self.is_new = True  # it has not been filtered yet
        self._prefilters: dict[NodeClass | None, PreFilter] = {}

    @property
    def weight(self) -> int:
        """The memory that the class takes grows with this number."""
        return len(self._prefilters) * len(self.pod.containers)

    def on(self, node_class: NodeClass) -> PreFilter:
        if (prefilter := self._prefilters.get(node_class.shared)) is None:
            if self.weight >= _MOST_WEIGHT:
                del self._prefilters[next(iter(self._prefilters))]
            prefilter = self._prefilters[node_class.shared] = PreFilter(node_class, self.pod)
        return prefilter


class EquivalenceClasses:
    """Keeps the classes that were used most recently."""

    def __init__(self) -> None:
        self._known: dict[bytes, EquivalenceClass] = {}
        self._numbers = itertools.count()
        self._reads_labels = self._reads_names = False

    def expect(self, node_class: NodeClass) -> None:
        """From now on, tell pods apart by whatever this node's balloon types ask about."""
        balloons = node_class.layout and node_class.layout.settings.balloons
        keys = {key for one in balloons.expressions() for key in one.keys} if balloons else set()
        labels = self._reads_labels or any(key.startswith("pod/labels/") for key in keys)
        names = self._reads_names or not keys.isdisjoint(_POD_NAME_KEYS)
        if (labels, names) != (self._reads_labels, self._reads_names):
            self._reads_labels, self._reads_names, self._known = labels, names, {}

    def of(self, pod: Pod) -> EquivalenceClass:
        # Only an affinity annotation or a balloon type reads labels, except for closeknit's own.
        has_say = self._reads_labels or pod.annotations or OWN_LABEL in pod.labels.items()
        labels, name = pod.labels if has_say else {}, pod.name if self._reads_names else ""
        anonymous = replace(pod, name=name, uid="", phase="", labels=labels)
        known, key = self._known, blake2b(ascii(anonymous).encode()).digest()
        pod_class = known.pop(key, None) or EquivalenceClass(next(self._numbers), pod)
        while len(known) >= _MOST_CLASSES or sum(s.weight for s in known.values()) > _MOST_WEIGHT:
            del known[next(iter(known))]
        known[key] = pod_class
        return pod_class
