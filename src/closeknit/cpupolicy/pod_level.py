"""Counts a pod's own resources (`spec.resources`) once, and not once for each container.

The runtime shows a pod's limit as the limit of each container that has none, and as its request
too. So a container counts only for the part of its pod's amount that the others have left.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from closeknit.cpupolicy.cgroups import resources_of
from closeknit.cpupolicy.container import Container, Resources
from closeknit.model.pod import Qos


def within_pod(container: Container, of_pod: Iterable[Container]) -> Container:
    """Return the container with no more resources than its pod's other containers have left."""
    if (pod := container.pod_resources) is None:
        return container
    if container.pod_id:  # only a reservation has to show that its pod has resources of its own
        container = replace(container, pod_resources=None)
    others = []
    for one in of_pod:
        if one.name == container.name:
            if one.pod_id and one.cgroup == container.cgroup:
                return _as_before(container, one)
        # An ordinary pod's reservations overlap with its init containers, and so do not count.
        elif one.pod_id or one.pod_resources:
            others.append(one)
    own = left = container.resources
    if not others and own.cpu <= pod.cpu and (own.memory <= pod.memory or not pod.memory):
        return container
    # The runtime may not learn of a resize, so the pod's amounts bind only if a container has them.
    shown = [resources_of(one.cgroup, one.qos, 0) for one in (container, *others)]
    if any(0 < one.cpu == one.cpu_limit == pod.cpu_limit for one in shown):
        taken = sum(one.resources.cpu for one in others)
        left = replace(left, cpu=min(own.cpu, max(pod.cpu - taken, 0)))
    if container.qos is Qos.GUARANTEED and any(0 < one.memory == pod.memory for one in shown):
        taken = sum(one.resources.memory for one in others)
        left = replace(left, memory=min(own.memory, max(pod.memory - taken, 0)))
    if left == own:
        return container
    if own.huge_pages and any(one.resources.huge_pages == own.huge_pages for one in others):
        return _with(container, replace(left, huge_pages={}))
    return _with(container, left)


def within_pods(running: Iterable[Container]) -> list[Container]:
    """Give each container that runs its part. Those that already have a part keep it."""
    containers = list(running)
    by_pod: dict[str, list[Container]] = {}
    for at, one in sorted(enumerate(containers), key=lambda entry: _is_undivided(entry[1])):
        if not one.has_exited:
            others = by_pod.setdefault(one.pod_uid, [])
            containers[at] = within_pod(one, others)
            others.append(containers[at])
    return containers


def _is_undivided(container: Container) -> bool:
    return container.pod_resources is not None and not container.has_part_of_pod


def _as_before(container: Container, last: Container) -> Container:
    """A container's next instance gets the same part of its pod."""
    own, had = container.resources, last.resources
    pages = had.huge_pages if last.has_part_of_pod else own.huge_pages
    return _with(container, replace(own, cpu=had.cpu, memory=had.memory, huge_pages=pages))


def _with(container: Container, resources: Resources) -> Container:
    if resources.huge_pages == container.resources.huge_pages:
        return replace(container, resources=resources)
    return replace(container, resources=resources, page_needs=(), may_use_pages=True)


def after_resize(container: Container, wanted: Resources) -> Resources:
    """Return what a resized container counts for. The part that it lacked stays with the others."""
    had, shown = container.resources, resources_of(container.cgroup, container.qos, 0)

    def part(counted: int, before: int, after: int) -> int:
        if counted >= before:
            return after
        if counted and container.qos is Qos.GUARANTEED:
            return max(after - (before - counted), 0)
        return min(counted, after)

    cpu = part(had.cpu, shown.cpu, wanted.cpu)
    return replace(wanted, cpu=cpu, memory=part(had.memory, shown.memory, wanted.memory))
