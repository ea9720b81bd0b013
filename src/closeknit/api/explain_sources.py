"""Reads what `explain` needs of a cluster, side by side, and each thing only once."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from closeknit.agent.monitoring.status_format import (
    AgentStatus,
    ClaimSummary,
    ProblemStatus,
    Verification,
)
from closeknit.allocator.describe import PodPlan
from closeknit.api import remote
from closeknit.api.explain import read_node
from closeknit.api.explain_cluster import reported_view
from closeknit.api.explain_running import NodeView, view_of
from closeknit.host.root import Root
from closeknit.kube import dra as api
from closeknit.kube.client import Cluster
from closeknit.kube.errors import Access, ClusterError, ignoring
from closeknit.kube.node_status import read_status
from closeknit.kube.pods import BoundPod, pods_on
from closeknit.kubelet.version import minor_in
from closeknit.model import dra
from closeknit.model.errors import CloseknitError, InputError
from closeknit.model.idset import IdSet
from closeknit.model.kubelet import KubeletNode
from closeknit.model.node_paths import KUBELET_CONFIG, AgentPaths, KubeletPaths
from closeknit.report import reader

T = TypeVar("T")

_CALLS_AT_ONCE = 16
_MOST_LISTS_BY_NODE = 32  # for more nodes, one list of all pods is quicker
_MOST_AGENTS_ASKED = 8  # each takes a snapshot of its node


class Unseen(Struct, frozen=True):
    """A node of which nothing could be read."""

    why: str


class Sources:
    """What the user may not read is None or empty, and a note says so."""

    def __init__(self, cluster: Cluster, agent_namespace: str | None, notes: list[str]) -> None:
        self.cluster, self.notes, self._agent_namespace = cluster, notes, agent_namespace
        self._tasks: dict[tuple[str, str | None], asyncio.Task[Any]] = {}
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._agents_asked = 0

    async def _once(
        self, what: str, node: str | None, read: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        if (what, node) not in self._tasks:
            self._tasks[what, node] = asyncio.create_task(read())
        found: T = await self._tasks[what, node]
        return found

    async def _allowed(
        self, what: str, node: str | None, call: Callable[[], Coroutine[Any, Any, T]]
    ) -> T | None:
        async def read() -> T | None:
            async with self._turns:
                with ignoring(HTTPStatus.NOT_FOUND):  # a node may have been deleted
                    return await remote.if_allowed(call(), self.notes)
            return None

        return await self._once(what, node, read)

    async def nodes(self, name: str | None = None) -> list[dra.Node] | None:
        return await self._allowed("nodes", name, lambda: api.list_nodes(self.cluster, name))

    async def reports(self) -> Mapping[str, Mapping[str, str]]:
        async def read() -> dict[str, Mapping[str, str]]:
            return {name: texts async for name, texts in reader.each_annotations(self.cluster)}

        return await self._allowed("reports", None, read) or {}

    async def report(self, node: str) -> Mapping[str, str]:
        async def read() -> Mapping[str, str]:
            return await reader.annotations_or_none(self.cluster, node) or {}

        return await self._allowed("reports", node, read) or {}

    async def pods(self, nodes: Collection[str]) -> dict[str, Sequence[BoundPod]]:
        """Return the live pods by node."""

        async def on(node: str | None) -> list[BoundPod] | None:
            return await self._allowed("pods", node, lambda: pods_on(self.cluster, node))

        lists = await asyncio.gather(
            *map(on, nodes if len(nodes) <= _MOST_LISTS_BY_NODE else [None])
        )
        if None in lists:
            return {}
        by_node: dict[str, list[BoundPod]] = {name: [] for name in nodes}
        for one in (one for listed in lists for one in listed or ()):
            by_node.get(one.node, []).append(one)
        return {**by_node}

    async def view(self, node: str) -> NodeView | Unseen:
        return await self._once("view", node, lambda: self._view(node))

    async def _view(self, node: str) -> NodeView | Unseen:
        texts, doubt = await asyncio.gather(self.report(node), self._why_outdated(node))
        try:
            if not (view := reported_view(node, texts)):
                return await self._from_agent(node)
            doubts = (f"The node's report may be out of date: {doubt}.",) if doubt else ()
            return replace(view, doubts=doubts)
        except CloseknitError as error:
            return Unseen(_why_unseen(node, error))

    async def _why_outdated(self, node: str) -> str | None:
        async with self._turns:
            return await remote.why_outdated(self.cluster, node, self._agent_namespace)

    async def kubelet(self, node: str) -> KubeletNode | Unseen:
        """This part of the view takes only one command in the agent's pod."""
        try:
            if report := remote.reported(node, await self.report(node)):
                return report.kubelet_node
            taken = await self._snapshot(node)
            return taken if isinstance(taken, Unseen) else taken[1]
        except CloseknitError as error:
            return Unseen(_why_unseen(node, error))

    async def _from_agent(self, node: str) -> NodeView | Unseen:
        if isinstance(pod := await self._agent(node), Unseen):
            return pod
        taken, status = await asyncio.gather(
            self._snapshot(node),
            remote.run_in_agent(self.cluster, pod, ["status", "--output=json"]),
        )
        if isinstance(taken, Unseen):
            return taken
        view = view_of(*taken, AgentPaths())
        try:
            return replace(view, status=_status_of(status.stdout))
        except (ValueError, RecursionError):
            return replace(view, doubts=(*view.doubts, "The node's agent gave no status."))

    async def _agent(self, node: str) -> remote.AgentPod | Unseen:
        async def find() -> remote.AgentPod | Unseen:
            self._agents_asked += 1
            if self._agents_asked > _MOST_AGENTS_ASKED:
                fix = "Name this pod alone to ask its agent."
                return Unseen(f"The node {node} has no report. {fix}")
            return await remote.agent_on(self.cluster, node, self._agent_namespace)

        return await self._once("agent", node, find)

    async def _snapshot(self, node: str) -> tuple[Root, KubeletNode] | Unseen:
        return await self._once("snapshot", node, lambda: self._take_snapshot(node))

    async def _take_snapshot(self, node: str) -> tuple[Root, KubeletNode] | Unseen:
        from closeknit.host.files.archive import unpack_bytes

        if isinstance(pod := await self._agent(node), Unseen):
            return pod
        snapshot, (config, paths) = await asyncio.gather(
            remote.run_in_agent(self.cluster, pod, ["snapshot", "-"]), self._kubelets_settings(node)
        )
        if snapshot.status:
            said = snapshot.stderr.strip().rpartition("\n")[2]
            return Unseen(f"The node {node} has no report, and its agent says: {said}")
        where = f"The snapshot of {node}"
        tree = unpack_bytes(snapshot.stdout, where)
        if config:
            tree.add_file(KUBELET_CONFIG, config)
        root = Root(where, tree=tree)
        return root, read_node(root, paths, [])

    async def _kubelets_settings(self, node: str) -> tuple[bytes, KubeletPaths]:
        """Without a report, the agent's pod has neither the kubelet's file nor its release."""
        config, paths = b"", KubeletPaths()
        with suppress(ClusterError):
            minor = minor_in((await read_status(self.cluster, node)).node_info.kubelet_version)
            paths = KubeletPaths(kubelet_version=f"1.{minor}" if minor else None)
        with suppress(ClusterError):  # the kubelet's settings then count as not certain
            configz = Access("get", f"api/v1/nodes/{quote(node, safe='')}/proxy/configz", api="")
            config = bytes(await self.cluster.call(configz, msgspec.Raw))
        return config, paths


