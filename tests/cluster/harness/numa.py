"""The lab's kubelet on a fake NUMA machine with stub devices, and what it decides there."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from closeknit.model.idset import CpuSet
from tests.cluster.harness.lab import Lab
from tests.cluster.harness.pod import Pod
from tests.cluster.harness.waiting import wait_for

_HUGE_PAGES = "/sys/kernel/mm/hugepages"  # the kubelet reads the node's capacity here


@contextmanager
def numa_kubelet(
    lab: Lab,
    root: Path,
    devices: Mapping[str, Sequence[str]],
    drop_in: Mapping[str, object],
    **options: object,
) -> Iterator[None]:
    """Restart it on the machine in `root`. `devices` holds each device's NUMA nodes, as `0,1`."""
    config = root / "drop-in.yaml"
    config.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in drop_in.items()))
    lab.exec("mount", "--bind", f"{root}{_HUGE_PAGES}", _HUGE_PAGES)
    try:
        lab.restart_kubelet(sysfs=root, config=config, **options)
        for resource, homes in devices.items():
            stub = (sys.executable, "-m", "tests.cluster.harness.stub_plugin")
            lab.spawn("stub", *stub, resource, "--numa", *homes)
        lab.wait_allocatable({resource: len(homes) for resource, homes in devices.items()})
        yield
    finally:
        lab.exec("umount", "--lazy", _HUGE_PAGES)


def admit(lab: Lab, document: Mapping[str, Any], timeout: float = 30) -> Any:
    """Create a pod past the scheduler, and return it once the kubelet has decided."""
    pod = lab.create_pod_from({**document, "spec": {**document["spec"], "nodeName": "lab"}})
    return wait_for(f"a verdict on {pod.name}", pod.get, _decided, timeout)


def _decided(pod: Any) -> bool:
    # A kubelet that has just started gives a refused pod its reason before its phase.
    status = pod["status"]
    return status["phase"] == "Failed" or ("startTime" in status and "reason" not in status)


def remove(lab: Lab, name: str) -> None:
    Pod(lab.kubectl, name).delete()


def assignments(lab: Lab, uid: str) -> dict[str, dict[str, Any]]:
    """Return the `cpus`, `memory_numa` and `devices` of each container in the state files."""

    def state(name: str) -> Any:
        return json.loads(lab.exec("sh", "-c", f"cat /var/lib/kubelet/{name} || echo {{}}"))

    found: dict[str, dict[str, Any]] = {}
    for name, cpus in state("cpu_manager_state").get("entries", {}).get(uid, {}).items():
        found.setdefault(name, {})["cpus"] = list(CpuSet.parse(cpus))
    for name, blocks in state("memory_manager_state").get("entries", {}).get(uid, {}).items():
        found.setdefault(name, {})["memory_numa"] = sorted(blocks[0]["numaAffinity"])
    checkpoint = state("device-plugins/kubelet_internal_checkpoint").get("Data", {})
    for entry in checkpoint.get("PodDeviceEntries") or ():
        if entry["PodUID"] == uid:
            held = found.setdefault(entry["ContainerName"], {}).setdefault("devices", {})
            held[entry["ResourceName"]] = set().union(*entry["DeviceIDs"].values())
    return found
