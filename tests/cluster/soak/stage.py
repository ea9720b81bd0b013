"""The agent with every part on, on a fake machine of 32 CPUs and four GPUs with two tiles each."""

import signal
import sys
from pathlib import Path

import yaml

from closeknit.host.files.tree import Tree
from closeknit.samples.hardware import CpuLayout, PowerLayout, add_power
from lab.fake_machine import Shape
from tests.cluster.harness.lab import PLUGIN_DIR, Lab
from tests.cluster.harness.node import FakeNode, gpu
from tests.cluster.harness.waiting import wait_for

CLOSEKNIT = Path(sys.executable).with_name("closeknit")
I915, TILES = "gpu.intel.com/i915", "gpu.intel.com/tiles"
CPUS = range(32)
TILES_PER_GPU = 2
GPUS = [
    gpu(card, device=0x0BD5, gts=TILES_PER_GPU, lmem_gib=16, numa_node=card // 2)
    for card in range(4)
]
CPU_STATE, GPU_STATE = STATE_DIRS = "/var/lib/nri-resource-policy", f"{PLUGIN_DIR}/closeknit"
STATE_BYTES = 4 << 20
ORIGINAL_KHZ, SLOW_KHZ, FAST_KHZ = 3_800_000, 2_000_000, 3_500_000
OFFER = {I915: 16, TILES: 8}
CONFIG = {
    # Packed, so that the tiles of one card go to different pods.
    "gpu": {"sharedDevNum": 4, "resourceManager": True, "preferredAllocationPolicy": "packed"},
    "cpuPolicy": {
        "reservedResources": {"cpu": "750m"},
        "sharedPoolCPUClass": "slow",
        "cpuClasses": [{"name": "slow", "maxFreq": "2GHz"}, {"name": "fast", "maxFreq": "3.5GHz"}],
    },
    "dra": {"gpu": True, "cpu": True, "shareableOn134": True},
}
GATES = "DRAConsumableCapacity=true"
_DRA_OBJECTS = "tests/cluster/soak/dra.yaml"


class Stage:
    def __init__(self, lab: Lab, directory: Path) -> None:
        self.lab = lab
        self.node = FakeNode(lab, directory / "node", Shape(nodes=2, cores_per_node=8))
        add_power(tree := Tree(), CpuLayout(sockets=2, cores_per_node=8), PowerLayout())
        tree.write_to(self.node.root)
        (self.node.root / "sys/fs").mkdir(exist_ok=True)
        (self.node.root / "sys/fs/cgroup").symlink_to("/run/lab/cgroup")
        self.node.plug(*GPUS)
        lab.restart_kubelet(sysfs=self.node.root)
        # They are small enough to fill, and shared so that a fault's mount reaches the agent.
        tmpfs = ("--mkdir", "--make-shared", "-t", "tmpfs", "-o", f"size={STATE_BYTES},mode=700")
        for state in STATE_DIRS:
            lab.exec("mount", *tmpfs, "tmpfs", state)
        lab.kubectl("apply", "-f", "examples/gpu-rbac.yaml", "-f", _DRA_OBJECTS)
        self._kubeconfig = lab.kubeconfig_for("kube-system", "closeknit-gpu", directory)
        self._config = directory / "config/agent.yaml"
        self._config.parent.mkdir()
        self.configure(yaml.safe_dump(CONFIG))
        self.start_agent()
        wait_for("the GPUs", lab.allocatable, lambda offered: OFFER.items() <= offered.items())

    def close(self) -> None:
        self.lab.kubectl("delete", "--wait=false", "-f", _DRA_OBJECTS)
        self.lab.kubectl("delete", "resourceslices,resourceclaimtemplates", "--all")
        self.lab.exec("umount", "--lazy", *STATE_DIRS)
        self.node.clear_dev()

    def configure(self, text: str) -> None:
        self._config.with_suffix(".new").write_text(text)
        self._config.with_suffix(".new").replace(self._config)

    def start_agent(self) -> None:
        flags = ("--config", self._config, "--kubeconfig", self._kubeconfig, "--node-name=lab")
        self.agent = self.node.spawn("agent", CLOSEKNIT, "agent", *flags)

    def kill_agent(self) -> None:
        assert self.agent.running, "the agent had ended by itself"
        self.agent.stop(signal.SIGKILL)

    def max_khz(self) -> list[int]:
        policies = self.node.root / "sys/devices/system/cpu/cpufreq"
        return [int((policies / f"policy{cpu}/scaling_max_freq").read_text()) for cpu in CPUS]

    def footprint(self) -> dict[str, int]:
        process = self.lab.outside(f"/proc/{self.agent.pid}")
        facts = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        return {
            "KiB": int(facts["VmRSS"].split()[0]),
            "descriptors": len(list((process / "fd").iterdir())),
            "threads": int(facts["Threads"]),
        }
