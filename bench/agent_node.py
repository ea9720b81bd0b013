"""A fake node on which the agent finds something to do for each of its features."""

import asyncio
import json
import ssl
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

from bench.deviceplugin.cluster import bulky_pod
from bench.joint_churn import Shape, two_sockets, with_intel
from bench.nri_policy import CLASSES
from bench.report import BenchError
from closeknit.demo.api_server import NODE_NAME, ApiServer, Object
from closeknit.demo.dra import allocated_claim, claiming
from closeknit.demo.kubelet import known_devices
from closeknit.demo.node import Node
from closeknit.kubelet import config_format
from closeknit.model import node_paths
from closeknit.model.devices import CPU_DRIVER, CPUS_RESOURCE, GPU_DRIVER
from closeknit.model.kubelet import KubeletSettings
from closeknit.model.pod import ContainerSpec, Pod
from closeknit.report.node_report import USAGE, decode_usage
from tests.support.api_server import GPU_OBJECTS, POLICIES, make_certificate, merged
from tests.support.cgroups import CgroupRuntime
from tests.support.checkpoints import write_checkpoint
from tests.support.cri import FakeCri
from tests.support.dra import result
from tests.support.interrupts import Interrupts
from tests.support.sidecars import WELL, LevelZero, Xpumd

SHAPE = Shape("256 CPUs, 8 GPUs", with_intel(two_sockets(2, 32), 0, 0, 1, 1, 2, 2, 3, 3), shares=20)
FLAGS = ("--report", "--config-namespace=default", "--gpu-from-cluster", "--daemon-set=a/b")
ENVIRONMENT = {"GPU_MEMORY_OVERRIDE": str(16 << 30)}  # a sample's cards cannot be asked

_REPORTS = "noderesourcetopologies"
_LABELS = {"example.com/gpu": "true"}
_IRQS = {"irq-affinity.resource-policy.nri.io": "{claim: ['*eth0*'], mask: ['*']}"}
_QUEUES = 256  # of a NIC, with an interrupt each

_FRACTION = {"cpu": "200m", "gpu.intel.com/i915": 1, "gpu.intel.com/millicores": 50}
_SHARED = {"cpu": "50m"}, {"cpu": "500m"}, {"cpu": "100m"}
_EXCLUSIVE, _CLAIMING = {"cpu": 2, CPUS_RESOURCE: 2}, {"cpu": 2}
_LIMITS = (_EXCLUSIVE, _FRACTION, *_SHARED, _CLAIMING, _FRACTION, *_SHARED)  # the pods take turns


class _Cluster(ApiServer):
    """It adds TLS, which costs a client several MiB, and one object of each custom resource."""

    def __init__(self, kubeconfig: Path, specs: dict[str, Object]) -> None:
        super().__init__(kubeconfig)
        metadata = {"name": f"node.{NODE_NAME}", "uid": "it", "generation": 1}
        self.custom = {kind: {"metadata": metadata, "spec": spec} for kind, spec in specs.items()}
        self.patch_node({"metadata": {"labels": _LABELS}})

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._server.close()
        certificate = make_certificate(self.kubeconfig.parent)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", ssl=context)
        config = json.loads(self.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {
            "server": f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}",
            "certificate-authority": str(certificate),
        }
        self.kubeconfig.write_text(json.dumps(config))
        return self

    def _answer(self, resource: str, name: str, body: Object) -> Object:
        if resource == "balloonspolicies":
            return self._listing(())
        if resource not in (POLICIES, GPU_OBJECTS, _REPORTS):
            return super()._answer(resource, name, body)
        if body:
            changed = merged(self.custom.get(resource), body)
            self.custom[resource] = self._announce("MODIFIED", changed, f"{resource}/")
        return self.custom[resource] if name or body else self._listing([self.custom[resource]])


