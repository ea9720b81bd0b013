"""NRI's names and numbers."""

from enum import IntEnum

from msgspec import Struct


class Service(Struct, frozen=True):
    name: str
    channel: int  # of the multiplexer


PLUGIN = Service("nri.pkg.api.v1alpha1.Plugin", 1)
RUNTIME = Service("nri.pkg.api.v1alpha1.Runtime", 2)

UNKNOWN, UNIMPLEMENTED = 2, 12  # gRPC's status codes


class Event(IntEnum):
    """Those that closeknit subscribes to, each named as its method is."""

    RunPodSandbox = 1
    StopPodSandbox = 2
    RemovePodSandbox = 3
    CreateContainer = 4
    StartContainer = 6
    PostStartContainer = 7
    UpdateContainer = 8
    StopContainer = 10
    RemoveContainer = 11

    @property
    def bit(self) -> int:
        return 1 << self - 1


EVENT_MASK = sum(event.bit for event in Event)
RARE_EVENT_MASK = 0x100  # PostUpdateContainer, for one who wants none: zero would mean all


class State(IntEnum):
    CREATED = 1
    PAUSED = 2
    RUNNING = 3
    STOPPED = 4
