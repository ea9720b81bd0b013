"""Serves any kind of device to the kubelet. A new kind needs a scan and a namespace."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec import Struct, field

from closeknit.formats.system.cdi import SUFFIX, file_prefix
from closeknit.host.events.watch import FolderWatch
from closeknit.host.handouts.cdi import CdiFolder
from closeknit.kubelet.device_plugin.handlers import Hooks
from closeknit.kubelet.device_plugin.manager import DevicePlugins
from closeknit.model.devices import AfterAllocate, Prefer, Resource
from closeknit.model.traffic import Traffic

RESCAN_SECONDS = 15.0  # for failed writes, and what sends no event, such as VFs for vfio-pci
_SETTLE_SECONDS = 0.005  # one device makes several nodes and links in a row


class DeviceKind(Struct, frozen=True, kw_only=True):
    namespace: str
    scan: Callable[[], Iterable[Resource]]  # everything that is there now
    rescan_on: Sequence[Path] = ()  # folders whose changes call for a scan
    rescan: asyncio.Event | None = None  # set it to call for one too
    cdi: CdiFolder | None = None
    prefer: Prefer | None = None
    after_allocate: AfterAllocate | None = None
    traffic: Traffic = field(default_factory=Traffic)


async def serve_devices(kind: DeviceKind, kubelet_folder: Path) -> None:
    specs = _Specs(kind.cdi)
    # Both watches stand before the first look, so that nothing falls in between.
    with (
        FolderWatch(kind.rescan_on) as devices,
        FolderWatch([kubelet_folder, *specs.folders]) as our_files,
    ):
        async with asyncio.TaskGroup() as tasks:
            hooks = Hooks(kind.prefer, kind.after_allocate, kind.traffic)
            plugins = DevicePlugins(tasks, kubelet_folder, kind.namespace, hooks)
            tasks.create_task(_follow_our_files(our_files, plugins, specs, devices.nudge))
            if kind.rescan:
                tasks.create_task(_forward(kind.rescan, devices))
            while True:
                # Specs come first: once we register, the kubelet may replay old replies.
                await plugins.publish(specs.write(kind.scan()))
                await devices.changed(within=RESCAN_SECONDS, settle=_SETTLE_SECONDS)


class _Specs:
    """A container that names a missing spec does not start, so a loss cannot wait for a rescan."""

    def __init__(self, cdi: CdiFolder | None) -> None:
        self.folders = [cdi.path] if cdi and cdi.path else []
        self._cdi = cdi
        self._written: set[str] = set()

    def write(self, resources: Iterable[Resource]) -> Iterable[Resource]:
        if self._cdi:
            resources = self._cdi.sync(resources)
            prefix = file_prefix(self._cdi.kind)
            devices = (device for resource in resources for device in resource.devices)
            self._written = {f"{prefix}{one.name}{SUFFIX}" for one in devices if one.cdi_kind}
        return resources

    def some_are_lost(self) -> bool:
        try:
            return not all(self._written.issubset(os.listdir(one)) for one in self.folders)
        except OSError:
            return bool(self._written)


async def _forward(event: asyncio.Event, watch: FolderWatch) -> None:
    while await event.wait():
        event.clear()
        watch.nudge()


async def _follow_our_files(
    watch: FolderWatch, plugins: DevicePlugins, specs: _Specs, rescan: Callable[[], None]
) -> None:
    while True:
        await watch.changed()
        plugins.look_again()
        if specs.some_are_lost():
            rescan()
