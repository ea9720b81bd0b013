"""Learns from the kubelet which devices other plugins offer, and which container has which.

The device manager's checkpoint is the best source. It goes by pod UID, has init containers too, and
is written before a pod's sandbox starts. Where it is not mounted, the PodResources API is asked
when a sandbox starts. No reply to the runtime waits for that answer.

Devices from claims are learnt from the API server, but only once a pod here has had a claim. The
watch on pods shows that, or else PodResources does.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from closeknit.agent.problems import PartWhy, Problem, Severity
from closeknit.agent.store import Store
from closeknit.allocator.containers import with_plugin_devices
from closeknit.allocator.effects import Effects
from closeknit.cpupolicy.container import Container
from closeknit.daemon.waiting import Backoff
from closeknit.daemon.watch import DirectoryWatch
from closeknit.host.state_file import file_identity
from closeknit.kubelet.checkpoint import CheckpointFile
from closeknit.kubelet.state import DeviceCheckpoint, Devices, decode_devices
from closeknit.model.devices import CPUS_RESOURCE
from closeknit.model.errors import InputError
from closeknit.model.kubelet import KnownDevice, Owner
from closeknit.model.plugin_devices import PluginDevice, identify
from closeknit.model.pod import Pod
from closeknit.model.runtime import RuntimePod

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink
    from closeknit.agent.cpu.claim_devices import ClaimDevices
    from closeknit.kubelet.pod_resources import HeldDevices

log = logging.getLogger(__name__)

POLL_SECONDS = 30.0  # the kubelet writes nothing when a plugin dies
GRACE_SECONDS = 10.0  # for a kubelet that restarts

_FIRST_RETRY_SECONDS = 0.1
_PAUSE_SECONDS = 0.02  # the kubelet limits the rate of these calls
_MOST_IDS = 256  # of one resource in one container; some plugins list each MiB of a GPU
_FIX = "Check that the kubelet runs, or mount its device plugin directory."
_CLAIMS_FIX = (
    "The agent needs Kubernetes 1.34 or later, and the rights to list and watch pods and "
    "resourceslices and to get resourceclaims."
)
_NO_CLUSTER = "it has no connection to the cluster."
_NO_CLUSTER_FIX = "Run `closeknit agent` with --node-name, and a service account or --kubeconfig."


class Answer(Struct, frozen=True):
    devices: tuple[PluginDevice, ...]
    is_whole: bool  # or else more may become known


class PodDevices:
    def __init__(
        self, store: Store, socket: Path, directory: Path | None, link: "ClusterLink | None" = None
    ) -> None:
        self._store, self._socket, self._link = store, socket, link
        self._directories = [socket.parent, *([directory] if directory else [])]
        self._file = CheckpointFile(directory, decode_devices) if directory else None
        self._file_identity: object = None
        self._checkpoint: DeviceCheckpoint | None = None
        self.on_change: Callable[[], None] = lambda: None  # `of` may answer differently now

        self._awaited: dict[str, RuntimePod] = {}  # by sandbox ID
        self._listed: dict[str, HeldDevices] = {}  # likewise
        self._offered: Devices | None = None  # as PodResources last listed them
        self._asked: tuple[object, object] = None, None  # the socket and the registered IDs then
        self._asked_at = -inf
        self._identified: tuple[object, ...] = ()  # what the store's devices were derived from
        self._has_socket = False
        self._failing: tuple[float, str] | None = None  # since when, and why
        self._wake, self._retry = asyncio.Event(), Backoff(_FIRST_RETRY_SECONDS, POLL_SECONDS)

        self._claims: ClaimDevices | None = None
        self._claims_since = inf
        self._has_seen_claim = asyncio.Event()

    @property
    def _is_on(self) -> bool:
        return self._store.node.cpus.layout.settings.pod_resource_api

    def of(self, container: Container) -> Answer:
        """Return what a container has from other plugins and claims, as of the last `catch_up`."""
        if not self._is_on:
            return Answer((), True)
        from_plugins, (claimed, is_whole) = self._from_plugins(container), self._claimed(container)
        is_whole &= from_plugins is not None
        if not (from_plugins or claimed):
            return Answer((), is_whole)
        machine, held = self._store.node.cpus.layout.machine, {**(from_plugins or {}), **claimed}
        return Answer(identify(machine, {n: held[n][:_MOST_IDS] for n in sorted(held)}), is_whole)

    def _from_plugins(self, container: Container) -> Devices | None:
        if checkpoint := self._checkpoint:
            return checkpoint.held.get(Owner(container.pod_uid, container.name), {})
        listed = self._listed.get(container.pod_id)
        return listed.by_container.get(container.name, {}) if listed else None

    def _claimed(self, container: Container) -> tuple[Devices, bool]:
        if self._link is None:
            return {}, True
        if (pod := self._watched.get(container.pod_uid)) is None:
            listed = self._listed.get(container.pod_id)
            return {}, not (listed is None or listed.has_claims or self._claims)
        if pod.claims and self._claims:
            return self._claims.of(pod, container.name)
        return {}, not pod.claims

    @property
    def _watched(self) -> Mapping[str, Pod]:
        return (self._link and self._link.pods) or {}

    def _needs_list(self, pod: RuntimePod) -> bool:
        """With the checkpoint, PodResources is asked only whether the node uses claims."""
        return not (
            self._checkpoint and (self._claims or pod.is_static or pod.uid in self._watched)
        )

    def expect(self, pod: RuntimePod) -> None:
        """Queue a sandbox for the next List call. An older list may have a pod of the same name."""
        if pod.id not in self._listed and pod.id not in self._awaited:
            self._awaited[pod.id] = pod
            if self._has_socket and self._needs_list(pod):
                self._retry.reset()
                self._wake.set()

    def forget(self, pod_id: str) -> None:
        self._awaited.pop(pod_id, None)
        self._listed.pop(pod_id, None)

    def synchronize(self, pods: Iterable[RuntimePod]) -> None:
        """Start over with the pods that run."""
        running = {pod.id: pod for pod in pods}
        for pod_id in {*self._awaited, *self._listed} - running.keys():
            self.forget(pod_id)
        for pod in running.values():
            self.expect(pod)

    def notice(self, effects: Effects) -> None:
        if effects.has_new_layout or effects.new.inventory is not effects.old.inventory:
            self._wake.set()

    def problems(self) -> Iterator[Problem]:
        if (error := self._lasting_error()) and not self._checkpoint:
            reason = PartWhy.DEVICES_UNKNOWN(error=error)
            yield Problem("CPU policy", reason, _FIX, Severity.WARNING)
        if self._claims and (trouble := self._claims.trouble):
            if asyncio.get_running_loop().time() - self._claims_since >= GRACE_SECONDS:
                reason = PartWhy.CLAIMS_UNKNOWN(error=trouble)
                yield Problem("CPU policy", reason, _CLAIMS_FIX, Severity.WARNING)
        elif not self._link and any(pod.has_claims for pod in self._listed.values()):
            reason = PartWhy.CLAIMS_UNKNOWN(error=_NO_CLUSTER)
            yield Problem("CPU policy", reason, _NO_CLUSTER_FIX, Severity.WARNING)

    def _lasting_error(self) -> str | None:
        if self._failing and asyncio.get_running_loop().time() - self._failing[0] >= GRACE_SECONDS:
            return self._failing[1]
        return None

    async def run(self) -> None:
        with DirectoryWatch(self._directories, wake=self._wake) as watch:
            while True:
                is_done = await self._refresh()
                await asyncio.sleep(_PAUSE_SECONDS)
                await watch.changed(POLL_SECONDS if is_done else self._retry.next_delay())

    async def follow_claims(self) -> None:
        if (link := self._link) is None:
            return
        link.listeners.append(self._notice_pods)
        try:
            self._notice_pods()
            await self._has_seen_claim.wait()
            from closeknit.agent.cpu.claim_devices import ClaimDevices  # only where claims are used

            self._claims = ClaimDevices(self._store, link, self._claims_changed)
            self._claims_since = asyncio.get_running_loop().time()
            log.info("Learning the devices of claims from the API server.")
            await self._claims.run()
        finally:
            link.listeners.remove(self._notice_pods)

    def _notice_pods(self) -> None:
        if self._claims:
            self._claims.pods_changed()
        elif self._is_on and any(pod.claims for pod in self._watched.values()):
            self._has_seen_claim.set()

    def _claims_changed(self) -> None:
        self.on_change()
        self._wake.set()  # for the GPUs on offer

    async def _refresh(self) -> bool:
        """Catch up with the kubelet, and return whether nothing is left to ask it."""
        self.catch_up()
        checkpoint = self._checkpoint if self._is_on else None
        socket = file_identity(self._socket) if self._is_on else None
        self._has_socket, is_done = socket is not None, True
        self._log_source()
        self._identify(checkpoint)
        try:
            if socket is None:
                self._offered = None
            else:
                is_done = await self._list_pods()
                await self._list_offered(socket, checkpoint)
        except InputError as error:
            since = self._failing[0] if self._failing else asyncio.get_running_loop().time()
            self._failing = since, f"{error.where} {error.problem}"
            return False
        self._failing = None
        self._identify(checkpoint)
        if is_done:
            self._retry.reset()
        return is_done

    def catch_up(self) -> None:
        """The kubelet replaces its checkpoint as a whole, so this is most often only a stat."""
        if not self._is_on:
            return
        if self._file and (identity := file_identity(self._file.path)) != self._file_identity:
            self._file_identity, self._checkpoint = identity, None
            try:
                self._checkpoint = self._file.read()
            except InputError as error:
                text = "%s: %s. Only PodResources tells of devices, and it omits init containers."
                log.warning(text, error.where, error.problem, extra={"topic": "device checkpoint"})

    def _log_source(self) -> None:
        if not self._is_on:
            return
        if self._checkpoint:
            source = "the kubelet's checkpoint"
        elif self._has_socket:
            source = "PodResources, which omits init containers; no device checkpoint was found"
        else:
            source = "their device nodes and variables alone, since no kubelet was found"
        log.info(
            "Learning containers' devices from %s.", source, extra={"topic": "devices' source"}
        )

    async def _list_pods(self) -> bool:
        """Return whether each sandbox was listed. A kubelet that has just started lists none."""
        needed = filter(self._needs_list, self._awaited.values())
        if not (asked := {pod.id: (pod.namespace, pod.name) for pod in needed}):
            return True
        from closeknit.kubelet.pod_resources import pod_devices  # gRPC, only if there is a kubelet

        listed = await pod_devices(self._socket)
        # After a forced deletion, a pod and its successor are listed under one name for a while.
        found = {i: listed[name][0] for i, name in asked.items() if len(listed.get(name, ())) == 1}
        for pod_id in found.keys() & self._awaited.keys():
            del self._awaited[pod_id]
            self._listed[pod_id] = found[pod_id]
        if any(pod.has_claims for pod in found.values()):
            self._has_seen_claim.set()
        containers = [held for pod in found.values() for held in pod.by_container.values()]
        resources = {name for held in containers for name in held}
        if resources - {CPUS_RESOURCE, *(self._offered or ())}:
            self._asked_at = -inf  # a plugin has come
        if containers:
            self.on_change()
        return len(found) == len(asked)

    async def _list_offered(self, socket: object, checkpoint: DeviceCheckpoint | None) -> None:
        now, asked = asyncio.get_running_loop().time(), (socket, checkpoint and checkpoint.healthy)
        is_due = asked != self._asked or now - self._asked_at >= POLL_SECONDS
        # A plugin that is back with the same devices leaves the checkpoint as it was before.
        if is_due or (checkpoint and checkpoint.healthy.keys() - (self._offered or {}).keys()):
            from closeknit.kubelet.pod_resources import allocatable_devices

            offered = await allocatable_devices(self._socket)
            offered.pop(CPUS_RESOURCE, None)
            self._offered, self._asked, self._asked_at = offered, asked, now

    def _identify(self, checkpoint: DeviceCheckpoint | None) -> None:
        """Put the devices on offer into the state, if they or the machine's have changed."""
        node, offered = self._store.node, self._offered
        if offered is None:  # the machine alone has to tell where they are
            registered = checkpoint.healthy.items() if checkpoint else ()
            offered = {r: tuple(KnownDevice(id_, None) for id_ in ids) for r, ids in registered}
        if self._claims and self._is_on:
            offered = {**offered, **self._claims.offered()}
        sources = offered, node.cpus.layout.machine.devices, node.inventory.gpus, bool(checkpoint)
        if sources != self._identified:
            self._identified = sources
            self._store.commit(with_plugin_devices(node, offered))
            self.on_change()
