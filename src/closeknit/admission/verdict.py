"""What the model answers."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct, field

from closeknit.model.idset import CpuSet, NodeSet


class Verdict(StrEnum):
    ADMITTED = "admitted"
    REFUSED = "refused"
    SOMETIMES = "sometimes"  # it depends on the kubelet's arbitrary pick of devices
    UNDECIDED = "undecided"


class Hint(Struct, frozen=True):
    numa: NodeSet | None
    preferred: bool


class DeviceOutlook(Struct, frozen=True):
    count: int
    certain: tuple[str, ...]
    candidates: tuple[str, ...]  # the rest come from these


class ContainerPrediction(Struct, frozen=True, kw_only=True):
    name: str
    hint: Hint | None = None
    cpus: CpuSet | None = None
    memory_numa: NodeSet | None = None
    devices: Mapping[str, DeviceOutlook] = field(default_factory=dict)
    varies: bool = False


class Need(Struct, frozen=True):
    """One resource that took part in a decision, and what there was of it."""

    resource: str
    amount: int  # CPUs, bytes or devices
    free: Mapping[int, int]  # by NUMA node


class PodPrediction(Struct, frozen=True, kw_only=True):
    name: str
    verdict: Verdict
    reason: str | None = None
    message: str | None = None
    other_messages: tuple[str, ...] = ()  # where the kubelet reports any one of several
    why: tuple[str, ...] = ()
    fixes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    containers: tuple[ContainerPrediction, ...] = ()
    needs_of: str | None = None  # the container that `needs` are of; None for the whole pod
    needs: tuple[Need, ...] = ()
