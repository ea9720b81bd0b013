"""`closeknit snapshot`: pack a node into one archive."""

from pathlib import Path

import click

from closeknit.cli.common import Command, note, root_option
from closeknit.model import wording


@click.command("snapshot", cls=Command)
@click.argument("file")
@root_option
def command(file: str, root: str) -> None:
    """Pack this node into FILE, for --root to open elsewhere.

    FILE ends in .tar, .tar.gz or .tar.xz, and is replaced if it exists. It holds no serial
    numbers, secrets or environments.
    """
    from closeknit.queries.snapshot import take_snapshot

    size_bytes = take_snapshot(root, Path(file))
    note(f"Wrote {file} ({wording.size(size_bytes)}). Open it with --root.")
