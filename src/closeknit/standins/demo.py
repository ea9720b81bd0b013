"""The demo: the real plugin, on a sample machine in a temporary folder, asked by a stand-in."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from closeknit.admission.predict import predict
from closeknit.admission.verdict import PodPrediction
from closeknit.host.root import open_root
from closeknit.host.samples.catalog import build_sample
from closeknit.model import node_paths
from closeknit.model.errors import CloseknitError
from closeknit.model.kubelet import KubeletNode
from closeknit.model.pod import CPU, MEMORY, MILLI, Container, Pod
from closeknit.queries.kubelet_node import read_kubelet_node
from closeknit.standins.admission import Outcome, PodAdmission
from closeknit.standins.kubelet import Kubelet
from closeknit.standins.process import daemon

SAMPLE = "server"
RESOURCE = "gpu.intel.com/i915"
PLUGIN_FLAGS = ("-shared-dev-num=2", "-allocation-policy=balanced")


def _pod(name: str, gpus: int, cpus: int) -> Pod:
    amounts = {RESOURCE: gpus, CPU: cpus * MILLI, MEMORY: 16 << 30}
    container = Container(name="main", requests=amounts, limits=amounts)
    return Pod(name=name, uid=name, containers=(container,))


# The last finds enough GPU shares and CPUs on the node, but not on one NUMA node.
PODS = (_pod("train", 2, 24), _pod("infer", 2, 8), _pod("video", 1, 4), _pod("big", 3, 4))


class Demo(Struct, frozen=True):
    node: KubeletNode
    outcomes: list[Outcome]
    explanation: PodPrediction  # of the last pod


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
        admission = PodAdmission(kubelet, read_kubelet_node(open_root(str(root)))[0])
        await kubelet.until(kubelet.capacity)
        outcomes = [await admission.admit(pod) for pod in PODS]
    return Demo(admission.node, outcomes, predict(admission.node, PODS[-1:])[0])
