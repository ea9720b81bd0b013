"""`closeknit demo`"""

import click

from closeknit.cli.common import Command


@click.command("demo", cls=Command)
def command() -> None:
    """See it work on a sample machine. Needs no root, cluster or GPU."""
    from closeknit.render.console import draw
    from closeknit.render.demo import demo_screen
    from closeknit.standins.demo import run_demo

    draw(*demo_screen(run_demo()))
