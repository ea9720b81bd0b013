"""Reads the power settings against what is wanted, and writes nothing."""

from collections.abc import Iterator
from typing import Any

from closeknit.host.discovery.sysfs import CPU_DIR
from closeknit.host.power.attributes import Attributes
from closeknit.host.power.backends import open_speed_select
from closeknit.host.power.parts import Part, Setting
from closeknit.host.power.sysfs_parts import IdlePart, PolicyPart, UncorePart
from closeknit.host.power.turbo_part import TurboPart
from closeknit.host.root import Root
from closeknit.model.files import Files
from closeknit.model.power import Discrepancy, PowerHardware, WantedPower

_TURBO_OFF = {f"{CPU_DIR}/intel_pstate/no_turbo": "1", f"{CPU_DIR}/cpufreq/boost": "0"}


def turbo_switched_off(files: Files) -> str | None:
    """Return the attribute that says so."""
    return next((path for path, off in _TURBO_OFF.items() if files.text(path) == off), None)


def compare(root: Root, hardware: PowerHardware, wanted: WantedPower) -> Iterator[Discrepancy]:
    """A setting that no class speaks of may have any value."""
    for part in _parts(root, hardware):
        if (wish := part.wish_in(wanted)) is None:
            continue
        try:
            steps = part.steps(wish, Setting.peek)
        except OSError as error:
            yield Discrepancy(part.cpus, part.name, "readable", None, error.strerror)
            continue
        for step in steps:
            if step.value is None:
                continue
            actual = step.setting.peek()
            if actual is None or not step.setting.accepts(step.value, actual):
                yield Discrepancy(step.setting.cpus, step.setting.title, step.value, actual)


def _parts(root: Root, hardware: PowerHardware) -> Iterator[Part[Any]]:
    attributes = Attributes(root)
    yield from (PolicyPart(attributes, policy) for policy in hardware.policies)
    yield from (IdlePart(attributes, cpu, names) for cpu, names in hardware.idle_states.items())
    yield from (UncorePart(attributes, domain) for domain in hardware.uncore)
    if hardware.turbo and (backend := open_speed_select(root)):
        yield from (TurboPart(lambda: backend, domain) for domain in hardware.turbo.domains)
