"""Keeps the allocations of GPUs true to the kubelet's checkpoint and the node's pods.

The device plugin API never says whom a device is for, nor when it comes back. The checkpoint has
the owners, and the pod list says which of them still live.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from closeknit.agent.store import Store
from closeknit.allocator.effects import Effects
from closeknit.allocator.state import NodeState
from closeknit.daemon.waiting import wait
from closeknit.deviceplugin.granted import Grant, grants
from closeknit.gpu.fractions.allocation import AllocationKey
from closeknit.gpu.fractions.masks import MASK
from closeknit.gpu.fractions.reconcile import reconcile, unknown_holders
from closeknit.gpu.inventory import NO_GPUS
from closeknit.gpu.losses import Holder, Loss, find_losses, nodes_by_card
from closeknit.gpu.paths import PluginPaths
from closeknit.gpu.scanner import Scanner
from closeknit.gpu.settings import NAMESPACE
from closeknit.kubelet.checkpoint import CheckpointFile
from closeknit.kubelet.state import decode_assignments
from closeknit.model.errors import InputError
from closeknit.model.kubelet import Assignments
from closeknit.model.pod import Pod, is_alive

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.2  # the kubelet writes its checkpoint just after our reply
_UNCONFIRMED_SECONDS = 10.0
_RECHECK_SECONDS = 60.0
_POLL_SECONDS = 2.0  # while no watch would tell of a change, or the state file cannot be written


class Reconciler:
    def __init__(
        self, store: Store, paths: PluginPaths, link: "ClusterLink | None", scanner: Scanner
    ) -> None:
        self._store, self._paths, self._link, self._scanner = store, paths, link, scanner
        self.reads_pods = link is not None  # else they come from the kubelet's PodResources API
        self.losses: list[Loss] = []
        self.serves_claims = False  # then the GPUs of unknown pods are counted too
        self.has_counted = False  # whether the allocations have all that claims must not get
        self._ended: set[str] = set()  # in the checkpoint, but gone from the API and the kubelet
        self._checkpoint = CheckpointFile(paths.kubelet, decode_assignments)
        self._grants = lru_cache(maxsize=1)(grants)  # decoded when needed
        # For each holder: the ID of its container, if known, and its cards' nodes at that time.
        self._started: dict[AllocationKey, tuple[str | None, Mapping[str, tuple[str, ...]]]] = {}
        self._allocated_at: dict[AllocationKey, float] = {}
        self._wake = asyncio.Event()
        self.held: Mapping[AllocationKey, tuple[str, ...]] = {}  # as the checkpoint has it
        self.problem: str | None = None  # why the GPUs' users are unknown
        store.open_devices(paths.state)

    def serve_claims(self, is_wanted: bool) -> None:
        self.serves_claims, self.has_counted = is_wanted, self.has_counted and is_wanted
        self._wake.set()

    def commit_allocation(self, new: NodeState) -> None:
        """Commit the result of Allocate, which the checkpoint has a while to confirm."""
        old = self._store.node.devices
        fresh = (key for key, one in new.devices.items() if one is not old.get(key))
        self._allocated_at |= dict.fromkeys(fresh, time.monotonic())
        self._store.commit(new)
        self._wake.set()

    def reconcile(self, pods: Mapping[str, Pod] | None) -> None:
        self._correct(self._read_checkpoint(), pods)

    def _correct(self, assignments: Assignments | None, pods: Mapping[str, Pod] | None) -> None:
        self.held = {
            AllocationKey(*owner, resource): tuple(sorted(ids))
            for owner, resources in (assignments.devices.items() if assignments else ())
            for resource, ids in resources.items()
        }
        since = time.monotonic() - _UNCONFIRMED_SECONDS
        self._allocated_at = recent = {k: at for k, at in self._allocated_at.items() if at > since}
        node, held = self._store.node, self.held if assignments else None
        devices = reconcile(
            node.inventory,
            node.devices,
            held,
            pods,
            recent,
            lambda k: self._grant(k).env.get(MASK, ""),
            node.claimed_gpus,
        )
        if self.serves_claims or node.claims:
            devices |= unknown_holders(node.inventory, devices, self.held, pods, self._ended)
        if devices != node.devices:
            self._store.commit(replace(node, devices=devices))

    def _grant(self, key: AllocationKey) -> Grant:
        return self._grants(self._checkpoint.content).get(key) or Grant()

    def _find_losses(self, pods: Mapping[str, Pod] | None) -> list[Loss]:
        node, addresses = self._store.node, self._scanner.addresses
        if node.inventory is NO_GPUS:
            return []
        nodes = nodes_by_card(node.inventory, addresses)
        before, self._started, holders = self._started, {}, []
        for key, (pod, ids) in self._owners(pods).items():
            placed = node.cpus.find(*key[:2]) if node.policy else None
            instance = placed.container.id if placed else None
            earlier = before[key][1] if key in before and before[key][0] == instance else {}
            self._started[key] = instance, (started_with := {**nodes, **earlier})
            grant = self._grant(key)
            holders.append(Holder(key, pod, ids, grant.nodes, grant.has_cdi_names, started_with))
        return find_losses(node.inventory, addresses, holders)

    def _owners(
        self, pods: Mapping[str, Pod] | None
    ) -> dict[AllocationKey, tuple[str, tuple[str, ...]]]:
        """Return each holder's pod and IDs. A GPU that went before our start has no allocation."""
        node = self._store.node
        pools = {pool.name for pool in node.inventory.settings.pools}
        return {
            key: (f"{pod.namespace}/{pod.name}", ids)
            for key, ids in self.held.items()
            if key.resource in pools or key.resource.startswith(f"{NAMESPACE}/")
            if (pod := (pods or {}).get(key.pod_uid)) and is_alive(pod)
        } | {one.key: (one.pod, one.ids) for one in node.owned_devices}

    def _read_checkpoint(self) -> Assignments | None:
        try:
            return self._checkpoint.read()
        except InputError as error:
            log.warning(
                "%s closeknit goes by its own records.", error, extra={"topic": "checkpoint"}
            )
            return None

    async def run(self) -> None:
        store, link = self._store, self._link
        self._wake.set()  # the first scan may have come before this task
        if link:
            link.listeners.append(self._wake.set)
        try:
            with store.subscribed(self._notice):
                while True:
                    is_polling = self._is_unwatched() or self.losses or not store.are_devices_saved
                    await wait(self._wake, _POLL_SECONDS if is_polling else _RECHECK_SECONDS)
                    await asyncio.sleep(_SETTLE_SECONDS)
                    self._wake.clear()
                    assignments = self._read_checkpoint()
                    if link and self.reads_pods:
                        pods, self.problem = link.pods, None
                    else:
                        pods = await self._ask_kubelet(assignments)
                    await self._find_ended(assignments, pods)
                    self._correct(assignments, pods)
                    if self.serves_claims and not self.has_counted and pods is not None:
                        self.has_counted = store.node.inventory is not NO_GPUS
                        store.signal()
                    self.losses = self._find_losses(pods)
                    if store.node.owned_devices or not store.are_devices_saved:
                        store.save_devices()  # the file may also have been removed
        finally:
            if link:
                link.listeners.remove(self._wake.set)

    def _is_unwatched(self) -> bool:
        """Whether an allocation can end without a word from the watch on pods."""
        return any(not (self.reads_pods and a.has_owner) for a in self._store.node.devices.values())

    async def _find_ended(
        self, assignments: Assignments | None, pods: Mapping[str, Pod] | None
    ) -> None:
        """A pod that the API server does not show may still run: static, or deleted by force."""
        node = self._store.node
        if not (assignments and pods is not None and (self.serves_claims or node.claims)):
            return
        unlisted = {
            owner.pod
            for owner, resources in assignments.devices.items()
            if owner.pod not in pods and any(map(node.inventory.gpus_of, resources.values()))
        }
        if unlisted - self._ended and self.reads_pods:
            unlisted -= (await self._ask_kubelet(assignments) or {}).keys()
        self._ended = unlisted

    def _notice(self, effects: Effects) -> None:
        if effects.new.inventory is not effects.old.inventory:
            self._wake.set()

    async def _ask_kubelet(self, assignments: Assignments | None) -> dict[str, Pod] | None:
        """Return the live pods that have GPUs, with as much of their specs as the kubelet tells."""
        node = self._store.node
        ours = {*node.inventory.resources, *(key.resource for key in node.devices)}
        if not assignments or all(map(ours.isdisjoint, assignments.devices.values())):
            self.problem = None
            return None
        from closeknit.kubelet.active_pods import active_pods  # an idle node does not pay for them
        from closeknit.kubelet.pod_resources import list_pods

        try:
            listed = await list_pods(self._paths.pod_resources)
        except InputError as error:
            self.problem, once = str(error), {"topic": "users"}
            log.warning("%s Until then the GPUs' users are unknown.", error, extra=once)
            return None
        self.problem = None
        return active_pods(assignments, listed)
