"""The kubelet's state while it admits one pod, and the ways in which it refuses."""

from collections.abc import Mapping

from msgspec import Struct, field

from closeknit.model.idset import EMPTY, CpuSet, NodeSet
from closeknit.model.kubelet import Assignments


class Turn(Struct, frozen=True):
    """What plain init containers leave for the pod's later containers is never saved."""

    assignments: Assignments
    reusable_devices: Mapping[str, frozenset[str]] = field(default_factory=dict)
    reusable_cpus: CpuSet = EMPTY
    reusable_memory: Mapping[tuple[NodeSet, str], int] = field(default_factory=dict)


class RefusedError(Exception):
    """`reason` and `message` are the kubelet's, as in the pod's status. `why` is ours."""

    def __init__(self, reason: str, text: str, why: str = "") -> None:
        super().__init__(reason, text, why)
        self.reason = reason
        self.message = f"Pod was rejected: {text}"
        self.why = why


AFFINITY_ERROR = "TopologyAffinityError"


def affinity_error() -> RefusedError:
    return RefusedError(AFFINITY_ERROR, "Resources cannot be allocated with Topology locality")


def allocation_error(cause: str, why: str) -> RefusedError:
    text = f"Allocate failed due to {cause}, which is unexpected"
    return RefusedError("UnexpectedAdmissionError", text, why)
