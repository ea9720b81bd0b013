"""What a container holds of the node's GPUs."""

from typing import NamedTuple

from msgspec import Struct

from closeknit.model.pod import Role


class ClaimKey(NamedTuple):
    pod_uid: str
    container: str
    resource: str


class Share(Struct, frozen=True):
    gpu: str  # its PCI address
    millicores: int = 0
    memory: int = 0
    tiles: tuple[int, ...] = ()


class Claim(Struct, frozen=True, kw_only=True):
    key: ClaimKey
    pod: str  # namespace/name
    role: Role
    position: int  # of the container in its pod
    ids: tuple[str, ...]
    shares: tuple[Share, ...]
    why: tuple[str, ...] = ()
    unmet: tuple[str, ...] = ()
    confirmed: bool = False  # by the kubelet's checkpoint


class Order(Struct, frozen=True):
    """One GPU that an annotation names for a container."""

    gpu: str  # a PCI address, or cardN
    tiles: tuple[int, ...] | None = None


class Orders(Struct, frozen=True):
    source: str = ""  # the annotation
    gpus: tuple[Order, ...] = ()
    assumes_like_cards: bool = False
    problem: str | None = None  # why the annotation is of no use
