"""One node: its last report, put right by the pods that have come and gone since.

The report is kept as text and the pods as JSON, since only the digest is needed often.
"""

from collections.abc import Mapping
from math import inf

import msgspec
from msgspec import Struct

from closeknit.model.pod import CPU, MILLI, Pod, Qos, Role, is_extended
from closeknit.scheduling.arrival import arrive
from closeknit.scheduling.digest import Digest, digest_of
from closeknit.scheduling.fit import Fit
from closeknit.scheduling.kind import Kind
from closeknit.scheduling.state import State, state_of

STALE_AFTER = 60.0  # seconds for which a pod may run without showing in the report
RESERVED_FOR = 300.0  # seconds for which a reservation waits to be confirmed

_POD = msgspec.json.Decoder(Pod)


class Resident(Struct, gc=False):
    text: bytes
    containers: int  # that keep running
    is_guaranteed: bool  # as the kubelet's managers see it
    has_whole_cpus: bool
    devices: tuple[str, ...]
    running_since: float = inf
    was_reported: bool = False

    @staticmethod
    def of(pod: Pod) -> "Resident":
        cpus = (one.in_force.get(CPU, 0) for one in pod.containers)
        limits = (item for one in pod.containers for item in one.limits.items())
        return Resident(
            msgspec.json.encode(msgspec.structs.replace(pod, phase="")),
            sum(one.role is not Role.INIT for one in pod.containers),
            pod.qos is Qos.GUARANTEED and not pod.has_pod_level_resources,
            any(cpu and not cpu % MILLI for cpu in cpus),
            tuple({name for name, count in limits if count and is_extended(name)}),
        )


class _Trace(Struct, gc=False):
    """What a report has of one pod. Its parts can come minutes apart, while images are pulled."""

    admitted: bool = False
    claimed: bool = False
    placed: int = 0


class Report(Struct, frozen=True):
    kind: Kind
    text: str
    traces: Mapping[str, _Trace]
    digest: Digest

    @staticmethod
    def read(kind: Kind, text: str, where: str) -> "Report":
        usage = kind.formats.decode_usage(text, where)
        traces = {uid: _Trace(admitted=True) for uid in usage.assignments.pods}
        for claim in usage.claims:
            traces.setdefault(claim.key.pod_uid, _Trace()).claimed = True
        for placed in usage.placed:
            traces.setdefault(placed.workload.pod_uid, _Trace()).placed += 1
        digest = digest_of(kind, state_of(kind, usage))
        return Report(kind, text, traces, digest)

    def lacks(self, uid: str, pod: Resident) -> bool:
        """Whether the pod takes something that is not shown."""
        kind, trace = self.kind, self.traces.get(uid) or _Trace()
        settings = kind.kubelet.settings
        if kind.policy and trace.placed < pod.containers:
            return True
        has_cards = any(name in kind.stock.resources for name in pod.devices)
        if kind.fractions and has_cards and not trace.claimed:
            return True
        pinned = settings.static_memory or (settings.static_cpus and pod.has_whole_cpus)
        has_devices = any(name in kind.places for name in pod.devices)
        return not trace.admitted and (has_devices or (pinned and pod.is_guaranteed))


class Node:
    __slots__ = (
        "_awaited", "_shown", "answers", "digest", "pods", "report", "reservations", "stale_at",
        "valid_until",
    )  # fmt: skip

    def __init__(self) -> None:
        self.report: Report | None = None
        self.pods: dict[str, Resident] = {}  # in order of arrival
        self.reservations: dict[str, float] = {}  # when each expires
        self._awaited: set[str] = set()  # pods that the report lacks
        self._shown = 0  # how many of the report's pods are alive
        self.digest: Digest | None = None
        self.answers: dict[int, Fit] = {}  # of the full models, by the number of a pod's shape
        self.stale_at = inf
        self.valid_until = -inf  # the three above are; then it needs a `refresh`

    def set_report(self, report: Report | None) -> None:
        self.report, self._awaited, self._shown, self.valid_until = report, set(), 0, -inf
        for uid in self.pods:
            self._look_up(uid)

    def put(self, uid: str, pod: Resident, reserved_until: float | None = None) -> None:
        self._forget(uid)
        self.pods[uid] = pod
        self._look_up(uid)
        if reserved_until is not None:
            self.reservations[uid] = reserved_until

    def drop(self, uid: str) -> None:
        self._forget(uid)
        del self.pods[uid]

    def _forget(self, uid: str) -> None:
        self.reservations.pop(uid, None)
        self._awaited.discard(uid)
        if uid in self.pods and self.report and uid in self.report.traces:
            self._shown -= 1
        self.valid_until = -inf

    def _look_up(self, uid: str) -> None:
        if (report := self.report) is None:
            return
        if uid in report.traces:
            self.pods[uid].was_reported = True
            self._shown += 1
        if report.lacks(uid, self.pods[uid]):
            self._awaited.add(uid)

    def expired(self, now: float) -> list[str]:
        """Reservations that neither the API server nor the node has a pod for."""
        shown = self.report.traces if self.report else {}
        return [uid for uid, end in self.reservations.items() if end <= now and uid not in shown]

    def refresh(self, now: float) -> None:
        self.digest, self.answers, self.stale_at = None, {}, inf
        self.valid_until = min([inf, *(end for end in self.reservations.values() if end > now)])
        if (report := self.report) is None:
            return
        if not self._awaited and self._shown == len(report.traces):
            self.digest = report.digest
            return
        # One that was there before is between two runs of a container.
        unseen = (pod for uid in self._awaited if not (pod := self.pods[uid]).was_reported)
        self.stale_at = min((pod.running_since for pod in unseen), default=inf) + STALE_AFTER
        self.digest = digest_of(report.kind, self.state(report))

    def state(self, report: Report) -> State:
        kind = report.kind
        usage = kind.formats.decode_usage(report.text, "A node's report")
        state = state_of(kind, usage, report.traces.keys() - self.pods.keys())
        for uid, pod in self.pods.items():
            if uid in self._awaited:
                state = arrive(kind, state, _POD.decode(pod.text), is_last=False).after
        return state
