"""Reads what the kernel shows of containers' cgroups, v1 and v2. Nothing here writes."""

import os
from collections import Counter
from functools import lru_cache

from msgspec import Struct

from closeknit.host.root import Root
from closeknit.model.idset import IdSet
from closeknit.model.runtime import CgroupReading

MOUNT = "/sys/fs/cgroup"
_MOST_BYTES = 1 << 16


class ContainerCgroup(Struct, frozen=True):
    """A container's directory in each hierarchy. With cgroup v2 they are all the same."""

    is_v2: bool
    cpuset: str
    cpu: str
    memory: str

    def read(self) -> CgroupReading | None:
        """Return the settings in effect, or None if the cgroup is gone or unreadable."""
        try:
            if self.is_v2:
                cpus = _ids(_read(f"{self.cpuset}/cpuset.cpus.effective"))
                mems = _ids(_read(f"{self.cpuset}/cpuset.mems.effective"))
                return CgroupReading(cpus, mems, weight=int(_read(f"{self.cpu}/cpu.weight")))
            cpus = _ids(_read(f"{self.cpuset}/cpuset.effective_cpus"))
            mems = _ids(_read(f"{self.cpuset}/cpuset.effective_mems"))
            return CgroupReading(cpus, mems, shares=int(_read(f"{self.cpu}/cpu.shares")))
        except (OSError, ValueError):
            return None

    def written(self) -> CgroupReading | None:
        """Return the cpuset as it was written, before the kernel narrowed it."""
        try:
            cpus, mems = (_ids(_read(f"{self.cpuset}/cpuset.{name}")) for name in ("cpus", "mems"))
        except (OSError, ValueError):
            return None
        return CgroupReading(cpus, mems)

    def is_in_use(self) -> bool:
        """Whether processes run here. Kata and gVisor run them elsewhere, and may leave it empty.

        v1 lists only the processes of the reader's PID namespace, so its memory has to tell.
        """
        try:
            if self.is_v2:
                return b"populated 1" in _read(f"{self.cpuset}/cgroup.events")
            return int(_read(f"{self.memory}/memory.usage_in_bytes")) > 0
        except (OSError, ValueError):
            return False

    def memory_by_node(self) -> dict[int, int]:
        """Return bytes or pages by NUMA node. This can take the kernel milliseconds."""
        amounts: Counter[int] = Counter()
        wanted = (b"anon", b"file") if self.is_v2 else (b"hierarchical_total",)
        try:
            for line in _read(f"{self.memory}/memory.numa_stat").splitlines():
                name, *nodes = line.split()
                if name.partition(b"=")[0] in wanted:
                    for node, _, amount in (one.partition(b"=") for one in nodes):
                        amounts[int(node.removeprefix(b"N"))] += int(amount)
        except (OSError, ValueError):
            return {}
        return amounts


class CgroupTree(Struct, frozen=True):
    """The top of the node's cgroups, as this process sees it."""

    top: ContainerCgroup

    @staticmethod
    def open(root: Root) -> "CgroupTree | None":
        unified, cpuset, cpu, memory = (
            root.locate_as_text(MOUNT + below) or os.devnull
            for below in ("", "/cpuset", "/cpu", "/memory")
        )
        if os.path.exists(f"{unified}/cgroup.controllers"):
            return CgroupTree(ContainerCgroup(True, unified, unified, unified))
        if os.path.exists(f"{cpuset}/cpuset.effective_cpus"):
            return CgroupTree(ContainerCgroup(False, cpuset, cpu, memory))
        return None

    def find(self, cgroups_path: str) -> ContainerCgroup | None:
        """Return the cgroup at a path of the runtime's, if the container's processes are in it."""
        if not (directory := directory_of(cgroups_path)):
            return None
        top = self.top
        # Under systemd, crun puts the processes and their settings one level down.
        below = ("/container", "") if directory.endswith(".scope") else ("",)
        for path in (directory + one for one in below):
            found = ContainerCgroup(top.is_v2, top.cpuset + path, top.cpu + path, top.memory + path)
            if found.is_in_use():
                return found
        return None


def directory_of(cgroups_path: str) -> str | None:
    """Convert either driver's path. systemd's is SLICE:PREFIX:NAME, where dashes nest slices."""
    path = cgroups_path
    if not path.startswith("/"):
        if path.count(":") != 2:
            return None
        parent, prefix, name = path.split(":")
        words = parent.removesuffix(".slice").split("-")
        slices = (f"/{'-'.join(words[: at + 1])}.slice" for at in range(len(words)))
        path = f"{''.join(slices)}/{prefix}-{name}.scope"
    return None if ".." in path.split("/") else path


def _read(path: str) -> bytes:
    """The verifier reads hundreds of files in a pass, and `open` would triple the cost."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, _MOST_BYTES)
    finally:
        os.close(descriptor)


@lru_cache(maxsize=256)  # most containers share a few sets
def _ids(raw: bytes) -> IdSet:
    return IdSet.parse(raw.decode())
