"""The cluster and its nodes, and the programs that a test starts in it."""

import itertools
import json
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from closeknit.model.devices import CPUS_RESOURCE
from closeknit.parse.quantity import parse_amount
from tests.cluster.harness.pod import Pod, manifest
from tests.cluster.harness.waiting import LabError, wait_for
from tests.support.shared import REPOSITORY

SCRIPT = REPOSITORY / "lab/lab.sh"
PLUGIN_DIR = "/var/lib/kubelet/device-plugins"
REGISTRY = "/var/lib/kubelet/plugins_registry"
CHECKPOINT = f"{PLUGIN_DIR}/kubelet_internal_checkpoint"


def _script(*args: object, stdin: str = "") -> str:
    command = [str(arg) for arg in (SCRIPT, *args)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=REPOSITORY)
    if done.returncode:
        raise LabError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def _flags(options: Mapping[str, object]) -> list[object]:
    return [
        word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)
    ]


@dataclass(frozen=True)
class Daemon:
    name: str
    pid: int  # as seen inside the lab
    process: subprocess.Popen[bytes]  # its parent outside, which ends as it does
    log_path: Path
    where: Sequence[object] = ()  # lab.sh's flags for its node

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def log(self) -> str:
        return self.log_path.read_text()

    def wait_log(self, text: str) -> None:
        wait_for(f"{self.name} to log {text!r}", self.log, lambda log: text in log)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Return the exit status."""
        if self.running:
            _script(*self.where, "exec", "sh", "-c", f"kill -{how.value} {self.pid} || :")
        return self.process.wait(timeout=10)


class Lab:
    """The cluster, as seen from one node.

    Kubelet options are those of lab.sh, as keywords: `policy="restricted", sysfs=root`.
    """

    def __init__(self, suite: str = "trixie", number: int | None = None) -> None:
        self.suite, self.name = suite, f"lab{number or ''}"
        self._where = ("--node", number) if number else ()
        self.logs = Path(_script("cache").strip(), "logs")
        self.daemons: list[Daemon] = []
        self._gpu_labels: set[str] = set()
        self._serial = itertools.count(1)
        self._reconfigured = False
        self._apiserver_has_flags = False
        self._gates = ""
        self._started = False

    def up(self) -> None:
        """Install what is missing, and wait until the node is Ready."""
        _script("install", self.suite)
        _script("up", "--suite", self.suite)
        self._started, self._gates = True, ""

    def down(self) -> None:
        """A lab that someone else started stays."""
        if self._started:
            _script("down")
        self._started = False

    @contextmanager
    def another_node(self, number: int, **options: object) -> Iterator["Lab"]:
        """The cluster has the node `labN` during the `with` block."""
        _script("--node", number, "up", *_flags(options))
        try:
            yield Lab(self.suite, number)
        finally:
            _script("--node", number, "down")

    def switch_to(self, suite: str) -> None:
        """Start again with another containerd, unless it has this one."""
        if not (self._started and suite == self.suite):
            self.down()
            self.suite = suite
            self.up()

    def set_gates(self, gates: str) -> None:
        """Restart the cluster's programs with these feature gates, unless they have them."""
        if gates != self._gates:
            _script("set-gates", gates)
            self._gates = gates

    def reset(self) -> None:
        """Take away all that a test leaves: pods, daemons, their files, kubelet options."""
        self.kubectl("delete", "pods", "--all", "--force", "--grace-period=0", "--wait=false")
        while self.daemons:
            self.daemons.pop().stop(signal.SIGKILL)
        left = f"/run/cdi/* {REGISTRY}/* {PLUGIN_DIR}/closeknit /var/lib/nri-resource-policy"
        self.exec("sh", "-c", f"rm -rf {left}")
        self._unpublish()
        if self._gpu_labels:
            self.label_gpus(*(f"{name}-" for name in self._gpu_labels))
            self._gpu_labels.clear()
        if self._apiserver_has_flags:
            self.restart_apiserver()
        if self._reconfigured:
            self.restart_kubelet(policy="none")  # any option brings back all the defaults
            self._reconfigured = False
        # Or the next test would take these devices for its own.
        self.wait_allocatable({})

    def label_gpus(self, *changes: str) -> None:
        """Change the labels of GPU Aware Scheduling, each as NAME=VALUE or NAME- without `gas-`."""
        self._gpu_labels.update(one.partition("=")[0] for one in changes if "=" in one)
        labels = (f"telemetry.aware.scheduling.lab/gas-{one}" for one in changes)
        self.kubectl("label", "node", self.name, "--overwrite", *labels)

    def _unpublish(self) -> None:
        """Remove the labels and resources that closeknit has recorded as its own."""
        annotations = self.get("node", self.name)["metadata"].get("annotations", {})
        if records := [key for key in annotations if key.startswith("closeknit/")]:
            gone = dict.fromkeys(key for one in records for key in annotations[one].split(","))
            patch = {
                "metadata": {"labels": gone, "annotations": dict.fromkeys(records)},
                "status": {"capacity": gone, "allocatable": gone},
            }
            how = "--subresource=status", "--type=merge"
            self.kubectl("patch", "node", self.name, *how, "-p", json.dumps(patch))

    def kubeconfig_for(self, namespace: str, account: str, directory: Path) -> Path:
        """Write one that logs in as this service account."""
        config = json.loads(self.kubectl("config", "view", "-o", "json"))
        # Nothing renews this token, and the usual hour would end a soak.
        token = self.kubectl("create", "token", account, "-n", namespace, "--duration=720h").strip()
        config["users"][0]["user"] = {"token": token}
        (directory / "kubeconfig").write_text(json.dumps(config))
        return directory / "kubeconfig"

    def exec(self, *command: object, stdin: str = "") -> str:
        """Run a command in the lab, from the top of the checkout, and return its output."""
        return _script(*self._where, "exec", *command, stdin=stdin)

    def kubectl(self, *args: object, stdin: str = "") -> str:
        return self.exec("kubectl", *args, stdin=stdin)

    def get(self, *what: str) -> Any:
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def spawn(self, name: str, *command: object) -> Daemon:
        """Start a program in the lab. Its output is kept beside the cluster's own logs."""
        name = f"{name}-{next(self._serial)}"
        log_path = self.logs / f"{name}.log"
        tell_pid = ("sh", "-c", 'echo $$; exec "$@" >&2', name)
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [str(word) for word in (SCRIPT, *self._where, "exec", *tell_pid, *command)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=REPOSITORY,
            )
        assert process.stdout
        with process.stdout:
            pid = process.stdout.readline()
        if not pid:
            raise LabError(f"{name} did not start: {log_path.read_text()}")
        self.daemons.append(Daemon(name, int(pid), process, log_path, self._where))
        return self.daemons[-1]

    def restart_kubelet(self, **options: object) -> None:
        """With options it is configured from scratch and loses its checkpoints."""
        self._reconfigured |= bool(options)
        _script(*self._where, "restart-kubelet", *_flags(options))

    def restart_containerd(self) -> None:
        _script(*self._where, "restart-containerd")

    def restart_apiserver(self, *flags: str) -> None:
        """The flags, such as feature gates, last until the next restart or `reset`."""
        self._apiserver_has_flags = bool(flags)
        _script("restart-apiserver", *flags)

    @contextmanager
    def rebooting(self) -> Iterator[None]:
        """The node is off during the `with` block. Daemons from `spawn` run on."""
        _script(*self._where, "power-off")
        try:
            yield
        finally:
            self.restart_containerd()
            self.restart_kubelet()

    def writes(self) -> list[str]:
        """Return what service accounts have written so far, or tried to, as `VERB PATH`."""
        entries = map(json.loads, (self.logs / "audit.log").read_text().splitlines())
        return [f"{one['verb']} {one['requestURI']}" for one in entries]

    def outside(self, path: str) -> Path:
        """Where this process finds a file of the lab's, much faster than by `exec`."""
        own = self.name if self._where else ""
        init = (self.logs.parent / "state" / own / "init.pid").read_text().strip()
        return Path(f"/proc/{init}/root{path}")

    def allocatable(self) -> dict[str, int]:
        """Return the extended resources of which the node has any, but for closeknit/cpus."""
        amounts = self.get("node", self.name)["status"]["allocatable"] | {CPUS_RESOURCE: "0"}
        return {key: parse_amount(key, n) for key, n in amounts.items() if "/" in key and n != "0"}

    def wait_cpu_tokens(self, wanted: int, field: str = "allocatable") -> None:
        def offered() -> int:
            return int(self.get("node", self.name)["status"][field].get(CPUS_RESOURCE, 0))

        wait_for(f"{wanted} of {CPUS_RESOURCE}", offered, lambda count: count == wanted)

    def wait_allocatable(self, wanted: Mapping[str, int], timeout: float = 30) -> None:
        what = f"the node to offer exactly {wanted}"
        wait_for(what, self.allocatable, lambda offered: offered == wanted, timeout)

    def create_pod(self, *limits: Mapping[str, object], **spec: object) -> Pod:
        """Create a pod with one idle container for each set of limits; `spec` adds fields."""
        return self.create_pod_from(manifest(f"pod-{next(self._serial)}", limits, spec))

    def create_pod_from(self, document: Mapping[str, Any]) -> Pod:
        self.kubectl("create", "--validate=false", "-f", "-", stdin=json.dumps(document))
        return Pod(self.kubectl, document["metadata"]["name"])

    def run_pod(self, *limits: Mapping[str, object], **spec: object) -> Pod:
        return self.create_pod(*limits, **spec).wait_running()

    def device_grants(self, pod: Pod | None = None) -> list[dict[str, Any]]:
        """Return the entries in the kubelet's device checkpoint: the pod's, or all."""
        entries = json.loads(self.exec("cat", CHECKPOINT))["Data"]["PodDeviceEntries"] or []
        uid = pod and pod.get()["metadata"]["uid"]
        return [entry for entry in entries if uid in (None, entry["PodUID"])]
