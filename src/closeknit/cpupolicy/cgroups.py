"""Converts between a container's requests and the cgroup settings that the runtime shows."""

from msgspec.structs import asdict, replace

from closeknit.cpupolicy.container import Resources
from closeknit.model.pod import MILLI, Qos
from closeknit.model.runtime import (
    MAX_SHARES,
    MIN_SHARES,
    NO_QUOTA,
    SHARES_PER_CPU,
    Cgroup,
    shares_for,
)

_PERIOD, _MIN_QUOTA = 100_000, 1000
_OOM_SCALE = 1000
_BURSTABLE_OOM_SCORES = range(3, 1000)


def resources_of(cgroup: Cgroup, qos: Qos, machine_memory: int) -> Resources:
    shares, cpu_limit = cgroup.shares or 0, _cpu_limit(cgroup)
    # The kubelet rounds down, and no two requests give the same shares, so this is exact.
    cpu = -(-shares * MILLI // SHARES_PER_CPU) if shares > MIN_SHARES else 0
    memory, memory_limit = 0, max(cgroup.memory_limit or 0, 0)
    if qos is Qos.GUARANTEED:
        # The quota may be its whole pod's, so it tells the request only where shares are capped.
        cpu = cpu_limit = max(cpu, cpu_limit) if shares >= MAX_SHARES else cpu
        memory = memory_limit
    elif qos is Qos.BURSTABLE and (score := cgroup.oom_score_adj or 0) in _BURSTABLE_OOM_SCORES:
        estimate = (_OOM_SCALE - score) * machine_memory // _OOM_SCALE
        memory = min(estimate, memory_limit or estimate)
    return Resources(
        cpu=cpu,
        cpu_limit=cpu_limit,
        memory=memory,
        memory_limit=memory_limit,
        huge_pages=cgroup.huge_pages,
    )


def _cpu_limit(cgroup: Cgroup) -> int:
    quota = cgroup.quota or 0
    return round(quota * MILLI / (cgroup.period or _PERIOD)) if quota > 0 else 0


def before_pinning(cgroup: Cgroup, qos: Qos, pinned_cpus: int) -> Cgroup:
    """Undo what pinning does to a container with exclusive CPUs.

    It lifts the quota, or lowers the shares if the container has shared CPUs too.
    """
    if qos is Qos.GUARANTEED and cgroup.quota == NO_QUOTA:
        shares = cgroup.shares or 0
        cpus = max(shares // SHARES_PER_CPU, pinned_cpus if shares >= MAX_SHARES else 0)
        if cpus and shares == shares_for(cpus * MILLI):
            return replace(cgroup, quota=cpus * (cgroup.period or _PERIOD))
    limit = _cpu_limit(cgroup)
    if qos is Qos.GUARANTEED and limit > MILLI and cgroup.shares == shares_for(limit % MILLI):
        return replace(cgroup, shares=shares_for(limit))
    return cgroup


def cgroup_for(resources: Resources, qos: Qos, machine_memory: int) -> Cgroup:
    """Return the cgroup that the kubelet would ask for, so that a plan matches the agent."""
    score = _OOM_SCALE - _OOM_SCALE * resources.memory // max(machine_memory, 1)
    bounded = min(max(score, _BURSTABLE_OOM_SCORES[0]), _BURSTABLE_OOM_SCORES[-1])
    quota = max(resources.cpu_limit * _PERIOD // MILLI, _MIN_QUOTA)
    return Cgroup(
        shares=shares_for(resources.cpu),
        quota=quota if resources.cpu_limit else None,
        period=_PERIOD,
        memory_limit=resources.memory_limit or None,
        huge_pages=resources.huge_pages,
        oom_score_adj=bounded if qos is Qos.BURSTABLE else None,
    )


def updated(cgroup: Cgroup, change: Cgroup) -> Cgroup:
    """Apply an update. A setting that the update omits, or sets to 0, stays as it is."""
    return replace(cgroup, **{name: value for name, value in asdict(change).items() if value})
