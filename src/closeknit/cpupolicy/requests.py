"""Turns what the runtime says of a container into what the policy needs to know of it."""

from msgspec.structs import replace

from closeknit.cpupolicy import pod_level
from closeknit.cpupolicy.annotations import read_preferences
from closeknit.cpupolicy.cgroups import before_pinning, cgroup_for, resources_of, updated
from closeknit.cpupolicy.container import Container, CpuAllocation, Resources
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.pinning import shares_of
from closeknit.cpupolicy.stated_resources import read_stated_resources
from closeknit.model.pod import CPU, MEMORY, ContainerSpec, Pod, Qos, huge_pages_name
from closeknit.model.runtime import NO_QUOTA, OWN_LABEL, Cgroup, RuntimeContainer, RuntimePod


def container_of(
    layout: CpuLayout, container: RuntimeContainer, known: Container | None = None
) -> Container:
    """Return the container without its hints, which need sysfs.

    A `known` record gives its resources. Unless it was resized, its part of its pod is checked
    again, since format 1 counted the pod's amount for each container.
    """
    pod = container.pod
    found = Container(
        id=container.id,
        name=container.name,
        pod_id=pod.id,
        pod_name=pod.name,
        pod_uid=pod.uid or pod.id,
        namespace=pod.namespace,
        qos=pod.qos,
        resources=known.resources if known else _asked_by(container, layout.memory.total_bytes),
        cgroup=(known or container).cgroup,
        labels=container.labels,
        pod_labels=pod.labels,
        preferences=read_preferences(pod.annotations, container.name),
        pod_resources=resources_of(pod.cgroup, pod.qos, 0) if pod.cgroup.shares else None,
        is_privileged=container.is_privileged,
        is_static=pod.is_static,
    )
    if container.devices or container.named_claims:
        found = replace(found, gpus=cards_in(container), named_claims=container.named_claims)
    if known and known.created_with:
        found = replace(found, created_with=known.created_with, pod_resources=None)
    if pod.is_own:  # the agent must not be killed for lack of memory on one node
        preferences = replace(found.preferences, preserve_memory=True)
        found = replace(found, is_own=True, preferences=preferences)
    return found


def _asked_by(container: RuntimeContainer, machine_memory: int) -> Resources:
    """The stated resources may only refine the memory request, which the cgroup shows roughly."""
    qos = container.pod.qos
    shown = resources_of(container.cgroup, qos, machine_memory)
    if qos is not Qos.BURSTABLE:
        return shown
    if (stated := read_stated_resources(container.pod.annotations, container.name)) is None:
        return shown
    implied = cgroup_for(stated, qos, machine_memory)
    if resources_of(implied, qos, machine_memory) != shown:
        return shown
    return replace(shown, memory=min(stated.memory, shown.memory_limit or machine_memory))


def found_running(
    layout: CpuLayout, running: RuntimeContainer, record: CpuAllocation | None
) -> Container:
    """The runtime reports closeknit's shares and quota, so only the record has the kubelet's."""
    if record and not was_resized(running, record):
        return container_of(layout, running, record.container)
    cgroup = before_pinning(running.cgroup, running.pod.qos, len(running.cpus))
    container = container_of(layout, replace(running, cgroup=cgroup))
    if record is None:
        return container
    resources = pod_level.after_resize(record.container, container.resources)
    first = record.container.created_with or record.container.cgroup
    return replace(container, created_with=first, resources=resources, pod_resources=None)


def predates_resize(shown: RuntimeContainer, record: CpuAllocation) -> bool:
    """Whether a resized container is shown with the resources that it was created with."""
    if (first := record.container.created_with) is None:
        return False
    now = before_pinning(shown.cgroup, shown.pod.qos, len(shown.cpus))
    has_new_cpus = shown.cpus and shown.cpus == record.placement.exclusive
    if has_new_cpus and first.shares != record.container.cgroup.shares:
        return False  # the runtime knows of the resize, so the container was resized back since
    return (
        now.shares == first.shares
        and max(now.quota or 0, 0) in (0, first.quota)
        and (now.memory_limit or 0) == (first.memory_limit or 0)
    )


