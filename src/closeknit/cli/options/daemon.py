"""Options of the commands that run in a cluster."""

import click

from closeknit.cli.common import Exit

DAEMON_STATUSES = {
    Exit.YES: "Stopped by a signal. A missing peer is waited for, and is no cause to exit.",
    Exit.BAD_INPUT: "Bad input at the start.",
}

kubeconfig_option = click.option(
    "--kubeconfig",
    metavar="FILE",
    help="How to reach the API server. By default $KUBECONFIG, or the pod's service account.",
)

http_option = click.option(
    "--http", metavar="ADDRESS", help="Serve /metrics, /healthz and /readyz, as at :8891."
)

log_format_option = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="The format of the log on standard error.",
)
