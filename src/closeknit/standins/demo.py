"""The demo: the real plugin, on a sample machine in a temporary folder, asked by a stand-in."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from closeknit.host.samples.catalog import build_sample
from closeknit.model import node_paths
from closeknit.model.errors import CloseknitError
from closeknit.model.machine import Machine
from closeknit.queries.machine import read_machine
from closeknit.standins.kubelet import Allocation, Kubelet
from closeknit.standins.process import daemon

SAMPLE = "server"
RESOURCE = "gpu.intel.com/i915"
PLUGIN_FLAGS = ("-shared-dev-num=2", "-allocation-policy=balanced")
_PODS = {"train": 2, "transcode": 1, "detect": 1, "infer": 2, "too-big": 3}


class DemoPod(Struct, frozen=True):
    name: str
    wanted: int
    free: int
    allocation: Allocation | None


class Demo(Struct, frozen=True):
    machine: Machine
    capacity: int
    pods: list[DemoPod]


def run_demo() -> Demo:
    with TemporaryDirectory(prefix="closeknit-") as folder:
        root = Path(folder)
        build_sample(SAMPLE).write_to(root)
        log = root / "plugin.log"
        try:
            return asyncio.run(_play(root, log))
        except CloseknitError as error:
            raise CloseknitError(f"{error} The plugin said: {log.read_text()}") from error


async def _play(root: Path, log: Path) -> Demo:
    async with (
        Kubelet(Path(f"{root}{node_paths.DEVICE_PLUGIN_DIR}")) as kubelet,
        daemon("gpu-plugin", f"-root={root}", *PLUGIN_FLAGS, log=log),
    ):
        await kubelet.until(kubelet.capacity)
        capacity = free = kubelet.capacity()[RESOURCE]
        pods = []
        for name, wanted in _PODS.items():
            allocations = await kubelet.admit({RESOURCE: wanted})
            pods.append(DemoPod(name, wanted, free, allocations[RESOURCE] if allocations else None))
            free -= wanted if allocations else 0
        return Demo(read_machine(root), capacity, pods)
