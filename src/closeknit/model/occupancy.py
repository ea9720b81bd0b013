"""Who is on a node, as a map or a picture shows it."""

from msgspec import Struct

from closeknit.model.idset import EMPTY, CpuSet


class Occupant(Struct, frozen=True, kw_only=True):
    name: str  # pod/container
    exclusive_cpus: CpuSet = EMPTY
    shared_cpus: CpuSet = EMPTY
    gpus: tuple[str, ...] = ()  # cardN


class Occupancy(Struct, frozen=True, kw_only=True):
    """A CPU that is in none of these, and nobody's own, is shared."""

    occupants: tuple[Occupant, ...] = ()
    reserved: CpuSet = EMPTY
    free_isolated: CpuSet = EMPTY
    idle: CpuSet = EMPTY  # siblings that are held for an exclusive CPU's sake
    unavailable: CpuSet = EMPTY
