"""Reads one node's hardware."""

import os

from closeknit.host.discovery.machine import discover_machine
from closeknit.host.root import open_root
from closeknit.model.machine import Machine


def read_machine(root: str | os.PathLike[str] = "/") -> Machine:
    """Read a folder that holds `sys/`, a snapshot archive, or `sample:NAME`.

    Raises CloseknitError if the root cannot be read.
    """
    return discover_machine(open_root(os.fspath(root)))
