"""Learns from the API server which devices the node's pods have through claims, of any driver.

Only the pod and its claims tell which container has which request: PodResources omits init
containers, and lists the whole claim for each container. A claim is read as soon as its pod is
bound, which is usually long before the first container is created.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator

from msgspec import Raw

from closeknit.agent.cluster_link import ClusterLink
from closeknit.agent.store import Store
from closeknit.daemon.waiting import Backoff, wait
from closeknit.kube.client import decode
from closeknit.kube.dra import SLICES, get_claim, slice_selectors
from closeknit.kube.errors import ClusterError
from closeknit.kube.informer import Informer
from closeknit.kube.objects import Identity
from closeknit.kubelet.state import Devices
from closeknit.model.claimed_devices import (
    DeviceKey,
    devices_of,
    gpus_on_offer,
    is_for_pod,
    located,
    published,
)
from closeknit.model.dra import Device, ResourceClaim, ResourceSlice
from closeknit.model.kubelet import KnownDevice
from closeknit.model.pod import Pod, is_alive

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 10.0


class ClaimDevices:
    def __init__(self, store: Store, link: ClusterLink, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `of` or `offered` may answer differently."""
        self._store, self._link, self._on_change = store, link, on_change
        self._claims: dict[tuple[str, str], ResourceClaim] = {}  # by pod UID and claim's name
        self._slices: dict[str, ResourceSlice] = {}
        self._published: dict[DeviceKey, Device] = {}
        # A claimed device may leave its slice, as a NIC does with the host's network namespace.
        self._last_seen: dict[DeviceKey, Device] = {}
        self._offered: tuple[object, Devices] = None, {}  # and what they were derived from
        self._wake, self._error = asyncio.Event(), ""
        self._watch = Informer(
            link.cluster,
            SLICES,
            slice_selectors(link.node_name),
            put=self._put_slice,
            drop=self._drop_slice,
            settled=self._follow_slices,
        )

    def of(self, pod: Pod, container: str) -> tuple[Devices, bool]:
        """Return a container's devices by driver, and whether all of them are known."""
        node, names = self._store.node, {one.name: one.claim for one in pod.claims}
        uses = [use for spec in pod.containers if spec.name == container for use in spec.claims]
        claims = [(self._claims.get((pod.uid, names.get(u.name, ""))), u.request) for u in uses]
        keys = {key for claim, request in claims if claim for key in devices_of(claim, request)}
        found: dict[str, tuple[KnownDevice, ...]] = {}
        for key in sorted(keys) if self._watch.first_listed.is_set() else ():
            device = self._last_seen.get(key) or Device(key.name)
            known = located(node.cpus.layout.machine, node.inventory.by_key, device)
            found[key.driver] = (*found.get(key.driver, ()), known)
        return found, all(claim for claim, _ in claims) and keys <= self._last_seen.keys()

    def offered(self) -> Devices:
        """This is asked after each change of the kubelet's checkpoint, so it is remembered."""
        node = self._store.node
        sources = node.cpus.layout.machine, node.inventory.by_key, self._published
        if sources != self._offered[0]:
            self._offered = sources, gpus_on_offer(*sources)
        return self._offered[1]

    @property
    def trouble(self) -> str | None:
        return self._link.pods_trouble or self._watch.trouble or self._error or None

    def pods_changed(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        self._link.watch_pods()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch.run())
            backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
            while True:
                self._wake.clear()
                if await wait(self._wake, None if await self._read() else backoff.next_delay()):
                    backoff.reset()

    async def _read(self) -> bool:
        """Read the claims of new pods, and return whether each is allocated. That is final."""
        wanted = dict(self._wanted())
        self._claims = {key: claim for key, claim in self._claims.items() if key in wanted}
        failure = ""
        for (pod_uid, name), namespace in wanted.items():
            if (pod_uid, name) in self._claims:
                continue
            try:
                claim = await get_claim(self._link.cluster, namespace, name)
            except ClusterError as error:
                failure = str(error)
                break
            if claim and is_for_pod(claim, pod_uid):
                self._claims[pod_uid, name] = claim
                self._on_change()
        self._error = failure
        return len(self._claims) == len(wanted)

    def _wanted(self) -> Iterator[tuple[tuple[str, str], str]]:
        for pod in filter(is_alive, (self._link.pods or {}).values()):
            yield from (((pod.uid, one.claim), pod.namespace) for one in pod.claims if one.claim)

    def _put_slice(self, who: Identity, content: Raw) -> None:
        try:
            self._slices[who.name] = decode(SLICES, content, ResourceSlice)
        except ClusterError as error:  # the other drivers' slices still count
            log.warning("Skipping %s: %s.", who.name, error.cause, extra={"topic": "slices"})

    def _drop_slice(self, name: str) -> None:
        self._slices.pop(name, None)

    def _follow_slices(self) -> None:
        held = {key for claim in self._claims.values() for key in devices_of(claim)}
        # What has only just left is kept too, since its claim may not have been read yet.
        kept = {key: one for key, one in self._last_seen.items() if key in held} | self._published
        self._published = published(self._slices.values())
        self._last_seen = kept | self._published
        self._on_change()
