"""A node's state as one frozen value. The kubelet's own state is an input, not a part of it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.gpu.fractions.allocation import AllocationKey, DeviceAllocation
from closeknit.gpu.inventory import NO_GPUS, Inventory
from closeknit.gpu.settings import GpuSettings
from closeknit.model.kubelet import Owner
from closeknit.model.plugin_devices import PluginDevices
from closeknit.model.tokens import HeldTokens

if TYPE_CHECKING:  # the plain GPU plugin does not pay for the CPU policy
    from closeknit.allocator.claims import ClaimedGpu, ClaimKey, PreparedClaim, RefusedClaim
    from closeknit.cpupolicy.container import Container
    from closeknit.cpupolicy.policy import CpuPolicy, CpuState


class NodeState(Struct, frozen=True, kw_only=True):
    inventory: Inventory = NO_GPUS
    devices: Mapping[AllocationKey, DeviceAllocation] = field(default_factory=dict)
    plugin_devices: PluginDevices = PluginDevices()  # what other plugins offer
    policy: "CpuPolicy | None" = None  # holds the machine, and the allocations of CPUs and memory
    # Containers that have their GPUs and wait for the runtime, by ID and oldest first. The policy
    # holds CPUs for each of them, unless the reservation has had to give way.
    reservations: "Mapping[str, Container]" = field(default_factory=dict)
    tokens: Mapping[Owner, HeldTokens] = field(default_factory=dict)  # oldest first
    claims: "Mapping[ClaimKey, PreparedClaim]" = field(default_factory=dict)  # oldest first
    refused_claims: "Mapping[ClaimKey, RefusedClaim]" = field(default_factory=dict)
    synchronized: bool = True  # False until the runtime has told the policy what runs
    joint: bool = True  # False to model a GPU plugin and a CPU policy that are separate daemons

    @property
    def cpus(self) -> "CpuState":
        """The CPU policy's state, for callers that know that the policy is on."""
        assert self.policy is not None
        return self.policy.state

    @property
    def cpu_policy(self) -> "CpuPolicy":
        assert self.policy is not None
        return self.policy

    @property
    def aligns(self) -> bool:
        """Whether the CPUs have a say in the choice of GPUs, and are reserved with them."""
        if self.policy is None or not (self.joint and self.synchronized):
            return False
        return self.cpus.layout.settings.pin_cpu

    def has_scanned(self, settings: GpuSettings) -> bool:
        """Whether the inventory comes from a scan under these settings."""
        return self.inventory is not NO_GPUS and self.inventory.settings == settings

    @property
    def owned_devices(self) -> list[DeviceAllocation]:
        return [one for one in self.devices.values() if one.has_owner]

    @property
    def claimed_gpus(self) -> list[DeviceAllocation]:
        """What claims hold of the GPUs' millicores, memory and tiles."""
        return [one.gpu_allocation(self.inventory.by_key) for one in self.claims.values()]

    @property
    def booked_gpus(self) -> "list[ClaimedGpu]":
        return [one for claim in self.claims.values() for one in claim.booked_gpus]

    @property
    def gpu_allocations(self) -> list[DeviceAllocation]:
        """All that `available_on` must count: the plugin's allocations, claims, disabled tiles."""
        return [*self.devices.values(), *self.claimed_gpus, *self.inventory.disabled_tiles]

    def claims_of(self, driver: str) -> "list[PreparedClaim | RefusedClaim]":
        claims: list[PreparedClaim | RefusedClaim] = [*self.claims.values()]
        return [one for one in (*claims, *self.refused_claims.values()) if one.key.driver == driver]

    def with_claim(self, claim: "PreparedClaim") -> Self:
        return replace(self, claims={**self.claims, claim.key: claim})

    def with_refusal(self, claim: "RefusedClaim") -> Self:
        return replace(self, refused_claims={**self.refused_claims, claim.key: claim})

    def with_claim_users(self, key: "ClaimKey", pod_uids: tuple[str, ...]) -> Self:
        if (claim := self.claims[key]).pod_uids == pod_uids:
            return self
        return self.with_claim(replace(claim, pod_uids=pod_uids))

    def without_claim(self, key: "ClaimKey") -> Self:
        """Drop only the entry. Its driver releases whatever else the claim holds."""
        if key not in self.claims and key not in self.refused_claims:
            return self
        claims = {other: one for other, one in self.claims.items() if other != key}
        refused = {other: one for other, one in self.refused_claims.items() if other != key}
        return replace(self, claims=claims, refused_claims=refused)

    def devices_of(self, pod_uid: str, container: str | None = None) -> list[DeviceAllocation]:
        """Return the allocations of a pod, or of one of its containers."""
        return [
            one
            for key, one in self.devices.items()
            if key.pod_uid == pod_uid and container in (None, key.container)
        ]
