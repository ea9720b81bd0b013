"""The guest of lab/vm.sh with the chart installed, and what its kernel shows of a pod."""

import json
import subprocess
import time
from dataclasses import dataclass

from closeknit.model.idset import CpuSet, NodeSet
from tests.cluster.harness.helm import CHART, IMAGE, NAMESPACE, helm, image_dir, import_images, run
from tests.cluster.harness.pod import Pod, manifest
from tests.cluster.harness.waiting import LabError, wait_for
from tests.support.shared import REPOSITORY

PATIENCE = 400  # seconds: the guest is emulated
NODE_CPUS = CpuSet.parse("0-3"), CpuSet.parse("4-7")
BOOT_TRIES = 5  # under QEMU 7.2, the emulator or the kernel can crash in the first seconds
ISOLATED = CpuSet.parse("7")
GPUS = "0000:41:00.0", "0000:81:00.0"  # by NUMA node
I915 = "gpu.intel.com/i915"
VOLUME = "/mnt/nvme"  # on a multipath NVMe disk of NUMA node 1

VALUES = {
    "image": dict(zip(("repository", "tag"), IMAGE.split(":"), strict=True)),
    "config": {"gpu": {}, "cpuPolicy": {"reservedResources": {"cpu": "cpuset:0"}}},
    "agent": {"nodeSelector": {"kubernetes.io/hostname": "vm"}},
}


@dataclass(frozen=True)
class Cgroup:
    """A running container's cgroup. Every property reads the kernel's file afresh."""

    guest: "Guest"
    path: str

    def read(self, name):
        return self.guest.sh(f"cat {self.path}/{name}").strip()

    def write(self, name, value):
        self.guest.sh(f"echo {value} >{self.path}/{name}")

    @property
    def cpus(self):
        return CpuSet.parse(self.read("cpuset.cpus.effective"))

    @property
    def mems(self):
        return NodeSet.parse(self.read("cpuset.mems.effective"))

    def anonymous_pages(self):
        """Count the pages of its processes by NUMA node, from numa_maps."""
        script = f"for pid in $(cat {self.path}/cgroup.procs); do cat /proc/$pid/numa_maps; done"
        lines = (line for line in self.guest.sh(script).splitlines() if "file=" not in line)
        words = [word for line in lines for word in line.split()]
        return [sum(int(w[3:]) for w in words if w.startswith(f"N{node}=")) for node in (0, 1)]


