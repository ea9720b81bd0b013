"""What `allowedNamespaces` lets a namespace have, and the sentences for what it does not."""

from collections.abc import Iterator

from msgspec.structs import replace

from closeknit.model.policy import covers
from closeknit.model.wishes import Wishes
from closeknit.model.workload import Sharing, Workload
from closeknit.placement.policy import Policy


def may_use_reserved(policy: Policy, namespace: str) -> bool:
    globs = policy.settings.allowed_namespaces.reserved_cpus
    return covers(globs, namespace) or policy.is_reserved_namespace(namespace)


def may_use_isolated(policy: Policy, namespace: str) -> bool:
    return covers(policy.settings.allowed_namespaces.isolated_cpus, namespace)


def may_use_cpu_class(policy: Policy, namespace: str, name: str) -> bool:
    return covers(policy.settings.allowed_namespaces.cpu_classes.get(name), namespace)


def may_preserve(policy: Policy, namespace: str) -> bool:
    """It would run on every CPU, so by default it must be allowed each kind of them."""
    allowed = policy.settings.allowed_namespaces
    if allowed.preserved_cpus is not None:
        return covers(allowed.preserved_cpus, namespace)
    return (
        may_use_reserved(policy, namespace)
        and may_use_isolated(policy, namespace)
        and all(covers(globs, namespace) for globs in allowed.cpu_classes.values())
    )


def may_keep(policy: Policy, namespace: str, sharing: Sharing) -> bool:
    if sharing is Sharing.RESERVED:
        return may_use_reserved(policy, namespace)
    return sharing is not Sharing.PRESERVED or may_preserve(policy, namespace)


def not_listed(key: str, namespace: str) -> str:
    return f"the namespace {namespace} is not in allowedNamespaces.{key}"


def denied_cpus(policy: Policy, workload: Workload) -> Iterator[str]:
    wishes, namespace = workload.wishes, workload.namespace
    for what, is_asked, may, key in (
        ("unpinned CPUs", wishes.preserve_cpus, may_preserve, "preservedCPUs"),
        ("the reserved CPUs", wishes.reserved_cpus, may_use_reserved, "reservedCPUs"),
        ("isolated CPUs", wishes.isolated_cpus, may_use_isolated, "isolatedCPUs"),
    ):
        if is_asked and not may(policy, namespace):
            yield f"Its wish for {what} is denied: {not_listed(key, namespace)}."


def with_allowed_scheduling(policy: Policy, namespace: str, wishes: Wishes) -> Wishes:
    """A scheduling class is set only at creation, so unlike CPUs it is never decided again."""
    name, limits = wishes.scheduling_class, policy.settings.allowed_namespaces.scheduling_classes
    if name is None or covers(limits.get(name), namespace):
        return wishes
    cause = not_listed(f"schedulingClasses.{name}", namespace)
    note = f"Its scheduling class {name!r} is denied: {cause}."
    return replace(wishes, scheduling_class=None, ignored=(*wishes.ignored, note))
