"""Turns what the runtime says of a container into what the policy needs to know of it."""

from msgspec.structs import replace

from closeknit.formats.annotations.wishes import read_stated_resources, read_wishes
from closeknit.model.pod import CPU, MEMORY, Container, Pod, Qos, huge_pages_name
from closeknit.model.runtime import Cgroup, RuntimeContainer, RuntimePod
from closeknit.model.workload import Placed, Resources, Workload
from closeknit.placement import cgroups
from closeknit.placement.permissions import with_allowed_scheduling
from closeknit.placement.pinning import shares_of
from closeknit.placement.policy import Policy


def workload_of(policy: Policy, container: RuntimeContainer) -> Workload:
    """It has no hints yet."""
    pod = container.pod
    wishes = read_wishes(pod.annotations, container.name)
    return Workload(
        id=container.id,
        name=container.name,
        pod_id=pod.id,
        pod_name=pod.name,
        pod_uid=pod.uid or pod.id,
        namespace=pod.namespace,
        qos=pod.qos,
        resources=_asked_by(container, policy.memory.total_bytes),
        cgroup=container.cgroup,
        labels=container.labels,
        pod_labels=pod.labels,
        wishes=with_allowed_scheduling(policy, pod.namespace, wishes),
        gpus=_cards(container),
    )


def _asked_by(container: RuntimeContainer, machine_memory: int) -> Resources:
    """A pod's author can state its resources, which may only sharpen the one that is estimated."""
    qos = container.pod.qos
    shown = cgroups.resources_of(container.cgroup, qos, machine_memory)
    stated = read_stated_resources(container.pod.annotations, container.name)
    if stated is None or qos is not Qos.BURSTABLE:
        return shown
    implied = cgroups.cgroup_for(stated, qos, machine_memory)
    if cgroups.resources_of(implied, qos, machine_memory) != shown:
        return shown
    return replace(shown, memory=min(stated.memory, shown.memory_limit or machine_memory))


def found_running(policy: Policy, container: RuntimeContainer, record: Placed | None) -> Workload:
    """The runtime reports the shares that we set, so only our record has the kubelet's."""
    cgroup = cgroups.before_pinning(container.cgroup, container.pod.qos)
    workload = workload_of(policy, replace(container, cgroup=cgroup))
    if record is None or was_resized(container, record):
        return workload
    return replace(workload, cgroup=record.workload.cgroup, resources=record.workload.resources)


def was_resized(container: RuntimeContainer, record: Placed) -> bool:
    now, then = container.cgroup, record.workload.cgroup
    return (
        (now.shares or 0) not in (then.shares or 0, shares_of(record.placement))
        or (now.quota or 0) != (then.quota or 0)
        or (now.memory_limit or 0) != (then.memory_limit or 0)
    )


def resized(policy: Policy, workload: Workload, change: Cgroup) -> Workload:
    if (cgroup := cgroups.updated(workload.cgroup, change)) == workload.cgroup:
        return workload
    resources = cgroups.resources_of(cgroup, workload.qos, policy.memory.total_bytes)
    return replace(workload, cgroup=cgroup, resources=resources)


def workloads_of_pod(policy: Policy, pod: Pod, only: str | None = None) -> dict[str, Workload]:
    """Before the runtime has it, but by way of cgroups, for the same rounding and estimates."""
    sandbox = RuntimePod(
        id="",
        uid=pod.uid,
        name=pod.name,
        namespace=pod.namespace,
        qos=pod.qos,
        labels=pod.labels,
        annotations=pod.annotations,
    )
    identity = {"io.kubernetes.pod.name": pod.name, "io.kubernetes.pod.namespace": pod.namespace}
    memory = policy.memory.total_bytes
    containers = (
        RuntimeContainer(
            id=f"{pod.uid}/{one.name}",
            name=one.name,
            pod=sandbox,
            labels=identity | {"io.kubernetes.container.name": one.name},
            cgroup=cgroups.cgroup_for(_resources(policy, pod, one), sandbox.qos, memory),
        )
        for one in pod.containers
        if only in (None, one.name)
    )
    return {container.name: workload_of(policy, container) for container in containers}


def _resources(policy: Policy, pod: Pod, container: Container) -> Resources:
    """A container with no limit of its own is given its pod's, also as a missing CPU request."""
    requests, limits = container.requests, {**pod.pod_limits, **container.limits}
    pages = {size: limits.get(huge_pages_name(size), 0) for size in policy.memory.page_sizes}
    return Resources(
        cpu=requests.get(CPU, limits.get(CPU, 0)),
        cpu_limit=limits.get(CPU, 0),
        memory=requests.get(MEMORY, 0),
        memory_limit=limits.get(MEMORY, 0),
        huge_pages={size: amount for size, amount in pages.items() if amount},
    )


def _cards(container: RuntimeContainer) -> tuple[str, ...]:
    names = (device.path.removeprefix("/dev/dri/") for device in container.devices)
    return tuple(name for name in names if name.startswith("card") and name[4:].isdigit())