class Guest:
    def __init__(self, lab):
        self.lab = lab

    def vm(self, *args, stdin=""):
        return run("lab/vm.sh", *args, stdin=stdin)

    def sh(self, script):
        return self.vm("exec", "sh", "-ec", script)

    def boot(self):
        self.vm("install")
        disk = self.lab.logs.parent / "nvme.img"
        disk.unlink(missing_ok=True)
        run("mkfs.ext4", "-q", disk, "64M")  # the guest has no mkfs
        nvme = (
            *("-drive", f"id=nvme,file={disk},format=raw,if=none"),
            *("-device", "nvme-subsys,id=subsystem"),
            *("-device", "nvme,serial=lab,subsys=subsystem,bus=node1-3"),
            *("-device", "nvme-ns,drive=nvme"),
        )
        command = "env", f"VM_APPEND=isolcpus={ISOLATED}", "lab/vm.sh", "up", *nvme
        for tries_left in reversed(range(BOOT_TRIES)):
            try:
                run(*command)
                break
            except LabError:
                if not tries_left:
                    raise
        # The kernel patches its code as the first quota comes or the last goes, and QEMU can trip.
        self.sh("systemd-run --unit=quota --property=CPUQuota=100% sleep infinity")

    def install_chart(self):
        import_images(self.lab)  # the chart's hooks may run on the lab's own node
        with (image_dir() / "closeknit.tar").open("rb") as image:
            command = "lab/vm.sh", "exec", "ctr", "-n", "k8s.io", "images", "import", "-"
            subprocess.run(command, stdin=image, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE)
        for address in GPUS:
            self.make_intel(address)
        self.set_values(VALUES)

    def set_values(self, values):
        """A new pod has the new file at once, where the kubelet would take a minute."""
        how = "--install", "--create-namespace", "-n", NAMESPACE, "-f", "-"
        anew = f"--set-string=agent.podAnnotations.revision={time.time_ns()}"
        self.lab.exec(helm(), "upgrade", "closeknit", CHART, *how, anew, stdin=json.dumps(values))
        rollout = "rollout", "status", "daemonset/closeknit-agent", f"--timeout={PATIENCE}s"
        self.lab.kubectl("-n", NAMESPACE, *rollout)
        self.wait_allocatable(I915, "2")
        self.wait_until_fine()

    def make_intel(self, address):
        """Disguise a virtio GPU as an i915 one, for the host and for an agent that runs."""
        script = (REPOSITORY / "lab/as-intel.sh").read_text()
        self.vm("exec", "sh", "-c", "cat >/run/as-intel.sh", stdin=script)
        self.sh(
            f"disguise='bash /run/as-intel.sh {address}'; $disguise; "
            "for pid in $(pgrep -x closeknit); do $disguise $pid; done; "
            f"echo change | tee /sys/bus/pci/devices/{address}/drm/card*/uevent"
        )

    def in_agent(self, *command):
        """Return the exit status and the output of a command in the agent's pod."""
        kubectl = "kubectl", "-n", NAMESPACE, "exec", "daemonset/closeknit-agent", "--"
        words = [str(REPOSITORY / "lab/lab.sh"), "exec", *kubectl, *command]
        done = subprocess.run(words, capture_output=True, text=True)
        return done.returncode, done.stdout

    def status(self):
        return self.in_agent("closeknit", "status")

    def status_of(self, pod):
        pods = json.loads(self.in_agent("closeknit", "status", "-o", "json")[1])["pods"]
        return next(one for one in pods if one["name"] == f"default/{pod.name}")["containers"][0]

    def metrics(self):
        address = self.lab.get("pods", "-n", NAMESPACE)["items"][0]["status"]["podIP"]
        url = f"http://{address}:8891/metrics"
        get = f"import urllib.request as r; print(r.urlopen({url!r}).read().decode())"
        return self.vm("exec", "python3", "-c", get)

    def log(self):
        return self.lab.kubectl("-n", NAMESPACE, "logs", "daemonset/closeknit-agent", "--tail=-1")

    def describe_agent(self):
        """Its last exit and its Events tell a crash from a probe that the guest has starved."""
        return self.lab.kubectl("-n", NAMESPACE, "describe", "pods")

    def events(self, pod):
        uid = pod.get()["metadata"]["uid"]
        events = self.lab.get("events", "--field-selector", f"involvedObject.uid={uid}")["items"]
        return [one["message"] for one in events if "closeknit" in json.dumps(one["source"])]

    def wait_until_fine(self):
        wait_for("`status` to exit with 0", self.status, lambda seen: seen[0] == 0, PATIENCE)

    def wait_allocatable(self, resource, amount):
        def offered():
            return self.lab.get("node", "vm")["status"]["allocatable"].get(resource, "0")

        wait_for(f"{amount} of {resource}", offered, lambda seen: seen == amount, PATIENCE)

    def run_pod(self, name, limits, container=None, **spec):
        document = manifest(name, [limits], {"nodeName": "vm", "restartPolicy": "Always", **spec})
        document["spec"]["containers"][0] |= container or {}
        pod = self.lab.create_pod_from(document)
        self.cgroup(pod)
        return pod

    def cgroup(self, pod: Pod) -> Cgroup:
        """Wait until the pod's container runs."""

        def find():
            for one in pod.status().get("containerStatuses", ()):
                if "running" in one["state"]:
                    scope = f"cri-containerd-{one['containerID'].rpartition('/')[2]}.scope"
                    return self.sh(f"find /sys/fs/cgroup/kubepods.slice -name {scope}").strip()
            return None

        return Cgroup(self, wait_for(f"{pod.name} to run", find, timeout=PATIENCE))

    def delete_pods(self):
        self.lab.kubectl("delete", "pods", "--all", "--grace-period=1", f"--timeout={PATIENCE}s")
