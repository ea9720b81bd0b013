"""The extended resources by which the scheduler can count the CPUs of a class."""

from closeknit.placement.policy import Policy

DOMAIN = "cpuclass.resource-policy.nri.io/"


def class_resources(policy: Policy) -> dict[str, int]:
    """Totals, which use does not lower. A node without Priority Core Turbo offers none."""
    if policy.classes is None or (turbo := policy.classes.turbo) is None:
        return {}
    high, other = turbo.guaranteed_cpus(policy.allowed), len(policy.allowed)
    return {
        DOMAIN + name: high if turbo.is_high(name) else other
        for name, one in policy.classes.settings.classes.items()
        if one.publish
    }
