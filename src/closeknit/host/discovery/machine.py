"""Puts the parts together."""

from msgspec.structs import replace

from closeknit.host.discovery import cpus, gpu_memory, numa, sysfs
from closeknit.host.discovery.gpus import read_gpus
from closeknit.host.root import Root
from closeknit.model.errors import InputError
from closeknit.model.gpu import Gpu, GpuKind
from closeknit.model.idset import EMPTY
from closeknit.model.machine import MAX_CPUS, MAX_NODES, Machine

MAX_GPUS = 1024


def discover_machine(root: Root) -> Machine:
    gpus = discover_gpus(root)
    files = root.look()
    online, offline = cpus.read_online(files)
    highest_node = max(sysfs.numbered(files, sysfs.NODE_DIR, "node"), default=0)
    _check_size(root, (online | offline).bits.bit_length(), MAX_CPUS, "CPU ids")
    _check_size(root, highest_node + 1, MAX_NODES, "NUMA node ids")
    _check_size(root, len(gpus), MAX_GPUS, "GPUs")
    cpuinfo = cpus.read_cpuinfo(files)
    l2_caches = cpus.read_caches(files, online, level=2)
    cores = cpus.read_cores(files, online, cpuinfo, l2_caches)
    packages, dies = cpus.group_cores(cores)
    return Machine(
        cpu_model=cpuinfo.get(online.first, {}).get("model name"),
        cpus=online,
        offline_cpus=offline,
        isolated_cpus=(sysfs.ids(files, sysfs.CPU_DIR, "isolated") or EMPTY) & online,
        packages=packages,
        dies=dies,
        cores=cores,
        l2_caches=l2_caches,
        l3_caches=cpus.read_caches(files, online, level=3),
        numa_nodes=numa.read_nodes(files, online),
        gpus=gpus,
    )


def _check_size(root: Root, count: int, most: int, what: str) -> None:
    if count > most:
        problem = f"has {count:,} {what}, and closeknit reads up to {most:,}"
        raise InputError(root.name, problem, "Check that it is a copy of a real node")


def discover_gpus(root: Root) -> tuple[Gpu, ...]:
    """Read the GPUs, with the memory that only the driver (or a snapshot of its answer) tells."""

    def memory_of(gpu: Gpu) -> int | None:
        if known := gpu.memory_bytes or root.manifest.gpu_memory_bytes.get(gpu.key):
            return known
        if gpu.kind is GpuKind.INTEGRATED or gpu.driver not in ("i915", "xe") or not gpu.nodes:
            return None
        node = root.locate(gpu.nodes[-1])  # the render node, which needs fewer rights
        return gpu_memory.query_node(node, gpu.driver) if node else None

    return tuple(replace(gpu, memory_bytes=memory_of(gpu)) for gpu in read_gpus(root.look()))
