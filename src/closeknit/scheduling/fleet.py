"""Every node of the cluster, and the scheduler's three questions: where, where best, and bind."""

from collections.abc import Sequence
from itertools import count
from math import inf
from weakref import WeakValueDictionary

from msgspec.structs import replace

from closeknit.admission.verdict import Verdict
from closeknit.model.errors import InputError
from closeknit.model.pod import Pod
from closeknit.scheduling.arrival import arrive
from closeknit.scheduling.fit import NO_STATE, STALE, UNDECIDED, Fit, NoRoomError
from closeknit.scheduling.kind import Formats, Kind
from closeknit.scheduling.node import RESERVED_FOR, Node, Report, Resident
from closeknit.scheduling.shape import Shape, shape_key
from closeknit.scheduling.state import State

__all__ = ["Fit", "Fleet", "NoRoomError"]

_MOST_SHAPES = 64
_MOST_ANSWERS = 16  # for each node


class Fleet:
    """Not for several threads. `now` is in seconds, from any one clock."""

    def __init__(self, formats: Formats) -> None:
        self._formats = formats
        self._nodes: dict[str, Node] = {}
        self._homes: dict[str, str] = {}  # pod UID -> node
        self._kinds: WeakValueDictionary[str, Kind] = WeakValueDictionary()  # by setup text
        self._shapes: dict[bytes, Shape] = {}  # the last used is last
        self._numbers = count()

    def set_report(self, node: str, setup: str, usage: str, now: float) -> None:
        """Raise InputError for texts that are of no use; the node then has no state."""
        where = f"The report of node {node}"
        try:
            if (kind := self._kinds.get(setup)) is None:
                kind = Kind(self._formats.decode_setup(setup, where), self._formats, where)
                self._kinds[setup] = kind
            report = Report.read(kind, usage, where)
        except InputError:
            self.drop_report(node)
            raise
        except Exception as error:  # each part is well formed, but the models choke on the whole
            self.drop_report(node)
            problem = f"contradicts itself ({type(error).__name__})"
            raise InputError(where, problem, "Restart the node's agent") from error
        self._node(node).set_report(report)

    def drop_report(self, node: str) -> None:
        if entry := self._nodes.get(node):
            entry.set_report(None)
            self._forget_if_empty(node)

    def put_pod(self, node: str, pod: Pod, now: float) -> None:
        """For every live pod that is bound, and again when it changes. Confirms a reservation."""
        if self._homes.get(pod.uid, node) != node:
            self.drop_pod(pod.uid)
        entry, resident = self._node(node), Resident.of(pod)
        if before := entry.pods.get(pod.uid):
            resident.running_since = before.running_since
            resident.was_reported = before.was_reported
        if pod.phase == "Running" and resident.running_since == inf:
            resident.running_since = now
        if resident != before or pod.uid in entry.reservations:
            entry.put(pod.uid, resident)
            self._homes[pod.uid] = node

    def drop_pod(self, uid: str) -> None:
        if (node := self._homes.pop(uid, None)) is not None:
            self._nodes[node].drop(uid)
            self._forget_if_empty(node)

    def fits(self, pod: Pod, nodes: Sequence[str], now: float) -> dict[str, Fit]:
        shape = self._shape(pod)
        fits = {name: self._fit(shape, name, now) for name in nodes}
        return {
            name: replace(fit, score=self._score(shape, name, fit)) for name, fit in fits.items()
        }

    def filter(
        self, pod: Pod, nodes: Sequence[str], now: float
    ) -> tuple[list[str], dict[str, str]]:
        """Return the nodes that pass, and why each of the others does not."""
        shape = self._shape(pod)
        fits = {name: self._fit(shape, name, now) for name in nodes}
        barred = {Verdict.REFUSED}
        if any(fit.verdict is Verdict.ADMITTED for fit in fits.values()):
            barred.add(Verdict.SOMETIMES)
        refused = {name: fit.reason for name, fit in fits.items() if fit.verdict in barred}
        return [name for name in fits if name not in refused], refused

    def scores(self, pod: Pod, nodes: Sequence[str], now: float) -> dict[str, int]:
        shape = self._shape(pod)
        return {name: self._score(shape, name, self._fit(shape, name, now)) for name in nodes}

    def reserve(self, pod: Pod, node: str, now: float) -> dict[str, str]:
        """Count the pod, and return the annotations for its Binding. Raise NoRoomError."""
        if (home := self._homes.get(pod.uid)) is not None:
            if pod.uid not in self._nodes[home].reservations:
                raise NoRoomError(f"it is already bound to {home}")
            self.drop_pod(pod.uid)
        fit, annotations = self._decide(pod, node, now)
        if fit.verdict is Verdict.REFUSED:
            raise NoRoomError(fit.reason)
        resident = Resident.of(replace(pod, annotations={**pod.annotations, **annotations}))
        self._node(node).put(pod.uid, resident, now + RESERVED_FOR)
        self._homes[pod.uid] = node
        return annotations

    def _decide(self, pod: Pod, name: str, now: float) -> tuple[Fit, dict[str, str]]:
        """Always by the full models."""
        try:
            node = self._current(name, now)
            if not (node and (report := node.report)) or now >= node.stale_at:
                return NO_STATE, {}
            arrival = arrive(report.kind, node.state(report), pod)
        except Exception:  # as in `_fit`
            return UNDECIDED, {}
        claims = [claim for claim in arrival.after.claims if claim.key.pod_uid == pod.uid]
        if not (claims and report.kind.fractions and arrival.fit.verdict is Verdict.ADMITTED):
            return arrival.fit, {}
        return arrival.fit, self._formats.write_orders(pod, claims, report.kind.stock)

    def _fit(self, shape: Shape, name: str, now: float) -> Fit:
        try:
            node = self._current(name, now)
            if not (node and (report := node.report)):
                return NO_STATE
            if now >= node.stale_at:
                return STALE
            if (digest := node.digest) is None:
                return UNDECIDED
            if fit := node.answers.get(shape.number):
                return fit
            screen = shape.on(report.kind)
            if fit := screen.fit(digest):
                return fit
            state = node.state(report) if screen.needs_agent else State(digest.assignments)
            fit = arrive(report.kind, state, shape.pod).fit
        except Exception as error:  # one odd node or pod must not stop the scheduling of the rest
            return Fit(Verdict.UNDECIDED, f"{UNDECIDED.reason} ({type(error).__name__})")
        if len(node.answers) >= _MOST_ANSWERS:
            del node.answers[next(iter(node.answers))]
        node.answers[shape.number] = fit
        return fit

    def _score(self, shape: Shape, name: str, fit: Fit) -> int:
        node = self._nodes.get(name)
        if fit.verdict is not Verdict.ADMITTED or not (node and node.report and node.digest):
            return 0
        return shape.on(node.report.kind).score(node.digest)

    def _current(self, name: str, now: float) -> Node | None:
        node = self._nodes.get(name)
        if node and now >= node.valid_until:
            for uid in node.expired(now):
                self.drop_pod(uid)
            node.refresh(now)
        return node

    def _shape(self, pod: Pod) -> Shape:
        key = shape_key(pod)
        shape = self._shapes.pop(key, None) or Shape(next(self._numbers), pod)
        self._shapes[key] = shape
        if len(self._shapes) > _MOST_SHAPES:
            del self._shapes[next(iter(self._shapes))]
        return shape

    def _node(self, name: str) -> Node:
        return self._nodes.get(name) or self._nodes.setdefault(name, Node())

    def _forget_if_empty(self, name: str) -> None:
        if not ((node := self._nodes[name]).report or node.pods):
            del self._nodes[name]
