"""Finds the huge pages that a container needs, and those that are free.

By default containerd hides the request from NRI (`disable_hugetlb_controller`). A container whose
memory nodes lack the pages then fails in mmap, so an unknown request leaves those nodes open.
Like the hints, this runs before a reply, and reads only sysfs and procfs.
"""

import posixpath
import re
from collections.abc import Mapping

from msgspec.structs import replace

from closeknit.cpupolicy.container import Container, PageNeed
from closeknit.cpupolicy.hints import MAX_MOUNTS, MAX_PATH
from closeknit.cpupolicy.policy import CpuState
from closeknit.cpupolicy.requests import resources_of_spec
from closeknit.cpupolicy.stated_resources import read_stated_resources
from closeknit.host import cgroups
from closeknit.host.discovery import sysfs
from closeknit.host.discovery.machine import free_huge_pages
from closeknit.host.discovery.mounts import HostMounts
from closeknit.host.root import Root
from closeknit.model.pod import Pod
from closeknit.model.runtime import RuntimeContainer

_UNLIMITED = 1 << 60  # cgroup v1 shows no limit as a number above this
_PAGE_SIZE = re.compile(r"(?:^|,)pagesize=([0-9]{1,9})([KMG])")

_Pages = Mapping[int, int]  # page size -> bytes


class PageReader:
    def __init__(self, root: Root, mounts: HostMounts) -> None:
        self._root, self._mounts = root, mounts

    def with_pages(
        self, cpus: CpuState, container: Container, shown: RuntimeContainer, pod: Pod | None
    ) -> Container:
        """Return the container with its huge pages, from the most exact source that has them."""
        if not cpus.layout.memory.with_pages:
            return container
        wanted = container.resources.huge_pages
        if container.has_part_of_pod and not wanted:  # its record says that another counts them
            return replace(container, may_use_pages=True)
        if shown.hides_huge_pages and not wanted:
            wanted, booked = self._learn(cpus, container, shown, pod)
            container = replace(
                container,
                cgroup=replace(container.cgroup, huge_pages=booked or {}),
                resources=replace(container.resources, huge_pages=booked or {}),
                may_use_pages=booked is None,
            )
        if shown.started or not wanted:  # the pages that it already uses are not free
            return container
        files, machine = self._root.files(), cpus.layout.machine
        needs = (
            PageNeed(page, size, free_huge_pages(files, machine, page))
            for page, size in wanted.items()
            if page in cpus.layout.memory.page_sizes
        )
        return replace(container, page_needs=tuple(needs))

    def _learn(
        self, cpus: CpuState, container: Container, shown: RuntimeContainer, pod: Pod | None
    ) -> tuple[_Pages, _Pages | None]:
        """Return the pages to place the container by, and those to count, or None if in doubt."""
        for spec in pod.containers if pod else ():
            if pod and spec.name == container.name:
                pages = resources_of_spec(cpus.layout, pod, spec).huge_pages
                return pages, pages
        limits = self._pod_limits(cpus, shown.pod.cgroup_parent)
        if limits is not None and not limits:
            return {}, {}
        # The pod's author writes the annotation, so it counts only within the pod's limit.
        stated = read_stated_resources(shown.pod.annotations, container.name)
        if limits is None:
            if stated is None:
                return self._mounted(shown), None
            return stated.huge_pages, None if stated.huge_pages else {}
        left = _left_of(limits, cpus, container)
        if stated is None:  # any container may be the user, so the first stands for its pod
            return left, None if shown.started or left != limits else left
        is_within = all(size <= left.get(page, 0) for page, size in stated.huge_pages.items())
        return stated.huge_pages, stated.huge_pages if is_within else None

    def _pod_limits(self, cpus: CpuState, cgroup_parent: str) -> _Pages | None:
        """Return the limits that the kubelet has put on the pod's cgroup, if they can be read."""
        if not 0 < len(cgroup_parent) <= MAX_PATH:
            return None
        files, directory, limits = self._root.files(), _cgroup_path(cgroup_parent), {}
        memory = cpus.layout.memory
        for page in (p for p in memory.page_sizes if memory.capacity(memory.everything, p)):
            name = f"{directory}/hugetlb.{_cgroup_size(page)}"
            limit = sysfs.number(files, f"{cgroups.MOUNT}{name}.max")
            if limit is None:
                limit = sysfs.number(files, f"{cgroups.MOUNT}/hugetlb{name}.limit_in_bytes")
            if limit is None or limit > _UNLIMITED:
                return None
            if limit:
                limits[page] = limit
        return limits

    def _mounted(self, shown: RuntimeContainer) -> _Pages:
        """A hugetlbfs volume tells the pages' size but not their number, so take it as one."""
        sources = [one.source for one in shown.mounts if _may_be_pages(one.source)][:MAX_MOUNTS]
        table, pages = self._mounts.table() if sources else None, {}
        for source in sources:
            mount = table and table.holding(posixpath.normpath(source))
            if mount and mount.kind == "hugetlbfs" and (match := _PAGE_SIZE.search(mount.options)):
                size = int(match[1]) << 10 * " KMG".index(match[2])
                pages[size] = size
        return pages


def _may_be_pages(source: str) -> bool:
    """Most containers have no such volume, and so do not need the mount table."""
    return len(source) <= MAX_PATH and ("~empty-dir/" in source or "huge" in source)


def _left_of(limits: _Pages, cpus: CpuState, container: Container) -> _Pages:
    """Return the part of a pod's limits that its other containers do not count."""
    others = [
        p.container for p in cpus.of_pod(container.pod_uid) if p.container.name != container.name
    ]
    left = {
        page: limit - sum(one.resources.huge_pages.get(page, 0) for one in others)
        for page, limit in limits.items()
    }
    return {page: size for page, size in left.items() if size > 0}


def _cgroup_path(parent: str) -> str:
    """systemd keeps the slice a-b.slice in a.slice."""
    if "/" in parent or not parent.endswith(".slice"):
        return posixpath.normpath(f"/{parent.lstrip('/')}")
    words = parent.removesuffix(".slice").split("-")
    return "".join(f"/{'-'.join(words[: n + 1])}.slice" for n in range(len(words)))


def _cgroup_size(page: int) -> str:
    unit = min((page.bit_length() - 1) // 10, 3)
    return f"{page >> 10 * unit}{' KMG'[unit]}B"
