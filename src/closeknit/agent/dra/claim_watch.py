"""Corrects one driver's bookings by the node's pods, for the calls that it has never had.

A claim may have been prepared by a peer, or by an agent whose file is lost. It may also have ended
while a peer answered the kubelet. Containers are no evidence, since Prepare comes before them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping

from closeknit.agent.cluster_link import ClusterLink
from closeknit.agent.dra.driver import Driver
from closeknit.agent.dra.preparer import Preparer
from closeknit.agent.store import Store
from closeknit.allocator.claims import PreparedClaim, RefusedClaim
from closeknit.dra.handlers import ClaimName
from closeknit.kube.dra import get_claim
from closeknit.kube.errors import ClusterError
from closeknit.kube.retry import keep_reconciled
from closeknit.model.dra import ResourceClaim
from closeknit.model.pod import Pod, is_alive

# A pod that is deleted by force leaves the API server before its containers have stopped.
GRACE_SECONDS = 60.0
GRACE_AT_START_SECONDS = 5.0  # less than a Prepare waits, so that a reboot costs no pod a minute

_Name = tuple[str, str]  # a claim's namespace and name
_Users = Mapping[str, bool]  # the living pods that name a claim, by UID, and whether each runs


class ClaimWatch:
    def __init__(self, store: Store, link: ClusterLink, driver: str, preparer: Preparer) -> None:
        self._store, self._link, self._name, self._preparer = store, link, driver, preparer
        self.error: ClusterError | None = None
        self._read: dict[_Name, _Users] = {}  # as they were when each claim was last read
        self._due: dict[str, float] = {}  # when to check each claim that has no pod, by UID
        self.is_current = False  # whether every pod has been looked at since the last registration
        self._is_first_sweep = True
        self._wake = asyncio.Event()

    def changed(self) -> None:
        self._wake.set()

    def start_over(self) -> None:
        """A peer may have prepared claims of pods that have not started yet."""
        self._read, self.is_current = {}, False
        self._wake.set()

    async def run(self) -> None:
        self._link.listeners.append(self.changed)
        try:
            await keep_reconciled(f"Reading the claims of {self._name}", self._wake, self._pass)
        finally:
            self._link.listeners.remove(self.changed)

    async def _pass(self) -> float | None:
        if (pods := self._link.pods) is None:
            return None
        try:
            if driver := self._preparer.ready_driver():
                await self._take_over(driver, _users_by_claim(pods))
            seconds = await self._drop_ended(pods)
        except ClusterError as error:
            self.error = error
            raise
        self.error = None
        return seconds

    async def _take_over(self, driver: Driver, users: Mapping[_Name, _Users]) -> None:
        preparer = self._preparer
        self._read = read = {name: seen for name, seen in self._read.items() if name in users}
        for uid, name in list(preparer.released.items()):
            if name not in users:
                del preparer.released[uid]
        own = (one for one in preparer.claims() if isinstance(one, PreparedClaim))
        booked = {(one.namespace, one.name): one for one in own}
        for name, now in users.items():
            is_running, known = any(now.values()), booked.get(name)
            is_settled = known and now.keys() <= {*known.pod_uids}
            # Later on, a pod that has not started is sure to bring a Prepare.
            is_early = self.is_current and not (is_running or known)
            if is_settled or is_early or read.get(name) == now:
                continue
            claim = await get_claim(self._link.cluster, *name)
            if driver is not preparer.ready_driver() or read is not self._read:
                self._wake.set()
                return
            read[name] = now
            if claim and self._is_for(claim, now) and claim.metadata.uid not in preparer.released:
                preparer.take_over(driver, claim, is_running=is_running)
        if not self.is_current:
            self.is_current = True
            preparer.knows_claims.set()
            self._store.signal()

    async def _drop_ended(self, pods: Mapping[str, Pod]) -> float | None:
        """Return the seconds until the next check."""
        clock = asyncio.get_running_loop().time
        orphans = [one for one in self._preparer.claims() if not _has_pod(one, pods)]
        due = clock() + (GRACE_AT_START_SECONDS if self._is_first_sweep else GRACE_SECONDS)
        self._due = {one.key.uid: self._due.get(one.key.uid, due) for one in orphans}
        self._is_first_sweep = False
        for orphan in orphans:
            if clock() >= self._due[uid := orphan.key.uid]:
                claim = await get_claim(self._link.cluster, orphan.namespace, orphan.name)
                self._due[uid] = clock() + GRACE_SECONDS
                # The claim has the last word, since the watch on pods may lag.
                is_used = claim and claim.metadata.uid == uid and self._is_for(claim)
                if not is_used and orphan in self._preparer.claims():
                    self._preparer.unprepare(ClaimName(orphan.namespace, orphan.name, uid))
        return min(self._due.values()) - clock() if self._due else None

    def _is_for(self, claim: ResourceClaim, pods: Collection[str] | None = None) -> bool:
        """Whether the claim has our devices, and is reserved for one of the pods, or any."""
        is_reserved = any(pods is None or one.uid in pods for one in claim.status.reserved_for)
        return is_reserved and bool(claim.results_of(self._name, self._link.node_name))


def _has_pod(claim: PreparedClaim | RefusedClaim, pods: Mapping[str, Pod]) -> bool:
    return any(is_alive(pods.get(uid)) for uid in claim.pod_uids)


def _users_by_claim(pods: Mapping[str, Pod]) -> dict[_Name, dict[str, bool]]:
    users: dict[_Name, dict[str, bool]] = defaultdict(dict)
    for pod in filter(is_alive, pods.values()):
        for name in filter(None, (pod.extended_claim, *(one.claim for one in pod.claims))):
            users[pod.namespace, name][pod.uid] = pod.phase == "Running"
    return users
