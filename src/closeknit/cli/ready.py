"""`closeknit ready` is the chart's test."""

from typing import TYPE_CHECKING

import click

from closeknit.cli.common import Command, Exit, show
from closeknit.cli.options.daemon import kubeconfig_option, seconds_option
from closeknit.model import wording

if TYPE_CHECKING:
    from collections.abc import Iterator

    from closeknit.api.rollout import Rollout

_MOST_NODES = 20


@click.command(
    "ready",
    cls=Command,
    statuses={
        Exit.YES: "Every agent is up to date and ready.",
        Exit.NO: "An agent is not, or no node has one.",
        Exit.BAD_INPUT: "Bad input, or the API server refuses or does not answer.",
    },
    examples=["closeknit ready kube-system/closeknit-agent --kubeconfig admin.conf"],
)
@click.argument("daemon_set", metavar="NAMESPACE/NAME")
@kubeconfig_option
@seconds_option("--timeout", default=120, help="How long to wait for the agents.")
def command(daemon_set: str, kubeconfig: str | None, timeout: int) -> None:
    """Wait until every agent of a DaemonSet is ready, and name the nodes of those that are not."""
    from closeknit.api.remote import ask
    from closeknit.api.rollout import await_rollout
    from closeknit.model.kinds import ClusterChoice

    choice = ClusterChoice(kubeconfig=kubeconfig)
    rollout = ask(choice, lambda cluster: await_rollout(cluster, daemon_set, timeout))
    show(_lines(rollout))
    click.get_current_context().exit(Exit.YES if rollout.is_done else Exit.NO)


def _lines(rollout: "Rollout") -> "Iterator[str]":
    if not rollout.wanted:
        yield "No node has an agent. Check the DaemonSet's nodeSelector, affinity and tolerations."
        return
    agents = wording.count(rollout.wanted, "agent")
    yield f"Ready: {rollout.ready:,} of {agents}. Up to date: {rollout.updated:,}."
    for pod in rollout.unready[:_MOST_NODES]:
        if pod.is_running:
            yield f"{pod.node}: the agent is not ready. See `closeknit status --node {pod.node}`."
        else:
            command = f"kubectl describe pod -n {pod.namespace} {pod.name}"
            yield f"{pod.node}: the agent's pod is {pod.state}. See `{command}`."
    if len(rollout.unready) > _MOST_NODES:
        yield "`closeknit nodes --all` lists the others."
    if rollout.created < rollout.wanted:
        command = f"kubectl describe daemonset -n {rollout.namespace} {rollout.name}"
        yield f"Some nodes have no pod. See `{command}`."
