"""The parts of a node report that are for people. Names, order and defaults are fixed: see `wire`.

They are only ever shown, so they hold sentences, and readers use these structs as they are.
"""

from collections.abc import Mapping

from closeknit.model.devices import DeviceType, Locality
from closeknit.model.idset import EMPTY, IdSet
from closeknit.report.setup_wire import Sriov
from closeknit.report.wire import Wire

_LEAST_MEMORY = 256 << 20  # with less, no program for a GPU would start


class Part(Wire, frozen=True):
    name: str
    state: str
    fine: bool


class Problem(Wire, frozen=True):
    kind: str
    severity: str
    part: str
    pod: str | None
    container: str | None
    cause: str
    fix: str | None


class _Gpu(Wire, frozen=True):
    card: str
    pci_address: str | None
    resource: str
    numa_node: int | None
    shares: int
    unhealthy: str | None
    claims: tuple[str, ...] = ()


class _ClaimedDevice(Wire, frozen=True):
    request: str
    name: str
    holds: str


class _Claim(Wire, frozen=True):
    name: str
    uid: str
    driver: str
    pods: tuple[str, ...]
    devices: tuple[_ClaimedDevice, ...]
    refusal: str | None


class _Location(Wire, frozen=True):
    cpus: IdSet
    mems: IdSet
    locality: Locality | None = None


class _ObservedContainer(Wire, frozen=True):
    pod: str
    name: str
    now: _Location
    gpus: tuple[str, ...] = ()
    is_from_kernel: bool = True
    enforced: _Location | None = None
    exclusive_cpus: IdSet = EMPTY
    refusal: str | None = None


class Tally(Wire, frozen=True):
    containers: int = 0
    with_gpus: int = 0
    remote_now: int = 0
    remote_if_enforced: int = 0
    refused: int = 0


class Observation(Wire, frozen=True):
    tally: Tally
    containers: tuple[_ObservedContainer, ...] = ()  # with GPUs, exclusive CPUs or a refusal


class Health(Wire, frozen=True):
    """The agent's status, without its containers, which follow from the usage."""

    version: str
    parts: tuple[Part, ...] = ()
    problems: tuple[Problem, ...] = ()
    gpus: tuple[_Gpu, ...] = ()
    claims: tuple[_Claim, ...] = ()
    verified_against: str | None = None  # that of most containers
    verified_otherwise: Mapping[str, str | None] = {}  # by namespace/pod/container
    observation: Observation | None = None


class NumaRoom(Wire, frozen=True):
    """What is left on one NUMA node. None is for what nobody assigns, or an unknown place."""

    id: int | None
    gpus: int = 0
    free_gpus: int = 0  # those that could take another pod
    free_cpus: int | None = None  # to be given exclusively
    free_memory: int | None = None

    @property
    def stranded_gpus(self) -> int:
        lacks_memory = self.free_memory is not None and self.free_memory < _LEAST_MEMORY
        return self.free_gpus if self.free_cpus == 0 or lacks_memory else 0


class Room(Wire, frozen=True):
    """This follows from the setup and the usage, but a reader of 5,000 nodes has no time for it."""

    numa_nodes: tuple[NumaRoom, ...] = ()
    remote_pods: tuple[str, ...] = ()


class Overview(Wire, frozen=True):
    health: Health
    room: Room | None = None  # None while the rest of the report is withdrawn


class _PciDevice(Wire, frozen=True):
    address: str
    type: DeviceType
    pci_path: tuple[str, ...] = ()
    vendor: int | None = None
    device: int | None = None
    pci_class: int | None = None
    driver: str | None = None
    numa_node: int | None = None
    model: str | None = None
    sriov: Sriov | None = None
    nodes: tuple[str, ...] = ()
    netdevs: tuple[str, ...] = ()
    rdma_devices: tuple[str, ...] = ()
    uuid: str | None = None
    index: int | None = None
    partitions: tuple[str, ...] = ()
    mig_uuids: tuple[str, ...] = ()


class _NumaNode(Wire, frozen=True):
    id: int
    memory_bytes: int | None
    gpu: str | None = None


class Hardware(Wire, frozen=True):
    """What the setup leaves out of the machine, so that like nodes have one setup."""

    numa_nodes: tuple[_NumaNode, ...] = ()
    devices: tuple[_PciDevice, ...] = ()
