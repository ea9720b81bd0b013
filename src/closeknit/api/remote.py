"""Reaches a node from anywhere: by its report, or by its agent's pod."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from closeknit.agent.monitoring.status_format import AgentStatus, PartStatus, Verification
from closeknit.agent.monitoring.status_pods import with_pods
from closeknit.kube.client import Cluster
from closeknit.kube.errors import Access, ClusterError, ignoring
from closeknit.kube.kubeconfig import read_connection
from closeknit.kube.pod_exec import Ended, run_in_pod
from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.model.kinds import ClusterChoice
from closeknit.model.machine import Machine
from closeknit.report import node_report, reader
from closeknit.report.node import NodeReport
from closeknit.report.node_report import HARDWARE, OVERVIEW, SETUP, USAGE
from closeknit.report.overview_wire import Health
from closeknit.scheduler.arrival import state_of
from closeknit.scheduler.node_class import NodeClass

T = TypeVar("T")

_AGENTS = "app.kubernetes.io/name=closeknit,app.kubernetes.io/component=agent"
_CONTAINER = "agent"


class AgentPod(Struct, frozen=True):
    namespace: str
    name: str
    node: str
    state: str  # as `kubectl get pods` shows it
    is_ready: bool

    @property
    def is_running(self) -> bool:
        return self.state == "Running"


def connect(choice: ClusterChoice) -> Cluster:
    return Cluster(read_connection(choice.kubeconfig, choice.context, tries_home=True))


def ask(choice: ClusterChoice, question: Callable[[Cluster], Awaitable[T]]) -> T:
    """Connect as kubectl would, and return the answer."""

    async def connected() -> T:
        cluster = connect(choice)
        try:
            return await question(cluster)
        finally:
            await cluster.close()

    return asyncio.run(connected())


async def if_allowed(call: Awaitable[T], notes: list[str]) -> T | None:
    """Return None, with a note, if the user lacks the right."""
    try:
        return await call
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        notes.append(f"Left out of the answer: {error}")
        return None


async def agent_pods(cluster: Cluster, namespace: str | None, node: str = "") -> list[AgentPod]:
    """List them in the namespace, else in all, else in the context's. Raise ClusterError."""
    selectors = {"labelSelector": _AGENTS} | (
        {"fieldSelector": f"spec.nodeName={node}"} if node else {}
    )

    async def within(scope: str) -> list[AgentPod]:
        return [
            AgentPod(
                row["Namespace"],
                str(row.get("Name")),
                str(row.get("Node")),
                str(row.get("Status")),
                is_ready=len(set(str(row.get("Ready")).split("/"))) == 1,
            )
            async for row in cluster.rows(Access("list", "pods", namespace=scope), selectors)
        ]

    try:
        return await within(namespace or "")
    except ClusterError as error:
        if namespace or error.status != HTTPStatus.FORBIDDEN:
            raise
        with ignoring(HTTPStatus.FORBIDDEN):
            if found := await within(cluster.namespace):
                return found
        fix = "Give the agent's namespace with -n, or allow the verb list on pods"
        raise ClusterError(error.cause, fix, error.status) from error


async def run_on_node(
    cluster: Cluster, node: str, namespace: str | None, arguments: list[str]
) -> Ended:
    """Run `closeknit ARGUMENTS` in the pod of the node's agent."""
    return await run_in_agent(cluster, await agent_on(cluster, node, namespace), arguments)


async def agent_on(cluster: Cluster, node: str, namespace: str | None) -> AgentPod:
    """Raise InputError unless the node has one agent, and that one runs."""
    pods = await agent_pods(cluster, namespace, node)
    if not pods:
        await reader.check_exists(cluster, node)
        fix = "Check the DaemonSet's nodeSelector and tolerations, or run this on the node"
        raise InputError("--node", f"no pod of closeknit's agent is on {node}", fix)
    # Anybody may give a pod these labels, so no guess is made between namespaces.
    if len(spaces := sorted({one.namespace for one in pods})) > 1:
        problem = f"{node} has agents in the namespaces {wording.listing(spaces)}"
        raise InputError("--node", problem, "Choose one with -n")
    if not (pod := max(pods, key=lambda one: one.is_running)).is_running:
        fix = f"See `kubectl describe pod -n {pod.namespace} {pod.name}`, and its log if it has one"
        raise InputError("--node", f"the agent's pod on {node} is {pod.state}", fix)
    return pod


