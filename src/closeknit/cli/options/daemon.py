"""Options of the commands that run in a cluster, and the GPU_* variables of Intel's labeler."""

import os
import re
from functools import partial

import click

from closeknit.cli.common import Exit, note
from closeknit.gpu.settings import LabelSettings

DAEMON_STATUSES = {
    Exit.YES: "Stopped by a signal. The daemon waits for a missing peer, and does not exit.",
    Exit.BAD_INPUT: "Bad input at start-up.",
}

kubeconfig_option = click.option(
    "--kubeconfig",
    metavar="FILE",
    help="How to reach the API server. By default $KUBECONFIG, or the pod's service account.",
)

seconds_option = partial(click.option, type=click.IntRange(0), show_default=True, metavar="SECONDS")

http_option = click.option(
    "--http", metavar="ADDRESS", help="Serve /metrics, /healthz and /readyz, such as at :8891."
)

log_format_option = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="The format of the log on standard error.",
)

LABEL_VARIABLES = {
    "GPU_MEMORY_OVERRIDE": "Bytes for each GPU whose memory cannot be read.",
    "GPU_MEMORY_RESERVED": "Bytes to subtract from each GPU whose memory was read.",
    "GPU_PCI_GROUPING_LEVEL": "How many leading parts of a PCI path make a group in pci-groups.",
}


def label_settings() -> LabelSettings:
    return LabelSettings(
        memory_override=_variable("GPU_MEMORY_OVERRIDE"),
        memory_reserved=_variable("GPU_MEMORY_RESERVED"),
        pci_grouping_level=_variable("GPU_PCI_GROUPING_LEVEL"),
    )


def _variable(name: str) -> int:
    """Read a number. A bad value counts as 0, as in Intel's labeler, and gets a note."""
    text = os.environ.get(name) or "0"
    if re.fullmatch(r"[0-9]{1,20}", text) and int(text) < 1 << 64:
        return int(text)
    note(f"{name}={text[:40]!r} counts as 0. Give a plain decimal number, with no unit.")
    return 0
