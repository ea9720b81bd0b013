"""What the agent tells `closeknit status`."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from closeknit.allocator.describe import Occupancy, PodPlan
from closeknit.allocator.gpu_shares import ShareHolder
from closeknit.allocator.observation import ObservedContainer, Tally
from closeknit.model.errors import InputError
from closeknit.model.idset import IdSet


class GpuStatus(Struct, frozen=True, kw_only=True):
    card: str
    pci_address: str | None
    resource: str
    numa_node: int | None
    shares: int
    unhealthy: str | None  # the cause
    users: tuple[str, ...] = ()
    claims: tuple[str, ...] = ()
    holders: tuple[ShareHolder, ...] | None = None  # None while they are unknown

    @property
    def shares_used(self) -> int | None:
        return None if self.holders is None else sum(one.shares for one in self.holders)


class ClaimedDeviceStatus(Struct, frozen=True, kw_only=True):
    request: str
    name: str
    holds: str  # in words


class ClaimSummary(Struct, frozen=True, kw_only=True):
    name: str  # with its namespace
    uid: str
    driver: str
    pods: tuple[str, ...]  # those that the agent sees on the node
    devices: tuple[ClaimedDeviceStatus, ...]
    refusal: str | None


class InterruptStatus(Struct, frozen=True, kw_only=True):
    """An interrupt that IRQ affinity has taken off its original CPUs."""

    number: int
    description: str  # as in /proc/interrupts; empty if that does not list it
    cpus: IdSet
    original_cpus: IdSet
    asked_by: tuple[str, ...]  # the containers or balloon types whose rules name it


class PartStatus(Struct, frozen=True):
    name: str
    state: str
    fine: bool


class ProblemStatus(Struct, frozen=True, kw_only=True):
    kind: str
    severity: str
    part: str
    pod: str | None
    container: str | None
    cause: str
    fix: str | None


class Verification(Struct, frozen=True, kw_only=True):
    """When a container was last found right. None is for what is unknown."""

    pod: str
    container: str
    at: float | None = None  # in seconds since 1970; a report has no times
    against: str | None  # "kernel" or "runtime"
    local_memory: float | None = None  # the share that is on the NUMA nodes of its CPUs


class Observation(Struct, frozen=True):
    """What the CPU policy would do, while it only observes."""

    tally: Tally
    containers: tuple[ObservedContainer, ...] = ()

    @staticmethod
    def of(containers: Sequence[ObservedContainer]) -> "Observation":
        return Observation(Tally.of(containers), tuple(containers))


class AgentStatus(Struct, frozen=True, kw_only=True):
    version: str
    parts: tuple[PartStatus, ...]
    gpus: tuple[GpuStatus, ...]
    pods: tuple[PodPlan, ...] = ()
    occupancy: Occupancy = Occupancy()
    claims: tuple[ClaimSummary, ...] = ()
    verifications: tuple[Verification, ...] = ()
    problems: tuple[ProblemStatus, ...] = ()  # each is also a line of `parts`
    observation: Observation | None = None
    interrupts: tuple[InterruptStatus, ...] | None = None  # a report has only their count


def encode(status: AgentStatus) -> bytes:
    return msgspec.json.encode(status, enc_hook=str)


def decode(content: bytes, where: str) -> AgentStatus:
    def id_set(_: type, text: Any) -> IdSet:
        return IdSet.parse(str(text))

    try:
        return msgspec.json.decode(content, type=AgentStatus, dec_hook=id_set)
    except (ValueError, RecursionError) as error:
        fix = "Use the same version of closeknit as the agent"
        raise InputError(where, f"gave no status ({error})", fix) from error
