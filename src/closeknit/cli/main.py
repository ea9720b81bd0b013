"""The `closeknit` command."""

from importlib import import_module

import click

from closeknit import __version__

COMMANDS = (
    "agent",
    "cleanup",
    "demo",
    "doctor",
    "explain",
    "gpu-plugin",
    "labels",
    "nri-policy",
    "plan",
    "restore",
    "scheduler",
    "snapshot",
    "status",
    "topology",
)


class _LazyGroup(click.Group):
    """Imports only the command that runs: start-up time and memory count on a node."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(
            f"closeknit.cli.{cmd_name.replace('-', '_')}"
        ).command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="closeknit")
def main() -> None:
    """Keep a container's GPUs, CPUs and memory close together, and say why.

    Exit status: 0 yes or fine, 1 no, 2 bad input or usage, 3 not certain.
    """
