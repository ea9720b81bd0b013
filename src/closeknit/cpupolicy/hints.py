"""Finds the CPUs that are near a container's devices and volumes.

This runs before a reply to the runtime, so it reads only sysfs and procfs. A volume itself is never
touched: a dead NFS server would hang the agent.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence, Set

from msgspec.structs import replace

from closeknit.cpupolicy.container import DeviceHint, HintKind, Preferences
from closeknit.host.discovery import pci, sysfs
from closeknit.host.discovery.mounts import HostMounts
from closeknit.host.root import Root
from closeknit.model.devices import DeviceType
from closeknit.model.files import Files
from closeknit.model.gpu import Gpu
from closeknit.model.idset import CpuSet
from closeknit.model.machine import Machine
from closeknit.model.pci import PciDevice
from closeknit.model.runtime import BindMount, RuntimeContainer

MAX_DEVICES = 256  # only a privileged container has more, and its devices give no hint
MAX_MOUNTS = 64
MAX_PARTS = 256  # disks under volumes and members of VFIO groups, for one container
MAX_PATH = 1024

_REMEMBERED = 4096
_DEVICES = "/sys/devices/"
_VIRTUAL = "/sys/devices/virtual/"
_COMPOSITE = ("block/", "vfio/", "nvme-subsystem/")  # virtual devices that are made of real ones
_NVME_SUBSYSTEM = re.compile(r"/sys/devices/virtual/nvme-subsystem/[^/]+")
_LAST_ADDRESS = re.compile(rf".*/({pci.ADDRESS.pattern})(?:/|$)")
_CPU_LISTS = ("local_cpulist", "cpulistaffinity", "cpulist", "shared_cpu_list")
_VFIO_GROUP = re.compile(r"/sys/devices/virtual/vfio/(?:noiommu-)?([0-9]+)")
# Every container has these mounts. Skipping them means that few containers need the mount table.
_SKIPPED_DESTINATIONS = (
    "/.nri-resource-policy",
    "/dev/termination-log",
    "/dev/shm/",
    "/etc/",
    "/lib/",
    "/lib64/",
    "/usr/lib/",
    "/usr/lib32/",
    "/usr/lib64/",
)
# The kubelet's own volumes lie on its disk, whatever the pod does. With subPath they are mounted
# again under volume-subpaths.
_SKIPPED_SOURCES = re.compile(
    r"^/(dev|proc|sys|tmp|var/tmp|var/log|var/lib/nri-resource-policy)(/|$)"
    r"|/kubelet/(device-plugins|pod-resources|plugins_registry)(/|$)"
    r"|/kubernetes\.io~(empty-dir|configmap|secret|projected|downward-api|git-repo)/"
)
_SUBPATH = "/volume-subpaths/"


class HintReader:
    def __init__(self, root: Root, machine: Machine) -> None:
        self._root = root
        self._machine = machine
        self.mounts = HostMounts(root)
        # The key is a device's sysfs path, which fixes its bus. Hot-plug reuses device numbers, so
        # the link from a number to its path is never cached.
        self._near: dict[str, tuple[str, CpuSet] | None] = {}

    def follow(self, machine: Machine) -> None:
        if machine is not self._machine:
            self._machine, self._near = machine, {}

    def shown(
        self, container: RuntimeContainer, preferences: Preferences, own: Mapping[str, Gpu]
    ) -> list[DeviceHint]:
        """Return an entry for each device behind the device nodes, and each disk under a volume.

        `own` has closeknit's GPUs by address, since their names may differ from the kernel's.
        """
        if not (container.devices or container.mounts):
            return []
        if not (sources := list(self._sources(container, preferences))):
            return []
        files = self._root.files()
        found: dict[str, DeviceHint] = {}  # by hardware, so a card and its render node give one
        seen: set[str] = set()
        if preferences.denied_hint_paths:  # an allowed node speaks for its device
            sources.sort(key=lambda source: not preferences.allows_hint(*source[1]))
        for kind, paths, link in sources:
            if kind is HintKind.MOUNT and not preferences.allows_hint(*paths):
                continue
            place = _target(files, link)
            # NVIDIA's nodes have no link, and those of AMD's partitions lead to no PCI device.
            by_name = kind is HintKind.DEVICE and not (place and _address_in(place))
            if devices := self._machine.find_devices(paths[0]) if by_name else ():
                for device in devices:
                    found.setdefault(device.address, self._hint(paths[0], device))
            elif place and _may_be_near(place):
                for part in _parts(files, place, seen, len(sources) + MAX_PARTS):
                    key, cpus = self._locate(files, part) or ("", CpuSet())
                    if key := _address_in(part) or key:
                        found.setdefault(key, DeviceHint(kind, paths[0], cpus))
        return [self._with_name(hint, key, own) for key, hint in found.items()]

    def named(
        self, container: RuntimeContainer, shown: Sequence[DeviceHint], but: Set[DeviceType]
    ) -> list[DeviceHint]:
        """Return an entry for each further device that a variable or a CDI name stands for."""
        found: dict[str, DeviceHint] = {}
        known = {hint.device for hint in shown}
        for one in container.device_names:
            devices = self._machine.find_devices(one.name)
            for device in devices or self._machine.find_devices(one.name.rpartition("=")[2]):
                if device.name not in known and device.type not in but:
                    found.setdefault(device.name, self._hint(one.source, device))
        return list(found.values())

    def cpus_near(self, path: str) -> CpuSet:
        """Return the CPUs near a directory of sysfs, or none if it is missing or does not say."""
        files = self._root.files()
        place = files.resolve(path)
        return near[1] if place and (near := self._locate(files, place)) else CpuSet()

    def _hint(self, source: str, device: PciDevice) -> DeviceHint:
        cpus = self._machine.cpus_near(device.numa_node)
        return DeviceHint(HintKind.DEVICE, source, cpus, device.name, device.type)

    def _with_name(self, hint: DeviceHint, key: str, own: Mapping[str, Gpu]) -> DeviceHint:
        if hint.kind is HintKind.MOUNT or key.startswith("/"):
            return hint
        if (gpu := own.get(key)) and gpu.card:
            return replace(hint, device=gpu.card, type=DeviceType.GPU)
        if devices := self._machine.find_devices(key):
            return replace(hint, device=devices[0].name, type=devices[0].type)
        return replace(hint, device=key)

    def _sources(
        self, container: RuntimeContainer, preferences: Preferences
    ) -> Iterator[tuple[HintKind, tuple[str, ...], str]]:
        """Yield the kind, the paths and the sysfs link of each device and volume."""
        if len(container.devices) <= MAX_DEVICES:
            for node in container.devices:
                link = f"/sys/dev/{'block' if node.block else 'char'}/{node.major}:{node.minor}"
                yield HintKind.DEVICE, (node.path[:MAX_PATH],), link
        if HintKind.MOUNT not in preferences.hint_kinds:
            return
        if not (volumes := list(filter(_is_volume, container.mounts))[:MAX_MOUNTS]):
            return
        table = self.mounts.table()
        for volume in volumes:
            if (mount := table.holding(posixpath.normpath(volume.source))) is None:
                continue
            if _SUBPATH in volume.source and _SKIPPED_SOURCES.search(mount.root):
                continue
            paths = (volume.source, volume.destination[:MAX_PATH])
            if not mount.device.startswith("0:"):
                yield HintKind.MOUNT, paths, f"/sys/dev/block/{mount.device}"
            elif disk := re.fullmatch(r"/dev/([\w-]+)", mount.source):  # btrfs hides its number
                yield HintKind.MOUNT, paths, f"/sys/class/block/{disk[1]}"

    def _locate(self, files: Files, place: str) -> tuple[str, CpuSet] | None:
        """Return the first directory from here upwards that names its CPUs, with the CPUs."""
        if not place.startswith(_DEVICES) or place.startswith(_VIRTUAL):
            return None
        if place in self._near:
            return self._near[place]
        cpus = self._own_cpus(files, place)
        near = self._locate(files, posixpath.dirname(place)) if cpus is None else (place, cpus)
        # A device that is being unplugged would be remembered as its bridge.
        if files.resolve(place) is not None:
            if len(self._near) >= _REMEMBERED:
                self._near.clear()
            self._near[place] = near
        return near

    def _own_cpus(self, files: Files, directory: str) -> CpuSet | None:
        online = self._machine.cpus
        listed = sysfs.ids(files, directory, *_CPU_LISTS)
        if listed and not online <= listed:
            return listed & online
        if (node := sysfs.number(files, f"{directory}/numa_node")) is not None:
            return self._machine.cpus_near(node)
        return online if listed else None


def _is_volume(mount: BindMount) -> bool:
    return (
        mount.source.startswith("/")
        and len(mount.source) <= MAX_PATH
        and not f"{mount.destination}/".startswith(_SKIPPED_DESTINATIONS)
        and not _SKIPPED_SOURCES.search(mount.source)
    )


def _target(files: Files, link: str) -> str | None:
    """sysfs links lead straight to a real directory, so one readlink is enough."""
    if (text := files.link(link)) is None:
        return None
    place = posixpath.normpath(posixpath.join(posixpath.dirname(link), text))
    return place if len(place) <= MAX_PATH else None


def _address_in(place: str) -> str | None:
    """Return the address of the PCI function that a sysfs directory belongs to."""
    match = _LAST_ADDRESS.match(place)
    return match[1] if match else None


def _may_be_near(place: str) -> bool:
    return not place.startswith(_VIRTUAL) or place.startswith(_COMPOSITE, len(_VIRTUAL))


def _parts(files: Files, first: str, seen: set[str], most: int) -> Iterator[str]:
    """Yield the sysfs paths of a device and of all the devices that it is made of."""
    waiting = [first]
    while waiting and len(seen) < most:
        if (place := waiting.pop()) in seen:
            continue
        seen.add(place)
        yield place
        if group := _VFIO_GROUP.fullmatch(place):
            directory = f"/sys/kernel/iommu_groups/{group[1]}/devices"
        elif subsystem := _NVME_SUBSYSTEM.match(place):  # multipath: it links to its controllers
            directory = subsystem[0]
        elif place.startswith(f"{_VIRTUAL}block/"):
            disk = place.removeprefix(f"{_VIRTUAL}block/").partition("/")[0]  # not a partition
            directory = f"{_VIRTUAL}block/{disk}/slaves"
        else:
            continue
        links = (f"{directory}/{name}" for name in files.names(directory)[: most - len(seen)])
        waiting += filter(None, (_target(files, link) for link in links))
