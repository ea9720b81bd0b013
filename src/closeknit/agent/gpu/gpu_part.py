"""Wires the GPU plugin to the store, and answers the kubelet's calls by way of the allocator."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from closeknit.agent.problems import PartWhy, Problem, Severity, Subject, not_saved
from closeknit.agent.store import Store
from closeknit.allocator import devices as allocator
from closeknit.allocator.effects import Effects
from closeknit.allocator.gpu_shares import plugin_offer
from closeknit.allocator.state import NodeState
from closeknit.daemon.rpc_metrics import RpcMetrics
from closeknit.daemon.supervision import Service
from closeknit.deviceplugin.cdi import CdiDirectory
from closeknit.deviceplugin.serve import DeviceKind, serve_devices
from closeknit.gpu.fractions.allocation import AllocationKey
from closeknit.gpu.fractions.reasons import GpuWhy
from closeknit.gpu.health.monitor import HealthMonitor
from closeknit.gpu.inventory import (
    NO_GPUS,
    DeviceRequest,
    Inventory,
    card_of,
    name_nodes_in_environment,
)
from closeknit.gpu.paths import PluginPaths, link_dir
from closeknit.gpu.scanner import Scanner, gpu_dirs
from closeknit.gpu.settings import (
    CDI_KIND,
    NAMESPACE,
    ByPath,
    GpuSettings,
    LabelSettings,
    full_name,
)
from closeknit.host.discovery import sysfs
from closeknit.host.root import Root
from closeknit.model.devices import AllocateResponse, PreferredRequest, Resource
from closeknit.model.errors import NotAllocatedError
from closeknit.model.gpu import Gpu, GpuKind
from closeknit.model.pod import Pod

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink
    from closeknit.agent.gpu.label_watch import LabelWatch
    from closeknit.agent.gpu.pod_lookup import PodLookup
    from closeknit.agent.gpu.reconciler import Reconciler

log = logging.getLogger(__name__)

_AFTER_THE_LIST_SECONDS = 0.1  # the kubelet hears of a change first


class GpuPart:
    def __init__(
        self,
        store: Store,
        root: Root,
        settings: GpuSettings,
        paths: PluginPaths,
        *,
        sizing: LabelSettings | None = None,
        records: bool = False,
        link: "ClusterLink | None" = None,
        reads_pods: bool = True,
    ) -> None:
        """With `records`, a `link` and `reads_pods`, the part looks up the pod of each call."""
        self._store, self._root, self._paths, self._link = store, root, paths, link
        self._rescan = asyncio.Event()
        self._is_closed = False
        self.is_retired = False  # then only claims get GPUs
        self._offer: tuple[Resource, ...] = ()
        self.claims_known: asyncio.Event | None = None  # with the DRA driver
        self.rpc_metrics = RpcMetrics()
        self.health = HealthMonitor(root, settings.health, self._rescan.set)
        self._scanner = Scanner(
            root, settings, paths.state, self.health, sizing, self._cards_in_use
        )
        self.reconciler: Reconciler | None = None
        self.lookup: PodLookup | None = None
        self.labels: LabelWatch | None = None
        self._record_services = self.keep_records(link, sizing) if records else {}
        self._read_pods(reads_pods)

    def keep_records(
        self, link: "ClusterLink | None", sizing: LabelSettings | None
    ) -> dict[str, Service]:
        """Record who has which GPU, and follow the node's labels. The caller runs the result."""
        from closeknit.agent.gpu import reconciler  # the plain plugin does not pay for it

        self._link, self._scanner.sizing = link, sizing
        self.reconciler = reconciler.Reconciler(self._store, self._paths, link, self._scanner)
        self._store.subscribe(self._follow_holders)
        if link:
            from closeknit.agent.gpu import label_watch

            state, sizing = self._paths.state, sizing or LabelSettings()
            self.labels = label_watch.LabelWatch(link.labels, state, sizing, self._follow_labels)
            if self._offer:
                self.labels.assume_none()
        return {"The reconciler of GPU allocations": self.reconciler.run}

    @property
    def pods(self) -> Mapping[str, Pod]:
        return (self._link and self._link.pods) or {}

    @property
    def settings(self) -> GpuSettings:
        return self._scanner.settings

    def offer(self) -> tuple[Resource, ...]:
        return self._offer_of(self._store.node)

    def _offer_of(self, node: NodeState) -> tuple[Resource, ...]:
        return () if self._is_paused() else plugin_offer(node, is_retired=self.is_retired)

    def _is_paused(self) -> bool:
        return bool(self.settings.withheld or (self.labels and self.labels.is_unknown))

    def reconfigure(self, settings: GpuSettings, *, reads_pods: bool) -> None:
        """Change the offer in place. The kubelet refuses pods while a plugin is not registered."""
        self._scanner.settings = settings
        self.health.reconfigure(settings.health)
        self._read_pods(reads_pods)
        self._rescan.set()

    def serve_claims(self, is_wanted: bool, *, with_plugin: bool) -> None:
        """Share the GPUs with the DRA driver, or leave them all to it."""
        if (is_retired := is_wanted and not with_plugin) != self.is_retired:
            self.is_retired = is_retired
            self._rescan.set()
        if self.reconciler and self._link and is_wanted != self.reconciler.serves_claims:
            self.reconciler.serve_claims(is_wanted)
            self._read_pods(self.lookup is not None)

    def _follow_holders(self, effects: Effects) -> None:
        old, new = effects.old, effects.new
        has_changed = new.claims is not old.claims or new.devices is not old.devices
        if has_changed and self.offer() != self._offer:
            self._rescan.set()

    def _follow_labels(self) -> None:
        """The store has the change at once, since a call of the kubelet may be waiting for it."""
        if self.labels and (node := self._store.node).inventory is not NO_GPUS:
            self._store.commit(replace(node, inventory=self.labels.applied_to(node.inventory)))
        self._rescan.set()

    def _read_pods(self, is_wanted: bool) -> None:
        if not (self.reconciler and self._link):
            return
        # The watch tells at once of a pod that has ended, whose GPU a claim may be waiting for.
        self.reconciler.reads_pods = is_wanted or self.reconciler.serves_claims
        if self.reconciler.reads_pods:
            self._link.watch_pods()
        if not is_wanted:
            self.lookup = None
        elif self.lookup is None:
            from closeknit.agent.gpu import pod_lookup

            socket = self._paths.pod_resources
            self.lookup = pod_lookup.PodLookup(self._link, self._store, self.reconciler, socket)

    def _read_checkpoint(self) -> bytes:
        from closeknit.kubelet.state import DEVICE_FILE  # only if cards were renumbered

        return (self._paths.kubelet / DEVICE_FILE).read_bytes()

    def _cards_in_use(self) -> set[str] | None:
        """A label must go on naming the same GPU, or a faulty one would be offered again."""
        from closeknit.deviceplugin.granted import granted_ids

        labelled = self.labels.cards if self.labels else set()
        try:
            ids = granted_ids(self._read_checkpoint())
        except OSError as error:
            return labelled if isinstance(error, FileNotFoundError) else None
        return None if ids is None else labelled.union(map(card_of, ids))

    def _warn_of_losses(self, inventory: Inventory) -> None:
        """The plain plugin knows pods only by their UIDs in the checkpoint, and has only a log."""
        from closeknit.deviceplugin.granted import grants
        from closeknit.gpu.losses import Holder, find_losses

        with suppress(OSError):
            holders = (
                Holder(AllocationKey(*key), key[0], one.ids, one.nodes, one.has_cdi_names)
                for key, one in grants(self._read_checkpoint()).items()
            )
            for loss in find_losses(inventory, self._scanner.addresses, holders):
                message, once = "If the pod with the UID %s still runs: %s %s", loss.holder.key
                log.warning(message, loss.holder.pod, loss.reason, loss.fix, extra={"topic": once})

    def close(self) -> None:
        """Keep a last scan from overwriting the inventory of the part that replaces this one."""
        self._is_closed = True
        self._store.unsubscribe(self._follow_holders)
        if self.labels:
            self.labels.close()

    def problems(self) -> Iterator[Problem]:
        if self.reconciler and self.reconciler.problem:  # pods still get their GPUs
            reason = PartWhy.GPU_USERS_UNKNOWN(error=self.reconciler.problem)
            yield Problem("GPU users", reason, severity=Severity.NOTICE, is_logged=True)
        if not self._store.are_devices_saved:
            yield not_saved("GPU users", "its checkpoint")
        if self.lookup:
            yield from self.lookup.problems()
        if self.labels:
            yield from self.labels.problems()
        for loss in self.reconciler.losses if self.reconciler else ():
            subject = Subject(loss.holder.pod, *loss.holder.key[:2])
            yield Problem("GPUs", loss.reason, loss.fix, Severity.WARNING, subject)
        for card, gpu in self._store.node.inventory.by_card.items():
            if cause := self.health.unhealthy.get(gpu.key):
                reason = PartWhy.GPU_UNHEALTHY(card=card, cause=cause)
                yield Problem("GPUs", reason, severity=Severity.WARNING, is_logged=True)
        if self.settings.fractions and (cards := self._without_memory()):
            fix = "Set the chart's agent.privileged, or GPU_MEMORY_OVERRIDE in agent.env."
            reason = PartWhy.GPU_MEMORY_UNKNOWN(cards=cards)
            yield Problem("GPUs", reason, fix, Severity.WARNING)

    def _without_memory(self) -> tuple[str, ...]:
        """An integrated GPU has no memory of its own to book."""
        return tuple(
            card
            for card, gpu in self._store.node.inventory.by_card.items()
            if gpu.memory_bytes is None and gpu.kind is not GpuKind.INTEGRATED
        )

    def services(self) -> dict[str, Service]:
        kind = DeviceKind(
            namespace=NAMESPACE,
            scan=self._scan,
            rescan_on=gpu_dirs(self._root),
            rescan=self._rescan,
            cdi=CdiDirectory(self._paths.cdi, CDI_KIND, self._paths.create_cdi),
            is_paused=self._is_paused,
            prefer=self.GetPreferredAllocation,
            after_allocate=self.Allocate,
            rpc_metrics=self.rpc_metrics,
        )
        services: dict[str, Service] = {
            "The GPU plugin": partial(self._serve, kind),
            "The GPUs' health check": self.health.run,
        }
        return services | self._record_services

    async def _serve(self, kind: DeviceKind) -> None:
        if self.claims_known and not self.claims_known.is_set():  # a peer's may hold any card
            self._scan()
            await self.claims_known.wait()
        await serve_devices(kind, self._paths.kubelet)

    def _scan(self) -> tuple[Resource, ...]:
        inventory, node = self._scanner.scan(), self._store.node
        if self.labels:
            inventory = self.labels.applied_to(inventory)
        if (node.inventory is NO_GPUS or inventory != node.inventory) and not self._is_closed:
            self._store.commit(replace(node, inventory=inventory))
            if not self.reconciler and self._scanner.has_moved_cards:
                loop = asyncio.get_running_loop()
                loop.call_later(_AFTER_THE_LIST_SECONDS, self._warn_of_losses, inventory)
            if self.reconciler and self._link and (node.claims or self.is_retired):
                self.reconciler.reconcile(self._link.pods)  # only free IDs may be withheld
        self._offer = self._offer_of(replace(self._store.node, inventory=inventory))
        return self._offer

    async def GetPreferredAllocation(
        self, resource: Resource, offer: PreferredRequest
    ) -> Sequence[str]:
        name, request = full_name(resource.name), None
        if self.labels:
            await self.labels.refresh()
        if self.lookup and name in self._store.node.inventory.resources:
            request = await self.lookup.for_preference(name, offer.size)
        node = self._store.node
        try:
            return allocator.prefer_devices(node, resource, offer, request)
        except Exception:
            if not node.aligns:
                raise
            log.exception("GPUs are chosen without regard to the CPUs, because of a fault")
            return allocator.prefer_devices(replace(node, policy=None), resource, offer, request)

    async def Allocate(
        self, resource: Resource, ids: Sequence[str], reply: AllocateResponse
    ) -> AllocateResponse:
        name, inventory = full_name(resource.name), self._store.node.inventory
        reply = name_nodes_in_environment(resource, reply)
        if name not in inventory.resources:  # a monitoring resource
            return reply
        if self.labels:
            await self.labels.refresh()
        lookup = self.lookup  # a reload may drop it meanwhile
        request = await lookup.for_allocation(name, len(ids)) if lookup else None
        try:
            node = self._allocate(name, ids, request)
        except NotAllocatedError as error:
            if error.reason.code is GpuWhy.CARD_DISABLED:  # the next pod must not get them too
                self._store.commit(allocator.without_holders(self._store.node, ids))
            if lookup and request:
                lookup.refused(request.pod.uid)
            raise
        if self.reconciler:
            self.reconciler.commit_allocation(node)
        if lookup and request and allocator.tile_variables(node, request, None):
            reply = replace(
                reply, env=reply.env | await self._tile_variables(lookup, node, request)
            )
        links = self.by_path_links(inventory.gpus_of(ids))
        return replace(reply, directories=links) if links else reply

    def claimed_mask(self, pod_uid: str, container: str) -> dict[str, str]:
        """Return the tile mask of a container that has claimed GPUs, for NRI to set."""
        if not ((node := self._store.node).claims and (pod := self.pods.get(pod_uid))):
            return {}
        from closeknit.allocator.claim_masks import container_mask  # only with DRA

        specs = (one for one in pod.containers if one.name == container)
        return next((container_mask(node, pod, spec) for spec in specs), {})

    def by_path_links(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """Return the mount that gives a container links to only these GPUs, if that is wanted."""
        if self.settings.by_path is ByPath.LINKS and (made := link_dir(self._paths.state, gpus)):
            return {sysfs.BY_PATH_DIR: str(self._paths.state_on_host / made)}
        return {}

    def _allocate(self, name: str, ids: Sequence[str], request: DeviceRequest | None) -> NodeState:
        """Allocate without a reservation if that fails, since a failed Allocate ends the pod."""
        try:
            return allocator.allocate_devices(self._store.node, name, ids, request)
        except NotAllocatedError:
            raise
        except Exception:
            log.exception("No CPUs are reserved for a container, because of a fault")
            return allocator.book_devices(self._store.node, name, ids, request)

    async def _tile_variables(
        self, lookup: "PodLookup", node: NodeState, request: DeviceRequest
    ) -> dict[str, str]:
        hierarchy, warnings = await lookup.tile_hierarchy(request)
        if warnings and (allocation := self._store.node.devices.get(request.key)):
            allocation = replace(allocation, warnings=(*allocation.warnings, *warnings))
            self._store.commit(allocator.with_allocation(self._store.node, allocation))
        return allocator.tile_variables(node, request, hierarchy)
