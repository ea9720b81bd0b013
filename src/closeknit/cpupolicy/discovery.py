"""Reads what the CPU policy needs from a node: its power hardware, its paths and its journal."""

import os

from msgspec.structs import replace

from closeknit.cpuclass.hardware import PowerHardware
from closeknit.cpupolicy import journal_format
from closeknit.cpupolicy.container import CpuAllocation
from closeknit.cpupolicy.hints import HintReader
from closeknit.cpupolicy.kinds import layout_for
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.settings import PolicySettings
from closeknit.host.root import Root
from closeknit.model import node_paths
from closeknit.model.errors import InputError
from closeknit.model.machine import Machine


def read_layout(
    root: Root,
    machine: Machine,
    settings: PolicySettings,
    where: str,
    hardware: PowerHardware | None = None,
) -> CpuLayout:
    hardware = hardware_for(root, machine, settings, hardware)
    settings = located(root, machine, settings)
    if settings.controllable_interrupts:
        from closeknit.cpupolicy.interrupts import check_balloon_claims

        check_balloon_claims(settings, where)
    return layout_for(machine, settings, where, hardware)


def hardware_for(
    root: Root, machine: Machine, settings: PolicySettings, known: PowerHardware | None
) -> PowerHardware | None:
    """Read the power hardware only if classes need it, and only once, before they change it."""
    if known or not settings.classes:
        return known
    from closeknit.cpuclass.discovery import read_power

    return read_power(root, machine)


def located(root: Root, machine: Machine, settings: PolicySettings) -> PolicySettings:
    """Look up what the settings name: interrupts, and the paths that balloons want to be near.

    A path that names no CPUs is left out.
    """
    if settings.controllable_interrupts:
        from closeknit.irq.discovery import read_withheld

        withheld = read_withheld(root, settings.controllable_interrupts)
        settings = replace(settings, withheld_interrupts=withheld)
    if (balloons := settings.balloons) is None:
        return settings
    reader = HintReader(root, machine)
    paths = {path for one in balloons.types for path in one.devices if path.startswith("/")}
    near = {path: cpus for path in sorted(paths) if (cpus := reader.cpus_near(path))}
    return replace(settings, balloons=replace(balloons, located=near))


def read_placements(root: Root, state_dir: str | None) -> dict[str, CpuAllocation] | None:
    """Return None if there is no journal. `state_dir` is a path outside the root."""
    directory = node_paths.POLICY_STATE_DIR
    if state_dir:
        try:
            os.scandir(state_dir).close()
        except OSError as error:
            fix = f"Give --state-dir the directory of {journal_format.NAME}"
            fix = "Run as root" if isinstance(error, PermissionError) else fix
            raise InputError(state_dir, f"cannot be opened ({error.strerror})", fix) from error
        root, directory = Root(os.path.abspath(state_dir)), ""
    path = f"{directory}/{journal_format.NAME}"
    if (content := root.files().read(path)) is None:
        return None
    return journal_format.decode(content, root.name.rstrip("/") + path)
