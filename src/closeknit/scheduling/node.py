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
    expires: float = inf  # of a reservation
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
    __slots__ = ("answers", "digest", "pods", "report", "stale_at", "valid_until")

    def __init__(self) -> None:
        self.report: Report | None = None
        self.pods: dict[str, Resident] = {}  # in order of arrival
        self.digest: Digest | None = None
        self.answers: dict[int, Fit] = {}  # of the full models, by the number of a pod's shape
        self.stale_at = inf
        self.valid_until = -inf  # the three above are

    def touch(self) -> None:
        self.valid_until = -inf

    def note_reported(self, uid: str) -> None:
        if self.report and uid in self.report.traces:
            self.pods[uid].was_reported = True

    def expired(self, now: float) -> list[str]:
        """Reservations that neither the API server nor the node has a pod for."""
        shown = self.report.traces if self.report else {}
        return [uid for uid, pod in self.pods.items() if pod.expires <= now and uid not in shown]

    def refresh(self, now: float) -> None:
        self.digest, self.answers, self.stale_at = None, {}, inf
        ends = (pod.expires for pod in self.pods.values() if pod.expires > now)
        self.valid_until = min(ends, default=inf)
        if (report := self.report) is None:
            return
        awaited = self._awaited(report)
        # One that was there before is between two runs of a container.
        starts = (pod.running_since for pod in awaited if not pod.was_reported)
        self.stale_at = min(starts, default=inf) + STALE_AFTER
        is_current = not awaited and report.traces.keys() <= self.pods.keys()
        self.digest = report.digest if is_current else digest_of(report.kind, self.state(report))

    def state(self, report: Report) -> State:
        kind = report.kind
        usage = kind.formats.decode_usage(report.text, "a report")
        state = state_of(kind, usage, report.traces.keys() - self.pods.keys())
        for pod in self._awaited(report):
            state = arrive(kind, state, _POD.decode(pod.text), is_last=False).after
        return state

    def _awaited(self, report: Report) -> list[Resident]:
        return [pod for uid, pod in self.pods.items() if report.lacks(uid, pod)]