def _why_unseen(node: str, error: CloseknitError) -> str:
    if isinstance(error, InputError) and error.where != "--node":
        return str(error)
    cause = error.cause if isinstance(error, ClusterError) else getattr(error, "problem", error)
    is_forbidden = isinstance(error, ClusterError) and error.status == HTTPStatus.FORBIDDEN
    cause = "you may not find its agent's pod, or run commands there" if is_forbidden else cause
    return (
        f"No report of the node {node} was found, and {cause}. Set the chart's reporter.enabled, "
        "or name the agent's namespace with --agent-namespace."
    )


class _Verified(Struct):
    name: str
    verified_against: str | None = None
    local_memory_ratio: float | None = None


class _VerifiedPod(Struct):
    name: str
    containers: list[_Verified]


class _Verifications(Struct):
    pods: list[_VerifiedPod]


class _StatusDocument(Struct):
    """The promised keys of `status -o json`, which an agent of any release prints."""

    version: str
    pods: tuple[PodPlan, ...]
    claims: tuple[ClaimSummary, ...] = ()
    problems: tuple[ProblemStatus, ...] = ()


def _status_of(content: bytes) -> AgentStatus:
    found = msgspec.json.decode(
        content, type=_StatusDocument, dec_hook=lambda _, ids: IdSet.of(ids)
    )
    verifications = tuple(
        Verification(
            pod=pod.name,
            container=one.name,
            against=one.verified_against,
            local_memory=one.local_memory_ratio,
        )
        for pod in msgspec.json.decode(content, type=_Verifications).pods
        for one in pod.containers
    )
    fields = msgspec.structs.asdict(found)
    return AgentStatus(**fields, parts=(), gpus=(), verifications=verifications)
