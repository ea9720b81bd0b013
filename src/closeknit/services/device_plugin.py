"""Serves any kind of device to the kubelet. A new kind needs a scan and a namespace."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec import Struct, field

from closeknit.host.events.watch import FolderWatch
from closeknit.host.handouts.cdi import CdiFolder
from closeknit.kubelet.device_plugin.handlers import Hooks
from closeknit.kubelet.device_plugin.manager import DevicePlugins
from closeknit.model.devices import AfterAllocate, Prefer, Resource
from closeknit.model.traffic import Traffic

RESCAN_SECONDS = 15.0  # for what sends no event, such as VFs that go straight to vfio-pci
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
    # Both watches stand before the first look, so that nothing falls in between.
    with FolderWatch(kind.rescan_on) as devices, FolderWatch([kubelet_folder]) as kubelet:
        async with asyncio.TaskGroup() as tasks:
            hooks = Hooks(kind.prefer, kind.after_allocate, kind.traffic)
            plugins = DevicePlugins(tasks, kubelet_folder, kind.namespace, hooks)
            tasks.create_task(_follow_kubelet(kubelet, plugins))
            if kind.rescan:
                tasks.create_task(_forward(kind.rescan, devices))
            while True:
                resources = kind.scan()
                # Specs come first: once we register, the kubelet may replay old replies.
                await plugins.publish(kind.cdi.sync(resources) if kind.cdi else resources)
                await devices.changed(within=RESCAN_SECONDS, settle=_SETTLE_SECONDS)


async def _forward(event: asyncio.Event, watch: FolderWatch) -> None:
    while await event.wait():
        event.clear()
        watch.nudge()


async def _follow_kubelet(watch: FolderWatch, plugins: DevicePlugins) -> None:
    while True:
        await watch.changed()
        plugins.look_again()
