"""Puts back the power settings that the CPU policy changed."""

from pathlib import Path

from msgspec import Struct

from closeknit.host.discovery.machine import discover_machine
from closeknit.host.power.discovery import read_power
from closeknit.host.power.originals import read_originals
from closeknit.host.power.writer import PowerWriter
from closeknit.host.root import open_root
from closeknit.model import node_paths
from closeknit.model.errors import InputError
from closeknit.model.power import Discrepancy


class Restoration(Struct, frozen=True):
    state_folder: Path
    recorded: int  # settings
    problems: list[Discrepancy]


def restore_power(root_name: str, state_dir: str | None, notes: list[str]) -> Restoration:
    root = open_root(root_name)
    if (usual := root.locate(node_paths.POLICY_STATE_DIR)) is None:
        raise InputError(root_name, "has no settings to put back", "Run this on the node itself")
    folder = Path(state_dir) if state_dir else usual
    if state_dir and not folder.is_dir():  # a typing error must not pass for a clean node
        raise InputError(state_dir, "is not a folder", "Give the CPU policy's -state-dir")
    # The writer would go on without a record that it cannot read. Here that is the whole job.
    recorded = sum(map(len, read_originals(root, folder).values()))
    hardware = read_power(root, discover_machine(root), notes)
    return Restoration(folder, recorded, PowerWriter(root, hardware, folder).restore())
