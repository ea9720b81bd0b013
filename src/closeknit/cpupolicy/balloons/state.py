"""The balloons policy's state.

A balloon's CPUs are the exclusive CPUs of a holder, or of one holder for each part. So the journal,
the node report and the CPU classes treat them like any others. A member names its balloon as its
pool. Everything here follows from the allocations.
"""

from collections.abc import Collection, Iterator
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from closeknit.cpupolicy.balloons.layout import BalloonLayout, Path
from closeknit.cpupolicy.container import (
    INFLATED,
    Container,
    CpuAllocation,
    Placement,
    Resources,
    Sharing,
)
from closeknit.cpupolicy.policy import CpuState
from closeknit.cpupolicy.settings import BalloonType
from closeknit.cpupolicy.zones import ZoneState
from closeknit.model.idset import EMPTY, CpuSet
from closeknit.model.pod import MILLI, Qos


class Balloon(Struct, frozen=True):
    name: str  # its type's, and its number in brackets
    type: BalloonType
    number: int
    cpus: int = 0
    reach: int = 0  # it borrows those of these CPUs that are idle
    millicores: int = 0
    members: tuple[str, ...] = ()  # IDs
    unconfined: int = 0  # how many of them run on all idle CPUs too
    parts: int = 0

    @property
    def spare(self) -> int:
        return self.cpus.bit_count() * MILLI - self.millicores


def type_in(balloon_name: str) -> str:
    return balloon_name.rpartition("[")[0]


def path_of(holder: CpuAllocation) -> Path:
    name = holder.container.name
    return tuple([int(at) for at in name.split(".") if at]) if name else ()


def hides_hyperthreads(type_: BalloonType, container: Container) -> bool:
    asked = container.preferences.hide_hyperthreads
    return type_.hides_hyperthreads if asked is None else asked


class BalloonState(ZoneState):
    layout: BalloonLayout

    def __init__(self, layout: BalloonLayout) -> None:
        super().__init__(layout)
        self.balloons: dict[str, Balloon] = {}
        self.short: frozenset[str] = frozenset()  # balloons that wait for idle CPUs
        self.overfull: frozenset[str] = frozenset()  # their requests exceed their CPUs
        self._holders = object()  # it is replaced whenever a holder changes

    def copy(self) -> Self:
        twin = super().copy()
        twin.balloons = dict(self.balloons)
        return twin

    def _count(self, placed: CpuAllocation, sign: int) -> None:
        super()._count(placed, sign)
        container, placement = placed.container, placed.placement
        is_member = placement.sharing is Sharing.BALLOON
        if not (is_member or container.is_balloon):
            return
        name = placement.pool
        if (old := self.balloons.get(name)) is None:
            type_name, _, number = name.removesuffix("]").rpartition("[")
            old = Balloon(name, self.layout.types[type_name], int(number))
        if is_member:
            members = (*old.members, container.id)
            new = replace(
                old,
                millicores=old.millicores + sign * placement.millicores,
                members=members if sign > 0 else tuple([m for m in members if m != container.id]),
                unconfined=old.unconfined + sign * placement.unconfined,
            )
        else:
            cpus, level = old.cpus ^ placement.exclusive.bits, old.type.borrows_in
            reach = self.layout.tree.around(cpus, level) if level else 0
            new = replace(old, cpus=cpus, reach=reach, parts=old.parts + sign)
            self._holders = object()
        if (new.spare < 0) != (name in self.overfull):
            self.overfull ^= {name}
        if new.parts or new.members:
            self.balloons[name] = new
        else:
            del self.balloons[name]

    @property
    def idle(self) -> int:
        """The available CPUs that are in no balloon. Isolated ones count, but are never lent."""
        return self.layout.allowed.bits & ~self.taken

    def of_type(self, type_: BalloonType) -> list[Balloon]:
        return [one for one in self.balloons.values() if one.type is type_]

    def parts_of(self, name: str) -> dict[Path, CpuAllocation]:
        return dict(sorted((path_of(holder), holder) for holder in self.of_pod(name)))

    def members_of(self, balloon: Balloon) -> Iterator[CpuAllocation]:
        return map(self.placed.__getitem__, balloon.members)

    def add_part(self, name: str, path: Path, placement: Placement | None = None) -> None:
        """Add a holder, without CPUs unless it has a `placement`."""
        layout, part = self.layout, ".".join(map(str, path))
        holder = Container(
            id=f"{name}{part}{INFLATED}",
            name=part,
            pod_id="",
            pod_name=name,
            pod_uid=name,
            namespace="",
            qos=Qos.GUARANTEED,
            resources=Resources(),
        )
        own = layout.lineage(layout.types[type_in(name)], path)[-1]
        cpu_class = own.cpu_class if layout.classes and layout.settings.pin_cpu else None
        placement = placement or Placement(pool=name, sharing=Sharing.NONE)
        self.add(CpuAllocation(holder, replace(placement, cpu_class=cpu_class)))

    def usable_in(self, balloon: Balloon) -> int:
        """Return the balloon's own CPUs, and those that it borrows."""
        return balloon.cpus | balloon.reach & self.free

    def cpus_shared_by(self, placed: CpuAllocation) -> int:
        if placed.placement.sharing is not Sharing.BALLOON:
            return 0
        balloon = self.balloons[placed.placement.pool]
        cpus = balloon.cpus | self.free if placed.placement.unconfined else self.usable_in(balloon)
        return cpus or self.layout.allowed.bits  # an empty cpuset would mean "no change"

    def pools_changed_since(self, old: CpuState) -> Collection[str]:
        assert isinstance(old, BalloonState)
        if not (flipped := old.free ^ self.free) and old._holders is self._holders:
            return ()
        return {
            name
            for name, now in self.balloons.items()
            if (then := old.balloons.get(name)) is None
            or now.cpus != then.cpus
            or (flipped and (now.unconfined or flipped & now.reach))
        }

    def own_cpus(self, placed: CpuAllocation) -> CpuSet:
        if placed.placement.sharing is not Sharing.BALLOON:
            return placed.placement.exclusive
        balloon = self.balloons[placed.placement.pool]
        return CpuSet(balloon.cpus) if len(balloon.members) == 1 else EMPTY

    def hides_hyperthreads(self, placed: CpuAllocation) -> bool:
        if placed.placement.sharing is not Sharing.BALLOON:
            return super().hides_hyperthreads(placed)
        return hides_hyperthreads(self.balloons[placed.placement.pool].type, placed.container)

    def _cpus_open_to(self, cpu_class: str) -> CpuSet:
        return CpuSet(self.idle | self.class_cpus.get(cpu_class, 0))
