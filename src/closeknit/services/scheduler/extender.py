"""kube-scheduler's three calls: filter, prioritize and bind."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import TypeVar
from weakref import WeakValueDictionary

import msgspec
from msgspec import Raw, Struct, field

from closeknit.cluster import binding
from closeknit.cluster.client import Cluster
from closeknit.cluster.errors import ClusterError
from closeknit.cluster.pod_objects import Identity, decode_pod
from closeknit.model.errors import CloseknitError, InputError
from closeknit.model.pod import Pod
from closeknit.model.traffic import Traffic
from closeknit.scheduling.fleet import Fleet
from closeknit.services.scheduler.cluster_view import ClusterView
from closeknit.services.scheduler.server import Routes

log = logging.getLogger(__name__)

T = TypeVar("T")

_WATCH_LAG_SECONDS = 0.02
_UNSEEN_SECONDS = 60.0  # after which a bind that the watch has not shown did not happen


class _Candidates(Struct, rename="pascal"):
    pod: Raw
    node_names: list[str] | None = None


class _Choice(Struct, rename="pascal"):
    pod_name: str
    pod_namespace: str
    node: str
    pod_uid: str = field(name="PodUID")


class Extender:
    def __init__(self, cluster: Cluster, fleet: Fleet, view: ClusterView) -> None:
        self._cluster, self._fleet, self._view = cluster, fleet, view
        self._unconfirmed: dict[str, asyncio.TimerHandle] = {}  # by UID
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.traffic = Traffic()

    def routes(self) -> Routes:
        verbs = {"filter": self._filter, "prioritize": self._prioritize, "bind": self._bind}
        return {f"/{verb}": partial(self._timed, verb, answer) for verb, answer in verbs.items()}

    async def _timed(
        self, verb: str, answer: Callable[[bytes], Awaitable[object]], body: bytes
    ) -> bytes:
        started = time.monotonic()
        reply = msgspec.json.encode(await answer(body))
        self.traffic.replies[verb].add(time.monotonic() - started)
        return reply

    async def _filter(self, body: bytes) -> object:
        if obstacles := self._view.obstacles():
            return {"Error": f"closeknit: {' '.join(obstacles)}"}
        pod, nodes = _candidates(body)
        if pod is None:
            return {"NodeNames": nodes}
        passing, refused = self._fleet.filter(pod, nodes, time.monotonic())
        if not passing:
            # A deletion is what makes kube-scheduler try again, and it may hear of it first.
            # If we refused the pod now, its next turn would come minutes later.
            seen = self._view.changes
            await asyncio.sleep(_WATCH_LAG_SECONDS)
            if self._view.changes != seen:
                passing, refused = self._fleet.filter(pod, nodes, time.monotonic())
        # Preemption goes by node totals, so it would evict pods to no purpose.
        return {"NodeNames": passing, "FailedAndUnresolvableNodes": refused}

    async def _prioritize(self, body: bytes) -> object:
        pod, nodes = _candidates(body)
        scores = self._fleet.scores(pod, nodes, time.monotonic()) if pod else {}
        return [{"Host": node, "Score": scores.get(node, 0)} for node in nodes]

    async def _bind(self, body: bytes) -> object:
        choice = _decode(body, _Choice)
        try:
            # Held over the write, so that the kubelet gets pods in the order that was checked.
            async with self._locks.setdefault(choice.node, asyncio.Lock()):
                await self._reserve_and_bind(choice)
        except CloseknitError as error:
            self.traffic.refusals += 1
            log.info("%s/%s is not bound: %s", choice.pod_namespace, choice.pod_name, error)
            return {"Error": f"closeknit: {error}"}
        log.info("%s/%s is bound to %s", choice.pod_namespace, choice.pod_name, choice.node)
        return {}

    async def _reserve_and_bind(self, choice: _Choice) -> None:
        if obstacles := self._view.obstacles():
            raise CloseknitError(" ".join(obstacles))
        name, namespace, uid = choice.pod_name, choice.pod_namespace, choice.pod_uid
        content = await binding.get_pod(self._cluster, namespace, name)
        if binding.kubelet_uid(content) != uid:
            raise CloseknitError("another pod has taken its name")
        if binding.node_of(content) or uid in self._view.pods.keys:
            raise CloseknitError("it has a node already")
        self._release(uid)  # from an earlier try that got no answer
        pod = _readable(content)
        annotations = self._fleet.reserve(pod, choice.node, time.monotonic()) if pod else {}
        later = asyncio.get_running_loop().call_later
        self._unconfirmed[uid] = later(_UNSEEN_SECONDS, self._release, uid)
        try:
            await binding.bind(
                self._cluster, Identity(uid, namespace, name), choice.node, annotations
            )
        except ClusterError as error:
            if error.status and error.status < HTTPStatus.INTERNAL_SERVER_ERROR:
                self._release(uid)  # otherwise the write may yet have been made
            raise

    def _release(self, uid: str) -> None:
        """Unless the watch has shown the pod, and so has taken it over."""
        if timer := self._unconfirmed.pop(uid, None):
            timer.cancel()
            if uid not in self._view.pods.keys:
                self._fleet.drop_pod(uid)


def _decode(body: bytes, into: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=into)
    except (ValueError, RecursionError) as error:
        cure = "Send what kube-scheduler sends to an extender"
        raise InputError("the request", f"makes no sense ({error})", cure) from error


def _candidates(body: bytes) -> tuple[Pod | None, list[str]]:
    asked = _decode(body, _Candidates)
    if asked.node_names is None:
        cure = "Set nodeCacheCapable: true for this extender"
        raise InputError("the request", "has no NodeNames", cure)
    return _readable(asked.pod), asked.node_names


def _readable(content: Raw) -> Pod | None:
    """A pod that the API server took and we cannot read goes where kube-scheduler would put it."""
    try:
        return decode_pod(content, "a pod")
    except InputError as error:
        log.warning("Not checking %s", error, extra={"topic": "unreadable"})
        return None
