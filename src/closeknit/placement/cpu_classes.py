"""Which class a container's exclusive CPUs are in."""

from collections.abc import Iterator

from closeknit.model import wording
from closeknit.model.pod import Qos
from closeknit.model.workload import NotPlacedError, Workload
from closeknit.placement.permissions import may_use_cpu_class, not_listed
from closeknit.placement.policy import Policy


def class_of(policy: Policy, workload: Workload) -> str | None:
    """None is the shared class. One that is not defined, or is denied, gives way to the default."""
    if policy.classes is None or not policy.settings.pin_cpu:
        return None
    settings, asked = policy.classes.settings, workload.wishes.cpu_class
    if asked == "":
        return None
    if asked and asked in settings.classes and may_use_cpu_class(policy, workload.namespace, asked):
        return asked
    return settings.default_exclusive


def check_class(policy: Policy, workload: Workload, has_exclusive_cpus: bool) -> None:
    """For a new container. One that already runs is never refused."""
    asked = workload.wishes.cpu_class
    if policy.classes is None or not asked:
        return
    known, is_guaranteed = policy.classes.settings.classes, workload.qos is Qos.GUARANTEED
    if is_guaranteed and asked not in known:
        raise NotPlacedError(f"unknown CPU class {asked!r}; there are {wording.listing(known)}")
    if workload.wishes.cpu_class_names_container and not has_exclusive_cpus:
        cause = "without exclusive CPUs" if is_guaranteed else "for non-Guaranteed QoS class"
        raise NotPlacedError(f"the CPU class {asked!r} is invalid {cause}")


def unmet_class(policy: Policy, workload: Workload, has_exclusive_cpus: bool) -> Iterator[str]:
    if not (asked := workload.wishes.cpu_class):
        return
    if policy.classes is None or not policy.settings.pin_cpu:
        yield f"Its CPU class {asked!r} is ignored: classes are not in use."
    elif not has_exclusive_cpus:
        yield f"Its CPU class {asked!r} is ignored: it has no exclusive CPUs."
    elif (given := class_of(policy, workload)) != asked:
        instead = f"its CPUs are in {given or policy.classes.settings.shared}"
        if asked in policy.classes.settings.classes:
            cause = not_listed(f"cpuClasses.{asked}", workload.namespace)
            yield f"Its CPU class {asked!r} is denied, so {instead}: {cause}."
        else:
            yield f"Its CPU class {asked!r} is no longer defined, so {instead}."


def is_about_class(note: str) -> bool:
    return note.startswith("Its CPU class ")
