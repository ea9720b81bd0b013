"""Prepares and unprepares one driver's claims: the steps that are the same for every driver."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

from closeknit.agent.dra.driver import Driver
from closeknit.agent.dra.places import DriverPlaces
from closeknit.agent.dra.reasons import DraWhy
from closeknit.agent.store import Store
from closeknit.allocator.claims import (
    ClaimConflictError,
    ClaimKey,
    NotPreparedError,
    PreparedClaim,
    RefusedClaim,
)
from closeknit.allocator.state import NodeState
from closeknit.daemon.waiting import wait
from closeknit.dra.cdi import CdiFiles
from closeknit.dra.handlers import ClaimName, PreparedDevice
from closeknit.kube.client import Cluster
from closeknit.kube.dra import get_claim
from closeknit.kube.errors import ClusterError
from closeknit.model import wording
from closeknit.model.dra import ResourceClaim, Result
from closeknit.model.reason import Reason

log = logging.getLogger(__name__)

WAIT_SECONDS = 10.0  # a refusal costs the pod a minute, and the kubelet waits 45 s
_NO_CDI = "CDI is off. Give --cdi-dir the directory that the runtime reads."


class Preparer:
    def __init__(
        self, store: Store, places: DriverPlaces, cluster: Cluster | None, node_name: str
    ) -> None:
        self._store, self._places, self._cluster, self._pool = store, places, cluster, node_name
        self._name = name = places.driver
        self._cdi = CdiFiles(places.cdi, name, create=places.create_cdi) if places.cdi else None
        self.driver: Driver | None = None  # without its part, claims can only end
        self.knows_claims = asyncio.Event()  # set once every claim that runs on the node is booked
        self.is_cdi_ignored = False  # by the runtime
        self.cdi_failure: Reason | None = None
        # The names of unprepared claims by UID, for as long as their pods seem to run.
        self.released: dict[str, tuple[str, str]] = {}

    def claims(self) -> list[PreparedClaim | RefusedClaim]:
        """The claims for which the kubelet will send an Unprepare."""
        return self._store.node.claims_of(self._name)

    def ready_driver(self) -> Driver | None:
        return self.driver if self.driver and not self.driver.obstacle(self._store.node) else None

    async def prepare(self, name: ClaimName) -> Sequence[PreparedDevice]:
        key, claim = ClaimKey(name.uid, self._name), None
        self.released.pop(name.uid, None)
        try:
            claim = await self._read(name, key)
            return await self._prepare_when_possible(key, claim)
        except NotPreparedError as error:
            log.warning("%s: refused the claim %s: %s", self._name, name, error.reason)
            if key not in self._store.node.claims:
                pods, why = claim.pod_uids if claim else (), str(error.reason)
                refused = RefusedClaim(
                    key=key, namespace=name.namespace, name=name.name, pod_uids=pods, why=why
                )
                self._store.commit(self._store.node.with_refusal(refused))
            raise

    async def _read(self, name: ClaimName, key: ClaimKey) -> ResourceClaim | None:
        """Return None if the booking must do, as after a reboot while the API server is away."""
        if self._cluster is None:
            return None
        try:
            claim = await get_claim(self._cluster, name.namespace, name.name)
        except ClusterError as error:
            if key in self._store.node.claims:
                return None
            raise NotPreparedError(DraWhy.CLAIM_NOT_READ(error=str(error))) from error
        if claim is None or claim.metadata.uid != name.uid:
            raise NotPreparedError(DraWhy.CLAIM_REPLACED())
        return claim

    async def _prepare_when_possible(
        self, key: ClaimKey, claim: ResourceClaim | None
    ) -> Sequence[PreparedDevice]:
        """After a forced deletion, the next claim's Prepare comes before the old Unprepare."""
        clock, changed = asyncio.get_running_loop().time, asyncio.Event()
        deadline = clock() + WAIT_SECONDS
        with self._store.subscribed(lambda _: changed.set()):
            while True:
                try:
                    return self._prepare_now(key, claim)
                except ClaimConflictError:
                    changed.clear()
                    if clock() >= deadline or not await wait(changed, deadline - clock()):
                        raise

    def _prepare_now(self, key: ClaimKey, claim: ResourceClaim | None) -> Sequence[PreparedDevice]:
        node, driver = self._store.node, self.driver
        if driver is None or (claim is None and key not in node.claims):
            raise NotPreparedError(DraWhy.DRA_DRIVER_OFF(driver=self._name))
        if obstacle := driver.obstacle(node):
            raise ClaimConflictError(obstacle)
        if not self.knows_claims.is_set():
            raise ClaimConflictError(DraWhy.CLAIMS_NOT_KNOWN())
        if claim:
            node = self._booked(driver, claim, is_running=False)
        prepared = node.claims[key]
        devices = [
            PreparedDevice(
                request=one.request,
                name=one.name,
                share_id=one.share_id,
                cdi_names=driver.cdi_names(node, prepared, one),
            )
            for one in prepared.devices
        ]
        self._write_cdi(driver, node, prepared)
        self._store.commit(node)
        names = wording.listing(one.name for one in devices)
        log.info("%s: prepared the claim %s, with %s", self._name, prepared.title, names)
        return devices

    def _booked(self, driver: Driver, claim: ResourceClaim, *, is_running: bool) -> NodeState:
        """Return the state with the claim in it. Raise NotPreparedError."""
        node, key = self._store.node, ClaimKey(claim.metadata.uid, self._name)
        if not (results := claim.results_of(self._name, self._pool)):
            raise NotPreparedError(DraWhy.CLAIM_NOT_FOR_NODE(driver=self._name, node=self._pool))
        if (known := node.claims.get(key)) and _matches(known, results):
            return node.with_claim_users(key, claim.pod_uids)
        if not is_running:
            self._refuse_parameters(claim, results)
        # If it is known, it has been allocated anew, and we have missed its Unprepare.
        node = (driver.unprepare(node, known) if known else node).without_claim(key)
        return driver.prepare(node, claim, results, is_running=is_running)

    def _refuse_parameters(self, claim: ResourceClaim, results: Sequence[Result]) -> None:
        """Ignoring them would give the pod something else than its author asked for."""
        assert claim.status.allocation
        requests = {name for one in results for name in (one.request, one.main_request)}
        for config in claim.status.allocation.devices.config:
            applies = not config.requests or requests.intersection(config.requests)
            if applies and config.opaque and config.opaque.driver == self._name:
                source = "its DeviceClass" if config.source == "FromClass" else "the claim"
                reason = DraWhy.CLAIM_HAS_PARAMETERS(driver=self._name, source=source)
                raise NotPreparedError(reason)

    def take_over(self, driver: Driver, claim: ResourceClaim, *, is_running: bool) -> None:
        """Book a claim without a Prepare, which a peer or an earlier agent may have answered."""
        try:
            node = self._booked(driver, claim, is_running=is_running)
        except NotPreparedError as error:
            if is_running:
                log.warning(
                    "%s: cannot book the claim %s: %s", self._name, claim.title, error.reason
                )
        else:
            if ClaimKey(claim.metadata.uid, self._name) not in self._store.node.claims:
                log.info("%s: took over the claim %s", self._name, claim.title)
            self._store.commit(node)

    def unprepare(self, name: ClaimName) -> None:
        node, key = self._store.node, ClaimKey(name.uid, self._name)
        self.released[name.uid] = name.namespace, name.name
        if claim := node.claims.get(key):
            log.info("%s: released the claim %s", self._name, claim.title)
            node = self.driver.unprepare(node, claim) if self.driver else node
        self._store.commit(node.without_claim(key))
        if self._cdi and claim:
            with suppress(OSError):  # `sync_cdi` tries again
                self._cdi.remove_claims(name.uid)

    def _write_cdi(self, driver: Driver, node: NodeState, claim: PreparedClaim) -> None:
        if self._cdi is None:
            raise NotPreparedError(DraWhy.CLAIM_CDI_FAILED(error=_NO_CDI))
        if self.is_cdi_ignored:
            raise NotPreparedError(DraWhy.RUNTIME_IGNORES_CDI())
        specs = {  # a tile mask covers all of a container's claims
            key.uid: driver.claim_cdi(node, one)
            for key, one in node.claims.items()
            if key.driver == self._name and (one is claim or {*one.pod_uids} & {*claim.pod_uids})
        }
        try:
            self._cdi.write(driver.node_cdi(node), specs)
        except OSError as error:
            self.cdi_failure = self._cdi_failed(error)
            raise NotPreparedError(self.cdi_failure) from error

    def sync_cdi(self, driver: Driver) -> None:
        """Bring every spec up to date, as after a reboot, when cards may have other numbers."""
        if self._cdi is None:
            self.cdi_failure = DraWhy.CLAIM_CDI_FAILED(error=_NO_CDI)
            return
        node = self._store.node
        own = (one for key, one in node.claims.items() if key.driver == self._name)
        try:
            self._cdi.sync(
                driver.node_cdi(node), {one.key.uid: driver.claim_cdi(node, one) for one in own}
            )
        except OSError as error:
            self.cdi_failure = self._cdi_failed(error)
        else:
            self.cdi_failure = None

    def distrust_cdi(self) -> None:
        if self._cdi:
            self._cdi.distrust()

    def remove_cdi(self) -> None:
        if self._cdi:
            with suppress(OSError):
                self._cdi.remove_claims()

    def _cdi_failed(self, error: OSError) -> Reason:
        fix = "Mount the directory that the runtime reads, read-write."
        return DraWhy.CLAIM_CDI_FAILED(error=f"{self._places.cdi}: {error.strerror}. {fix}")


def _matches(claim: PreparedClaim, results: Iterable[Result]) -> bool:
    booked = sorted((one.request, one.name, one.share_id) for one in claim.devices)
    return booked == sorted((one.main_request, one.device, one.share_id) for one in results)
