"""A display-class PCI function of any vendor. None always means unknown, never zero."""

from enum import StrEnum

from msgspec import Struct

INTEL = 0x8086
AMD = 0x1002
NVIDIA = 0x10DE


class GpuKind(StrEnum):
    INTEGRATED = "integrated"
    DISCRETE = "discrete"


class SriovRole(StrEnum):
    PF = "pf"
    VF = "vf"


class Sriov(Struct, frozen=True):
    role: SriovRole
    enabled_vfs: int = 0
    parent: str | None = None  # a VF's physical function


class Platform(Struct, frozen=True):
    """What i915 says of a card in debugfs."""

    name: str | None
    generation: str | None
    graphics_version: str | None
    media_version: str | None


class Gpu(Struct, frozen=True, kw_only=True):
    address: str | None  # only a hand-made tree has a card without one
    pci_path: tuple[str, ...] = ()  # the root complex, each bridge, the GPU
    vendor: int | None = None
    device: int | None = None
    pci_class: int | None = None  # class and subclass, such as 0x0300
    driver: str | None = None
    card: str | None = None
    render: str | None = None
    numa_node: int | None = None
    kind: GpuKind | None = None
    model: str | None = None
    tiles: int = 1
    memory_bytes: int | None = None
    sriov: Sriov | None = None
    platform: Platform | None = None
    nodes: tuple[str, ...] = ()  # those of its device nodes that exist
    by_path_links: tuple[str, ...] = ()  # those that lead to one of `nodes`
    mei_nodes: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """What identifies it: card numbers change from one boot to the next."""
        return self.address or self.card or ""

    @property
    def card_number(self) -> int | None:
        return int(self.card.removeprefix("card")) if self.card else None

    @property
    def has_vfs(self) -> bool:
        return self.sriov is not None and self.sriov.enabled_vfs > 0
