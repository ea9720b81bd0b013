"""What the commands share: options, exit statuses and the way errors are shown."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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

    def get_short_help_str(self, limit: int = 45) -> str:
        """Wrapped rather than cut off."""
        return super().get_short_help_str(max(limit, 200))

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


@contextmanager
def noting() -> Iterator[list[str]]:
    """Collect notes, and say them even if an error follows: they may explain it."""
    notes: list[str] = []
    try:
        yield notes
    finally:
        for text in notes:
            note(text)


def pods_argument(required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.argument(
        "files",
        metavar="POD..." if required else "[POD...]",
        nargs=-1,
        required=required,
        type=click.Path(allow_dash=True, readable=False),
    )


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

drawing_output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json", "svg"]),
    default="text",
    show_default=True,
    help="How to print the result; svg is a picture.",
)
