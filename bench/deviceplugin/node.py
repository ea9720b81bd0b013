"""A fake node with i915 cards, laid over the real paths in a private mount namespace."""

import ctypes
import os
import shutil
import stat
import subprocess
from pathlib import Path

from bench.deviceplugin.wire import PLUGIN_DIR

DRM_MAJOR = 226
CLONE_NEWNS, CLONE_NEWNET = 0x00020000, 0x40000000


def write_files(directory: Path, **files: object) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (directory / name).write_text(f"{value}\n")


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def cpus_of(numa_node: int) -> str:
    return f"{numa_node * 4}-{numa_node * 4 + 3}"


def enter_fake_node() -> None:
    """Leave the host's namespaces for good. Call it before starting any thread."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make private namespaces: run as root")
    subprocess.run(["mount", "-n", "--make-rprivate", "/"], check=True)
    for path in ("/sys", "/dev", "/run", "/var/lib"):
        subprocess.run(["mount", "-n", "-t", "tmpfs", "fake", path], check=True)
    for name, minor in (("null", 3), ("zero", 5), ("random", 8), ("urandom", 9)):
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(1, minor))
    for path in (str(PLUGIN_DIR), "/dev/dri", "/run/cdi", "/sys/class/drm"):
        os.makedirs(path)
    # nodev: the fake nodes can be inspected, but never open a real GPU of the same number.
    subprocess.run(["mount", "-n", "-t", "tmpfs", "-o", "nodev", "fake", "/dev/dri"], check=True)
    os.mkdir("/dev/dri/by-path")
    system = Path("/sys/devices/system")
    write_files(system / "node", online="0-1", possible="0-1")
    for node, distance in enumerate(("10 21", "21 10")):
        write_files(system / f"node/node{node}", cpulist=cpus_of(node), distance=distance)


class Gpu:
    """One i915 card of the fake node; cards alternate between two NUMA nodes."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.address = f"0000:{index + 1:02x}:00.0"
        self.pci = Path(f"/sys/devices/pci0000:{index + 1:02x}") / self.address
        self.minors = {"card": index, "renderD": 128 + index}
        self.entries: list[Path] = []

    def plug(self) -> None:
        node = self.index % 2
        write_files(
            self.pci,
            vendor="0x8086",
            device="0x56c0",
            numa_node=node,
            local_cpulist=cpus_of(node),
            **{"class": "0x038000"},
        )
        driver = Path("/sys/bus/pci/drivers/i915")
        driver.mkdir(parents=True, exist_ok=True)
        link(self.pci / "driver", driver)
        links = {Path("/sys/bus/pci/devices", self.address): self.pci}
        published = {}
        for kind, minor in self.minors.items():
            name = f"{kind}{minor}"
            drm, dev = self.pci / "drm" / name, Path("/dev/dri", name)
            write_files(drm, dev=f"{DRM_MAJOR}:{minor}")
            (drm / "device").symlink_to(f"../../../{self.address}")
            links[Path(f"/sys/dev/char/{DRM_MAJOR}:{minor}")] = drm
            links[Path("/sys/class/drm", name)] = drm
            published[Path(f"/dev/dri/by-path/pci-{self.address}-{kind.rstrip('D')}")] = dev
        for path, target in links.items():  # sysfs first, then /dev, as on a real node
            link(path, target)
        for (path, dev), minor in zip(published.items(), self.minors.values(), strict=True):
            os.mknod(dev, stat.S_IFCHR | 0o660, os.makedev(DRM_MAJOR, minor))
            link(path, dev)
        self.entries = [*links, *published, *published.values()]

    def unplug(self) -> None:
        for path in reversed(self.entries):
            path.unlink()
        shutil.rmtree(self.pci.parent)
