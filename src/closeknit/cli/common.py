"""What the commands share: options, exit statuses and the way errors are shown."""

import os
from collections.abc import Iterable
from enum import IntEnum

import click

from closeknit.model import wording
from closeknit.model.errors import CloseknitError


class Exit(IntEnum):
    YES = 0
    NO = 1
    BAD_INPUT = 2
    NOT_CERTAIN = 3


class Command(click.Command):
    """Shows our own errors as one line, with no traceback."""

    error_status = Exit.BAD_INPUT

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except CloseknitError as error:
            note(f"Error: {error}")
            ctx.exit(self.error_status)


def show(lines: Iterable[str]) -> None:
    """Print a result. click drops the styles unless it goes to a terminal."""
    click.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)


def note(text: str) -> None:
    """Say something that is not a result."""
    click.echo(wording.printable(text), err=True)


root_option = click.option(
    "--root",
    default="/",
    show_default=True,
    metavar="ROOT",
    help="The node: a folder, a snapshot archive, or sample:NAME (laptop, mixed, flex, server).",
)

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="How to print the result.",
)
