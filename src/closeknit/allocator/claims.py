"""The ResourceClaims that this node's drivers have prepared. A claim owns what it was given."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from msgspec import Struct

from closeknit.gpu.fractions.allocation import AllocationKey, DeviceAllocation, GpuShare, whole
from closeknit.model.dra import ResourceClaim
from closeknit.model.errors import RefusalError
from closeknit.model.gpu import Gpu
from closeknit.model.idset import CpuSet
from closeknit.model.pod import Role


class ClaimKey(NamedTuple):
    uid: str
    driver: str  # the kubelet asks each driver by itself


class ClaimedDevice(Struct, frozen=True, kw_only=True):
    """One device that the scheduler has allocated to a claim."""

    request: str  # as the kubelet knows it, without an alternative's name
    name: str  # in the slice
    share_id: str = ""  # set if the device was shareable
    is_admin: bool = False  # then it books nothing


class ClaimedGpu(ClaimedDevice, frozen=True, kw_only=True):
    share: GpuShare
    shares: int | None  # of `sharedDevNum`, or None for the whole card


class ClaimedCpus(ClaimedDevice, frozen=True, kw_only=True):
    numa: int
    count: int  # as the scheduler counts them
    cpus: CpuSet  # they change if they go offline, and are none while the node has no others
    memory: int = 0
    # From the claim's annotations.
    cpu_class: str | None = None
    isolated: bool | None = None
    priority: str | None = None


class NodeClaim(Struct, frozen=True, kw_only=True):
    """A claim that the kubelet has asked for. Its pods cannot end without an Unprepare."""

    key: ClaimKey
    namespace: str
    name: str
    pod_uids: tuple[str, ...]  # its `reservedFor`, when it was last read

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"


class RefusedClaim(NodeClaim, frozen=True, kw_only=True):
    why: str


class PreparedClaim(NodeClaim, frozen=True, kw_only=True):
    devices: tuple[ClaimedGpu | ClaimedCpus, ...]

    @classmethod
    def of(
        cls, claim: ResourceClaim, driver: str, devices: Iterable[ClaimedGpu | ClaimedCpus] = ()
    ) -> Self:
        return cls(
            key=ClaimKey(claim.metadata.uid, driver),
            namespace=claim.metadata.namespace,
            name=claim.metadata.name,
            pod_uids=claim.pod_uids,
            devices=tuple(devices),
        )

    @property
    def gpus(self) -> list[ClaimedGpu]:
        return [one for one in self.devices if isinstance(one, ClaimedGpu)]

    @property
    def booked_gpus(self) -> list[ClaimedGpu]:
        return [one for one in self.gpus if not one.is_admin]

    def gpu_allocation(self, gpus: Mapping[str, Gpu]) -> DeviceAllocation:
        """Return its fractions as the plugin's are counted. A whole card has all of them."""
        shares = (
            one.share if one.shares or one.share.gpu not in gpus else whole(gpus[one.share.gpu])
            for one in self.booked_gpus
        )
        key = AllocationKey(self.key.uid, "", self.key.driver)
        return DeviceAllocation(
            key=key, pod=self.title, role=Role.APP, position=0, ids=(), shares=tuple(shares)
        )


class NotPreparedError(RefusalError):
    """The claim cannot be served. The kubelet shows the reason, and asks again in a minute."""


class ClaimConflictError(NotPreparedError):
    """Another owner has what the claim was allocated, and may let go of it within seconds."""
