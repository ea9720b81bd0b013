"""Compares where a container is with where the CPU policy would put it."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from closeknit.cpupolicy.container import CpuAllocation, Sharing
from closeknit.cpupolicy.locality import judge
from closeknit.cpupolicy.pinning import pinning_of
from closeknit.cpupolicy.policy import CpuState
from closeknit.model.devices import DeviceType, Locality, locality_of
from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.reason import Reason
from closeknit.model.runtime import Pinning


class Location(Struct, frozen=True):
    cpus: CpuSet
    mems: NodeSet
    locality: Locality | None = None  # None without devices


class ObservedContainer(Struct, frozen=True, kw_only=True):
    pod: str  # with its namespace
    name: str
    gpus: tuple[str, ...] = ()
    now: Location
    is_from_kernel: bool = True  # or else `now` is the runtime's last word
    enforced: Location | None = None  # None if the container would be refused
    exclusive_cpus: CpuSet = EMPTY  # of `enforced`
    refusal: str | None = None


class Tally(Struct, frozen=True, kw_only=True):
    containers: int = 0
    with_gpus: int = 0
    remote_now: int = 0  # of those with GPUs, as is the next
    remote_if_enforced: int = 0
    refused: int = 0

    @staticmethod
    def of(containers: Sequence[ObservedContainer]) -> "Tally":
        with_gpus = [one for one in containers if one.gpus]
        enforced = [one.enforced.locality for one in with_gpus if one.enforced]
        return Tally(
            containers=len(containers),
            with_gpus=len(with_gpus),
            remote_now=sum(one.now.locality is Locality.REMOTE for one in with_gpus),
            remote_if_enforced=enforced.count(Locality.REMOTE),
            refused=sum(one.refusal is not None for one in containers),
        )

    @staticmethod
    def total(tallies: Sequence["Tally"]) -> "Tally":
        names = Tally.__struct_fields__
        return Tally(**{name: sum(getattr(one, name) for one in tallies) for name in names})


def compare(
    state: CpuState,
    placed: CpuAllocation,
    now: Pinning,
    refusal: Reason | None,
    is_from_kernel: bool,
) -> ObservedContainer:
    """A container that nobody has pinned may run anywhere, and so is far from its devices."""
    container, layout = placed.container, state.layout

    def location(pinning: Pinning) -> Location:
        cpus, mems = pinning.cpus or layout.machine.cpus, pinning.mems or layout.memory.unpinned
        there = replace(placed.placement, sharing=Sharing.NONE, exclusive=cpus, mems=mems)
        return Location(cpus, mems, locality_of(judge(state, replace(placed, placement=there))))

    return ObservedContainer(
        pod=f"{container.namespace}/{container.pod_name}",
        name=container.name,
        gpus=tuple(one.name for one in judge(state, placed) if one.type is DeviceType.GPU),
        now=location(now),
        is_from_kernel=is_from_kernel,
        enforced=None if refusal else location(pinning_of(state, placed)),
        exclusive_cpus=EMPTY if refusal else state.own_cpus(placed),
        refusal=str(refusal) if refusal else None,
    )
