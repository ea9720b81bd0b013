"""Applies a configuration to a node."""

from closeknit.host.power.discovery import read_power
from closeknit.host.root import Root
from closeknit.model.machine import Machine
from closeknit.model.policy import PolicySettings
from closeknit.model.power import PowerHardware
from closeknit.placement.policy import Policy


def policy_on(
    root: Root,
    machine: Machine,
    settings: PolicySettings,
    where: str,
    hardware: PowerHardware | None = None,
) -> Policy:
    """Read the power settings only if classes need them, and only once: later they are ours."""
    if settings.classes and hardware is None:
        hardware = read_power(root, machine)
    return Policy(machine, settings, where, hardware)