def was_resized(container: RuntimeContainer, record: CpuAllocation) -> bool:
    now, then = container.cgroup, record.container.cgroup
    return now != then and (
        (now.shares or 0) not in (then.shares or 0, shares_of(record.placement))
        or (now.quota or 0) not in (then.quota or 0, NO_QUOTA)
        or (now.memory_limit or 0) != (then.memory_limit or 0)
    )


def resized(layout: CpuLayout, container: Container, change: Cgroup) -> Container:
    if (cgroup := updated(container.cgroup, change)) == container.cgroup:
        return container
    shown = resources_of(cgroup, container.qos, layout.memory.total_bytes)
    resources = pod_level.after_resize(container, shown)
    first = container.created_with or container.cgroup
    return replace(container, cgroup=cgroup, created_with=first, resources=resources)


def container_of_spec(layout: CpuLayout, pod: Pod, spec: ContainerSpec) -> Container:
    """Return the container before the runtime has it, as a reservation without GPUs.

    The requests are converted to a cgroup and back, to get the same rounding as a real container.
    """
    sandbox = RuntimePod(
        id="",
        uid=pod.uid,
        name=pod.name,
        namespace=pod.namespace,
        qos=pod.qos,
        labels=pod.labels,
        annotations=pod.annotations,
        is_static=pod.is_static,
        is_own=OWN_LABEL in pod.labels.items(),
    )
    if pod.has_pod_level_resources:
        sandbox = replace(sandbox, cgroup=cgroup_for(resources_of_pod(pod), sandbox.qos, 0))
    labels = {
        "io.kubernetes.pod.name": pod.name,
        "io.kubernetes.pod.namespace": pod.namespace,
        "io.kubernetes.container.name": spec.name,
    }
    cgroup = cgroup_for(
        resources_of_spec(layout, pod, spec), sandbox.qos, layout.memory.total_bytes
    )
    future = RuntimeContainer(
        id=f"{pod.uid}/{spec.name}",
        name=spec.name,
        pod=sandbox,
        labels=labels,
        cgroup=cgroup,
        is_privileged=spec.is_privileged,
    )
    return container_of(layout, future)


def containers_of_pod(layout: CpuLayout, pod: Pod) -> dict[str, Container]:
    return {spec.name: container_of_spec(layout, pod, spec) for spec in pod.containers}


def resources_of_spec(layout: CpuLayout, pod: Pod, container: ContainerSpec) -> Resources:
    """A container without a limit gets its pod's limit. A missing CPU request equals the limit."""
    requests, limits = container.requests, {**pod.pod_limits, **container.limits}
    pages = {size: limits.get(huge_pages_name(size), 0) for size in layout.memory.page_sizes}
    return Resources(
        cpu=requests.get(CPU, limits.get(CPU, 0)),
        cpu_limit=limits.get(CPU, 0),
        memory=requests.get(MEMORY, 0),
        memory_limit=limits.get(MEMORY, 0),
        huge_pages={size: amount for size, amount in pages.items() if amount},
    )


def resources_of_pod(pod: Pod) -> Resources:
    """Return what the kubelet tells the runtime: the pod's own amounts, or else the totals."""

    def request(name: str) -> int:
        return pod.pod_requests.get(name) or pod.total(lambda one: one.requests.get(name, 0))

    def limit(name: str) -> int:
        return pod.pod_limits.get(name) or pod.total(lambda one: one.limits.get(name, 0))

    return Resources(cpu=request(CPU), cpu_limit=limit(CPU), memory_limit=limit(MEMORY))


def cards_in(container: RuntimeContainer) -> tuple[str, ...]:
    if not container.devices:
        return ()
    names = (device.path.removeprefix("/dev/dri/") for device in container.devices)
    return tuple(name for name in names if name.startswith("card") and name[4:].isdigit())
