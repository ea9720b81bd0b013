"""`closeknit retire` is the chart's step before an uninstall."""

import click

from closeknit.cli.common import Command, Exit, show
from closeknit.cli.options.daemon import kubeconfig_option, seconds_option


@click.command(
    "retire",
    cls=Command,
    statuses={
        Exit.YES: "The DaemonSet is deleted.",
        Exit.BAD_INPUT: "Bad input, or the API server refuses or does not answer.",
    },
    examples=["closeknit retire kube-system/closeknit-agent --kubeconfig admin.conf"],
)
@click.argument("daemon_set", metavar="NAMESPACE/NAME")
@kubeconfig_option
@seconds_option(
    "--timeout",
    default=120,
    help="How long to wait for the agents. A node that is down never answers.",
)
def command(daemon_set: str, kubeconfig: str | None, timeout: int) -> None:
    """Delete the agents' DaemonSet, and wait while each agent puts its node back.

    The agents need their rights for that, so run this before you delete their account.
    """
    import asyncio

    from closeknit.api.rollout import retire

    if asyncio.run(retire(daemon_set, kubeconfig, timeout)):
        show(["Every agent has ended."])
    else:
        show(
            [
                f"Some agents have not ended in {timeout} s.",
                "An agent with DRA claims stays until their pods have ended, as its log says.",
                "Run `closeknit cleanup` on the nodes of any others.",
            ]
        )
