"""Options of the commands that run in a cluster."""

import click

kubeconfig_option = click.option(
    "--kubeconfig", metavar="FILE", help="By default $KUBECONFIG, or the pod's service account."
)

http_option = click.option(
    "--http", metavar="ADDRESS", help="Serve /metrics, /healthz and /readyz, as at :8891."
)

log_format_option = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="Of the log on standard error.",
)
