"""A fake node in a directory, with an API server, a kubelet and a runtime for the real agent."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from grpclib import GRPCError
from msgspec import Struct

from closeknit.admission.setup import RefusedError
from closeknit.agent.monitoring import status_format
from closeknit.agent.monitoring.status_socket import ask_status
from closeknit.cpupolicy.cgroups import cgroup_for
from closeknit.cpupolicy.container import Resources
from closeknit.cpupolicy.requests import resources_of_pod
from closeknit.daemon import rpc
from closeknit.daemon.waiting import wait_until
from closeknit.demo.api_server import NODE_NAME, ApiServer, Object
from closeknit.demo.dra import DraManager, Edits
from closeknit.demo.kubelet import Kubelet, PodAdmission
from closeknit.demo.runtime import Runtime
from closeknit.dra.proto.dra_pb2 import Prepared
from closeknit.host.discovery.machine import discover_machine
from closeknit.kubelet import pod_resources
from closeknit.kubelet.proto import pod_resources_pb2 as pb
from closeknit.model import node_paths
from closeknit.model.errors import CloseknitError
from closeknit.model.idset import CpuSet
from closeknit.model.pod import CPU, MEMORY, ContainerSpec, Pod
from closeknit.model.runtime import (
    CLAIM_VARIABLE,
    DeviceNode,
    NamedClaim,
    RuntimeContainer,
    RuntimePod,
)
from closeknit.parse.fields import Field
from closeknit.parse.manifests import read_pod
from closeknit.samples.catalog import build_sample
from closeknit.samples.roots import open_root

_STOP_SECONDS = 5.0
_DRM_MAJOR = 226


class Admitted(Struct, frozen=True):
    refusal: str | None = None
    env: dict[str, str] = {}  # of all its containers
    env_by_container: dict[str, dict[str, str]] = {}


class Node:
    """An async context manager. The kubelet's own CPU and memory managers are off."""

    def __init__(self, root: Path, sample: str) -> None:
        build_sample(sample).write_to(root)
        self.root, self.config, self.log = root, root / "config.yaml", root / "agent.log"
        self._inside(node_paths.KUBELET_CONFIG).unlink()
        self.machine = discover_machine(open_root(str(root)))
        self.api = ApiServer(root / "kubeconfig")
        self.kubelet = Kubelet(self._inside(node_paths.DEVICE_PLUGIN_DIR))
        self.runtime = Runtime(self._inside(node_paths.NRI_SOCKET))
        registry = self._inside(node_paths.KUBELET_DIR) / node_paths.PLUGIN_REGISTRY
        self.dra = DraManager(registry, self._inside(node_paths.CDI_DIR), self.api)
        self._admission = PodAdmission(self.kubelet, self.machine)
        self._active: dict[str, Pod] = {}
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        socket = self._inside(node_paths.KUBELET_DIR) / node_paths.POD_RESOURCES_SOCKET
        socket.parent.mkdir(parents=True, exist_ok=True)
        routes = pod_resources.LIST.answered_by(self._list_pods)
        routes |= pod_resources.GET_ALLOCATABLE.answered_by(self._allocatable)
        lister = rpc.Listener(socket, routes)
        await lister.listen()
        self._cleanup.callback(lister.stop)
        for part in (self.api, self.kubelet, self.runtime):
            await self._cleanup.enter_async_context(part)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    @asynccontextmanager
    async def agent(self, *flags: str) -> AsyncIterator[asyncio.subprocess.Process]:
        """Run the real agent, and end it with SIGKILL."""
        where = (f"--root={self.root}", f"--kubeconfig={self.api.kubeconfig}")
        flags = (f"--config={self.config}", f"--node-name={NODE_NAME}", *where, *flags)
        async with daemon("agent", *flags, log=self.log) as process:
            yield process
            if process.returncode is None:
                process.kill()
        await self.runtime.until(lambda: not self.runtime.synchronized)
        await self.kubelet.until(lambda: not self.kubelet.capacity())

    async def until_served(self) -> None:
        await self.kubelet.until(self.kubelet.capacity)
        await self.runtime.until_synchronized()

    async def serve_claims(self) -> None:
        """Start the kubelet's DRA manager, before the agent. It also makes the directory of CDI."""
        await self._cleanup.enter_async_context(self.dra)

    async def until(self, condition: Callable[[], object], seconds: float = 20) -> None:
        """Wait for a change at the API server, or in the drivers that are registered."""
        if not await wait_until(self.api.changes, condition, seconds):
            raise CloseknitError(f"Waiting timed out. The slices are {list(self.api.slices)}.")

    async def status(self) -> status_format.AgentStatus:
        socket = self._inside(node_paths.STATUS_SOCKET)
        return status_format.decode(await asyncio.to_thread(ask_status, socket), str(socket))

    async def run(self, manifest: Object, create: bool = True) -> Admitted:
        """Admit and start a pod. A container's ID is POD.NAME. `create=False` only admits it.

        Its claims must be in `api.claims`.
        """
        pod = read_pod(Field(self.api.put(manifest, "Pending"), "a pod"))
        self._active[pod.name] = pod
        try:
            responses = await self._admission.admit(pod)
        except (GRPCError, RefusedError) as error:
            self._admission.forget(self._active.pop(pod.name).uid)
            self.api.put(manifest, "Failed")
            return Admitted(refusal=str(error.message))
        prepared = {c.name: await self.dra.prepare(self.api.claims[c.claim]) for c in pod.claims}
        if errors := [one.error for one in prepared.values() if one.error]:
            return Admitted(refusal=errors[0])
        edits = {one.name: self._claimed(one, prepared) for one in pod.containers}
        if create:
            for container in pod.containers:
                nodes = [node for response in responses[container.name] for node in response.nodes]
                claimed = edits[container.name]
                await self._create(pod, container, nodes + claimed.nodes, claimed.env)
            self.api.put(manifest, "Running")
        envs = {
            name: _merged(response.env for response in own) | edits[name].env
            for name, own in responses.items()
        }
        return Admitted(env=_merged(envs.values()), env_by_container=envs)

    def _claimed(self, container: ContainerSpec, prepared: Mapping[str, Prepared]) -> Edits:
        names = [
            name
            for use in container.claims
            for device in prepared[use.name].devices
            if use.request in ("", *device.request_names)
            for name in device.cdi_device_ids
        ]
        return self.dra.edits(names) if names else Edits()

    async def delete(self, name: str) -> None:
        if name in self.runtime.pods:
            await self.runtime.remove_pod(name)
        pod = self._active.pop(name)
        self._admission.forget(pod.uid)
        in_use = {one.claim for other in self._active.values() for one in other.claims}
        for claim in {one.claim for one in pod.claims} - in_use:
            await self.dra.unprepare(self.api.claims.pop(claim))
        self.api.delete(name)

    async def _create(
        self, pod: Pod, container: ContainerSpec, nodes: list[str], env: Mapping[str, str]
    ) -> None:
        requests, limits = container.requests, {**pod.pod_limits, **container.limits}
        resources = Resources(
            cpu=requests.get(CPU, limits.get(CPU, 0)),
            cpu_limit=limits.get(CPU, 0),
            memory=requests.get(MEMORY, 0),
            memory_limit=limits.get(MEMORY, 0),
        )
        memory = sum(node.memory_bytes or 0 for node in self.machine.numa_nodes)
        sandbox = RuntimePod(
            id=pod.name,
            uid=pod.uid,
            name=pod.name,
            namespace=pod.namespace,
            qos=pod.qos,
            labels=pod.labels,
            annotations=pod.annotations,
            cgroup=cgroup_for(resources_of_pod(pod), pod.qos, memory),
            is_static=pod.is_static,
        )
        created = RuntimeContainer(
            id=f"{pod.name}.{container.name}",
            name=container.name,
            pod=sandbox,
            is_privileged=container.is_privileged,
            cgroup=cgroup_for(resources, pod.qos, memory),
            devices=tuple(
                DeviceNode(path, False, _DRM_MAJOR, int("".join(filter(str.isdigit, path))))
                for path in nodes
            ),
            named_claims=tuple(
                NamedClaim(
                    *name.removeprefix(CLAIM_VARIABLE).partition("_")[::2], CpuSet.parse(cpus)
                )
                for name, cpus in env.items()
                if name.startswith(CLAIM_VARIABLE)
            ),
        )
        await self.runtime.create(created)
        await self.runtime.start(created.id)

    async def _list_pods(self, _: pb.Empty) -> pb.ListResponse:
        """Serve PodResources. The real kubelet also lists a pod just before it admits it."""
        held, reply = self._admission.assignments.devices, pb.ListResponse()
        listed = {
            pod.uid: reply.pods.add(name=pod.name, namespace=pod.namespace)
            for pod in self._active.values()
        }
        for owner, resources in held.items():
            devices = [one for name in resources for one in self._listed(name, resources[name])]
            listed[owner.pod].containers.add(name=owner.container, devices=devices)
        for pod in self._active.values():
            for spec in (one for one in pod.containers if one.claims):
                known = (one for one in listed[pod.uid].containers if one.name == spec.name)
                container = next(known, None) or listed[pod.uid].containers.add(name=spec.name)
                container.dynamic_resources.add()  # only their presence is read
        return reply

    async def _allocatable(self, _: pb.Empty) -> pb.AllocatableResponse:
        plugins = self.kubelet.plugins.items()
        devices = (
            one for name, plugin in plugins for one in self._listed(name, plugin.healthy_ids)
        )
        return pb.AllocatableResponse(devices=devices)

    def _listed(self, resource: str, ids: Iterable[str]) -> Iterator[pb.ContainerDevices]:
        plugin = self.kubelet.plugins.get(resource)
        known = {one.id: one for one in plugin.lists[-1]} if plugin and plugin.lists else {}
        for id_ in sorted(ids):
            nodes = (
                [pb.NUMANode(id=n.id) for n in known[id_].topology.nodes] if id_ in known else []
            )
            topology = pb.TopologyInfo(nodes=nodes) if nodes else None
            yield pb.ContainerDevices(resource_name=resource, device_ids=[id_], topology=topology)

    def _inside(self, path: str) -> Path:
        return Path(f"{self.root}{path}")


def _merged(envs: Iterable[Mapping[str, str]]) -> dict[str, str]:
    return {name: value for env in envs for name, value in env.items()}


@asynccontextmanager
async def daemon(*args: str, log: Path) -> AsyncIterator[asyncio.subprocess.Process]:
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "closeknit", *args),
            env=os.environ | {"no_proxy": "*", "NO_PROXY": "*"},  # its peers are all local
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()