async def run_in_agent(cluster: Cluster, pod: AgentPod, arguments: list[str]) -> Ended:
    return await run_in_pod(cluster, pod.namespace, pod.name, _CONTAINER, ["closeknit", *arguments])


async def report_texts(cluster: Cluster, node: str) -> Mapping[str, str]:
    """Return the node's annotations, or none if the user may not read them."""
    with ignoring(HTTPStatus.FORBIDDEN):
        return await reader.annotations_of(cluster, node)
    return {}


def where_of(node: str) -> str:
    return f"The report of node {node}"


def reported(node: str, texts: Mapping[str, str]) -> NodeReport | None:
    """Return the report, with all of the machine that it has. Raise InputError."""
    if not texts.keys() >= {SETUP, USAGE}:
        return None
    setup = node_report.decode_setup(texts[SETUP], where := where_of(node))
    if HARDWARE in texts:
        machine = node_report.decode_hardware(texts[HARDWARE], where, setup.machine)
        setup = replace(setup, machine=machine)
    return NodeReport(setup, node_report.decode_usage(texts[USAGE], where))


def reported_machine(node: str, texts: Mapping[str, str]) -> Machine | None:
    """Return None unless the report has the whole machine."""
    report = reported(node, texts) if HARDWARE in texts else None
    return report.setup.machine if report else None


async def reported_status(
    cluster: Cluster, node: str, namespace: str | None, texts: Mapping[str, str]
) -> tuple[AgentStatus, Machine] | None:
    """Return None unless the report has the whole status."""
    if not ((report := reported(node, texts)) and (status := status_in(node, texts, report))):
        return None
    if doubt := await why_outdated(cluster, node, namespace):
        part = PartStatus("Node report", f"may be out of date: {doubt}.", fine=False)
        status = replace(status, parts=(part, *status.parts))
    return status, report.setup.machine


def status_in(node: str, texts: Mapping[str, str], report: NodeReport) -> AgentStatus | None:
    if OVERVIEW not in texts:
        return None
    health = node_report.decode_overview(texts[OVERVIEW], where_of(node)).health
    state = state_of(NodeClass(report.setup, where_of(node)), report.usage).node
    status = with_pods(msgspec.convert(health, AgentStatus, from_attributes=True), state)
    return replace(status, verifications=_verifications(status, health) if state.policy else ())


def _verifications(status: AgentStatus, health: Health) -> tuple[Verification, ...]:
    otherwise, usual = health.verified_otherwise, health.verified_against
    return tuple(
        Verification(
            pod=pod.name,
            container=one.name,
            against=otherwise.get(f"{pod.name}/{one.name}", usual),
        )
        for pod in status.pods
        for one in pod.containers
    )


async def why_outdated(cluster: Cluster, node: str, namespace: str | None) -> str | None:
    states, pods = await asyncio.gather(
        if_allowed(node_states(cluster, {"fieldSelector": f"metadata.name={node}"}), []),
        if_allowed(agent_pods(cluster, namespace, node), []),
    )
    return why_stale((states or {}).get(node), pods or [])


async def node_states(cluster: Cluster, selectors: Mapping[str, str]) -> dict[str, str]:
    """Return each node's status, as `kubectl get nodes` shows it."""
    rows = cluster.rows(Access("list", "nodes"), {**selectors, "includeObject": "None"})
    return {str(row.get("Name")): str(row.get("Status")) async for row in rows}


def why_stale(node_state: str | None, agents: list[AgentPod]) -> str | None:
    """An agent that dies leaves its last report behind."""
    if node_state and not node_state.startswith("Ready"):
        return f"the node is {node_state.partition(',')[0]}"
    if agents and not any(one.is_running for one in agents):
        return f"the agent's pod is {agents[0].state}"
    return None