class BusyNode(Node):
    def __init__(self, root: Path) -> None:
        super().__init__(root, SHAPE.name)
        self._xpumd = Xpumd(root / "xpumd.sock")
        readings = dict.fromkeys(("GetDeviceTemperature", "GetDeviceMemoryAmount"), b"")
        self._level_zero = LevelZero(root / "level-zero.sock", GetDeviceHealth=WELL, **readings)
        health = {"xpumdEndpoint": self._xpumd.socket, "levelZeroSocket": self._level_zero.socket}
        gpu = {
            "nodeSelector": _LABELS,
            "sharedDevNum": SHAPE.shares,
            "resourceManager": True,
            "preferredAllocationPolicy": "balanced",
            "enableMonitoring": True,
            "health": {key: str(socket) for key, socket in health.items()},
        }
        policy = {"reservedResources": {"cpu": "750m"}, **CLASSES}
        self._cluster = _Cluster(self.api.kubeconfig, {POLICIES: policy, GPU_OBJECTS: gpu})
        self.api = self.dra._api = self._cluster
        self.runtime = CgroupRuntime(self._inside(node_paths.NRI_SOCKET), root)
        self.config.write_text(json.dumps({"gpu": {}, "dra": {"gpu": True, "cpu": True}}))
        self._inside(node_paths.KUBELET_CONFIG).write_bytes(config_format.encode(KubeletSettings()))
        irqs = Interrupts(root)
        for at in range(_QUEUES):
            irqs.add(100 + at, f"IR-PCI-MSIX {at}-edge ice-eth1-TxRx-{at}", str(self.machine.cpus))

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        cri = FakeCri(self.runtime).serving(self._inside(node_paths.CONTAINERD_SOCKET))
        with self._xpumd, self._level_zero:
            async with self, cri:
                await self.serve_claims()
                yield

    async def start_pod(self, index: int) -> None:
        limits = _LIMITS[index % len(_LIMITS)]
        pod = bulky_pod(index, limits | {"memory": "1Gi"})
        name = pod["metadata"]["name"]
        if limits is _EXCLUSIVE:
            pod["metadata"]["annotations"] |= _IRQS
        elif limits is _CLAIMING:
            self.api.claims[name] = allocated_claim(name, [name], *self._devices(index))
            pod = claiming(pod, name)
        if refusal := (await self.run(pod)).refusal:
            raise BenchError(f"{name} was refused: {refusal}")

    async def until_served(self) -> None:
        await super().until_served()
        await self.kubelet.until(lambda: CPUS_RESOURCE in self.kubelet.plugins)
        self._write_checkpoint()

    async def _create(
        self, pod: Pod, container: ContainerSpec, nodes: list[str], env: Mapping[str, str]
    ) -> None:
        if pod.uid in self._admission.assignments.pods:
            self._write_checkpoint()
        await super()._create(pod, container, nodes, env)

    def _write_checkpoint(self) -> None:
        """The fake kubelet writes none, and the reporter needs it."""
        known = {name: known_devices(plugin) for name, plugin in self.kubelet.plugins.items()}
        directory = self._inside(node_paths.DEVICE_PLUGIN_DIR)
        write_checkpoint(directory, known, self._admission.assignments.devices)

    def _devices(self, index: int) -> list[Object]:
        """Claims take the GPUs in turns, with CPUs beside them."""
        gpus, nodes = list(self.api.devices(GPU_DRIVER)), list(self.api.devices(CPU_DRIVER))
        at, share = index // len(_LIMITS) % len(gpus), str(uuid.uuid4())
        near = nodes[at * len(nodes) // len(gpus)]
        return [
            result(gpus[at], GPU_DRIVER, "a", consumedCapacity={"millicores": "50"}, shareID=share),
            result(near, CPU_DRIVER, "b", consumedCapacity={"dra.cpu/cpu": "2"}, shareID=share),
        ]

    async def idle_features(self) -> list[str]:
        """Name each feature that has not done its work for the pods that there are."""
        self._xpumd.report(self.machine.gpus[0].address, severity=0)
        status, custom = await self.status(), self._cluster.custom
        running, claims = self.runtime.containers.values(), len(self.api.claims)
        texts = custom.get(_REPORTS, {}).get("metadata", {}).get("annotations", {})
        usage = decode_usage(texts[USAGE], "the report") if USAGE in texts else None
        reported = usage and sum(not one.container.is_holder for one in usage.placed)
        classed = [one for pod in status.pods for one in pod.containers if one.cpu_class == "fast"]
        verified = sum(one.against == "kernel" for one in status.verifications)
        rounds = len(running) // len(_LIMITS)
        is_at_work = {
            "the CPU policy": len(status.pods) == sum(bool(one.cpus) for one in running),
            "CPU classes": len(classed) >= rounds,
            "the GPUs": sum(len(gpu.users) for gpu in status.gpus) == 3 * rounds,
            "the DRA drivers": sum(not one.refusal for one in status.claims) == 2 * claims
            and all(map(self.api.devices, (GPU_DRIVER, CPU_DRIVER))),
            CPUS_RESOURCE: usage and len(usage.tokens) == rounds,
            "IRQ affinity": not running or len(status.interrupts or ()) > _QUEUES,
            "the verifier": verified == len(running),
            "the reporter": reported == len(running),
            "the cluster's settings": all("status" in custom[k] for k in (POLICIES, GPU_OBJECTS)),
            "GPU health": self._xpumd.requests and self._level_zero.requests,
        }
        problems = [f"{part.name} ({part.state})" for part in status.parts if not part.fine]
        return [name for name, works in is_at_work.items() if not works] + problems
