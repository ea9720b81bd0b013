"""`allowedNamespaces` in the CPU policy's configuration: who may have what is scarce or risky.

A limit that does nothing is worse than none, so whatever would undo one is refused.
"""

import re
from collections.abc import Collection

from closeknit.formats.annotations.annotation_text import glob
from closeknit.formats.config.class_names import reference
from closeknit.formats.fields import Field, shown
from closeknit.model import wording
from closeknit.model.policy import AllowedNamespaces, Globs, PolicySettings, SchedulingClass, covers

KEY = "allowedNamespaces"
KEYS = ("reservedCPUs", "isolatedCPUs", "preservedCPUs", "cpuClasses", "schedulingClasses")

_NAMESPACE_GLOB = re.compile(r"([-a-z0-9*?]|\[!?[-a-z0-9]+\])+")


def read_limits(spec: Field, settings: PolicySettings, warnings: list[str]) -> AllowedNamespaces:
    """`settings` has the rest of the spec."""
    if not (field := spec[KEY]).entries():
        return AllowedNamespaces()
    field.allow_only(KEYS)
    cpu_classes = settings.classes.classes if settings.classes else {}
    allowed = AllowedNamespaces(
        reserved_cpus=_if_present(field, "reservedCPUs"),
        isolated_cpus=_if_present(field, "isolatedCPUs"),
        preserved_cpus=_if_present(field, "preservedCPUs"),
        cpu_classes=_by_class(field, "cpuClasses", cpu_classes),
        scheduling_classes=_by_class(field, "schedulingClasses", settings.scheduling_classes),
    )
    _check_cpu_defaults(field["cpuClasses"], allowed, settings)
    _check_scheduling_defaults(field["schedulingClasses"], allowed, settings)
    if not settings.pin_cpu and any(field[key].given for key in KEYS if key != "schedulingClasses"):
        warnings.append(f"{field.where}: with pinCPU false, no container is kept off any CPU.")
    if unlimited := [
        name
        for name, one in settings.scheduling_classes.items()
        if _outranks_others(one) and name not in allowed.scheduling_classes
    ]:
        warnings.append(
            f"{field.where}: every namespace may raise its priority with "
            f'{wording.listing(unlimited)}. Under schedulingClasses, list those that may, or "*".'
        )
    return allowed


def _if_present(field: Field, key: str) -> Globs | None:
    return _globs(field[key]) if key in field else None


def _by_class(field: Field, key: str, defined: Collection[str]) -> dict[str, Globs]:
    return {
        reference(Field(name, one.file, one.path), defined, key): _globs(one)
        for name, one in field[key].entries().items()
    }


def _globs(field: Field) -> Globs:
    if not field.given:  # it could mean either
        raise field.error("is empty", 'Write [] for no namespace, or ["*"] for all')
    for one in field.elements():
        if not _NAMESPACE_GLOB.fullmatch(glob(one)):
            cure = "Write one name or glob, such as team-*, in lower case"
            raise one.error(f"{shown(glob(one))} can match no namespace", cure)
    return tuple(map(glob, field.elements()))


def _check_cpu_defaults(field: Field, allowed: AllowedNamespaces, settings: PolicySettings) -> None:
    if (classes := settings.classes) is None:
        return
    for name, globs in allowed.cpu_classes.items():
        if name == classes.shared:
            _refuse_default(field[name], globs, "sharedPoolCPUClass")
        if name == classes.default_exclusive:
            _refuse_default(field[name], globs, "defaultExclusiveCPUClass")
        if name == classes.reserved and "*" not in globs and allowed.reserved_cpus is None:
            problem = "is the class of the reserved CPUs, which every namespace may use"
            raise field[name].error(problem, f"Add {KEY}.reservedCPUs")


def _check_scheduling_defaults(
    field: Field, allowed: AllowedNamespaces, settings: PolicySettings
) -> None:
    for name, globs in allowed.scheduling_classes.items():
        if name in settings.qos_scheduling.values():
            _refuse_default(field[name], globs, "podQoSSchedulingClasses")
        for namespace, given in settings.namespace_scheduling.items():
            if given == name and not covers(globs, namespace):
                problem = f"lacks {shown(namespace)}, which namespaceSchedulingClasses gives it to"
                raise field[name].error(problem, "Add that namespace here, or remove it there")


def _refuse_default(field: Field, globs: Globs, key: str) -> None:
    if "*" not in globs:
        problem = f"limits a class that {key} gives to every namespace"
        raise field.error(problem, "Name another class there, or remove the limit")


def _outranks_others(one: SchedulingClass) -> bool:
    is_real_time = one.policy in ("fifo", "rr", "deadline") or one.io_class == "rt"
    return is_real_time or (one.nice or 0) < 0
