"""Turns what the runtime says of a container into what the policy needs to know of it."""

from msgspec.structs import replace

from closeknit.formats.annotations import read_stated_resources, read_wishes
from closeknit.model.runtime import Cgroup, RuntimeContainer
from closeknit.model.workload import Placed, Workload
from closeknit.placement import cgroups
from closeknit.placement.pinning import shares_of
from closeknit.placement.policy import Policy


def workload_of(policy: Policy, container: RuntimeContainer, is_new: bool = True) -> Workload:
    """It has no hints yet. An annotation states resources as they were at creation."""
    pod = container.pod
    stated = read_stated_resources(pod.annotations, container.name) if is_new else None
    return Workload(
        id=container.id,
        name=container.name,
        pod_id=pod.id,
        pod_name=pod.name,
        pod_uid=pod.uid or pod.id,
        namespace=pod.namespace,
        qos=pod.qos,
        resources=stated
        or cgroups.resources_of(container.cgroup, pod.qos, policy.memory.total_bytes),
        cgroup=container.cgroup,
        labels=container.labels,
        pod_labels=pod.labels,
        wishes=read_wishes(pod.annotations, container.name),
    )


def found_running(policy: Policy, container: RuntimeContainer, record: Placed | None) -> Workload:
    """The runtime reports the shares that we set, so only our record has the kubelet's."""
    workload = workload_of(policy, container, is_new=False)
    if record is None:
        return workload
    now, then = container.cgroup, record.workload.cgroup
    resized = (
        (now.shares or 0) not in (then.shares or 0, shares_of(record.placement))
        or (now.quota or 0) != (then.quota or 0)
        or (now.memory_limit or 0) != (then.memory_limit or 0)
    )
    return (
        workload if resized else replace(workload, cgroup=then, resources=record.workload.resources)
    )


def resized(policy: Policy, workload: Workload, change: Cgroup) -> Workload:
    if (cgroup := cgroups.updated(workload.cgroup, change)) == workload.cgroup:
        return workload
    resources = cgroups.resources_of(cgroup, workload.qos, policy.memory.total_bytes)
    return replace(workload, cgroup=cgroup, resources=resources)
