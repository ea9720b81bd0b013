"""Reads what the CPU policy has placed, from its journal."""

import os

from closeknit.formats.stored import journal
from closeknit.host.root import Root
from closeknit.model import node_paths
from closeknit.model.errors import InputError
from closeknit.model.workload import Placed


def read_placements(root: Root, state_folder: str | None) -> dict[str, Placed] | None:
    """None if no policy has left any state. `state_folder` is the user's, outside the root."""
    folder = node_paths.POLICY_STATE_DIR
    if state_folder:
        try:
            os.scandir(state_folder).close()
        except OSError as error:
            denied = isinstance(error, PermissionError)
            cure = "Run as root" if denied else f"Give --state-dir the folder of {journal.NAME}"
            raise InputError(state_folder, f"cannot be opened ({error.strerror})", cure) from error
        root, folder = Root(os.path.abspath(state_folder)), ""
    content = root.look().read(path := f"{folder}/{journal.NAME}")
    return None if content is None else journal.decode(content, f"{root.name.rstrip('/')}{path}")
