"""`closeknit restore`: undo what CPU classes set."""

from collections.abc import Iterator

import click
from msgspec.structs import replace

from closeknit.cli.common import Command, Exit, noting, show
from closeknit.model import node_paths, wording
from closeknit.model.idset import EMPTY, CpuSet
from closeknit.model.power import Discrepancy


@click.command("restore", cls=Command)
@click.option(
    "--root",
    default="/",
    show_default=True,
    metavar="ROOT",
    help="The node: the folder that holds its sys/ and dev/.",
)
@click.option(
    "--state-dir",
    metavar="DIR",
    help=f"The daemon's state. By default {node_paths.POLICY_STATE_DIR} in the root.",
)
@click.pass_context
def command(ctx: click.Context, root: str, state_dir: str | None) -> None:
    """Put back the frequency, idle and turbo settings that CPU classes changed.

    For uninstalling. Stop the CPU policy first, or it will set them again. The exit status is 1
    if a setting would not go back; its original stays recorded, so this can be run again.
    """
    from closeknit.queries.restore import restore_power

    with noting() as notes:
        result = restore_power(root, state_dir, notes)
    total = wording.count(result.recorded, "setting")
    if result.problems:
        lines = [f"Of {total}, these would not go back:", *_lines(result.problems)]
    elif result.recorded:
        lines = [f"Restored {total}."]
    else:
        lines = [f"Nothing to restore: {result.state_folder} records no change since the boot."]
    show(map(wording.printable, lines))
    ctx.exit(Exit.NO if result.problems else Exit.YES)


def _lines(problems: list[Discrepancy]) -> Iterator[str]:
    """One line for all the CPUs that fail alike."""
    alike: dict[Discrepancy, CpuSet] = {}
    for problem in problems:
        key = replace(problem, cpus=EMPTY)
        alike[key] = alike.get(key, EMPTY) | problem.cpus
    for problem, cpus in alike.items():
        where = f" of {'CPU' if len(cpus) == 1 else 'CPUs'} {cpus}" if cpus else ""
        why = f" ({problem.error})" if problem.error else ""
        actual = problem.actual or "unknown"
        yield f"  {problem.setting}{where}: wanted {problem.wanted}, actual {actual}{why}"
