"""`closeknit labels`"""

from functools import partial
from pathlib import Path

import click

from closeknit.cli.common import Command, note, output_option, root_option
from closeknit.cli.options.label_variables import LABEL_VARIABLES, label_settings
from closeknit.formats.system import feature_file as feature_file_format
from closeknit.host.root import Root, open_root
from closeknit.model import node_paths
from closeknit.queries.labels import read_labels
from closeknit.render.json_output import to_json


@click.command(
    "labels",
    cls=Command,
    variables=LABEL_VARIABLES,
    examples=["closeknit labels --root sample:mixed", "closeknit labels --feature-file"],
)
@root_option
@output_option
@click.option(
    "--feature-file",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="[FILE]",
    is_flag=False,
    flag_value=node_paths.FEATURE_FILE,
    help="Keep running, keep this file of Node Feature Discovery current, and remove it on exit. "
    f"Without a value: {node_paths.FEATURE_FILE}",
)
def command(root: str, output: str, feature_file: Path | None) -> None:
    """Print the node's GPU labels, one name=value a line."""
    if feature_file is None:
        print_labels(open_root(root), output)
        return
    from closeknit.services.daemon import run_daemon
    from closeknit.services.gpu.labeler import keep_feature_file
    from closeknit.services.monitoring.logs import start_logging

    labeler = partial(keep_feature_file, open_root(root), label_settings(), feature_file)
    start_logging()
    run_daemon({"The labeler": labeler})


def print_labels(root: Root, output: str = "text") -> None:
    labels = read_labels(root, label_settings())
    for caveat in labels.caveats:
        note(caveat)
    if output == "json":
        click.echo(to_json({"labels": labels.values}))
    else:
        click.echo(feature_file_format.encode(labels.values), nl=False)
