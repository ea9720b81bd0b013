"""The GPU device plugin under WSL, which has no sysfs to scan: the Level Zero sidecar lists."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from closeknit.gpu import allocation, wsl
from closeknit.gpu.settings import NAMESPACE, GpuSettings
from closeknit.model import wording
from closeknit.model.devices import Choice, Grant, Resource
from closeknit.services.device_plugin import DeviceKind, serve_devices
from closeknit.sidecars.level_zero import follow_indices

log = logging.getLogger(__name__)


async def serve_wsl(settings: GpuSettings, level_zero_socket: Path, kubelet_folder: Path) -> None:
    known: list[int] | None = None  # nothing registers until the sidecar has answered
    rescan = asyncio.Event()

    def on_indices(indices: list[int]) -> None:
        nonlocal known
        if indices != known:
            known = indices
            _report(indices)
            rescan.set()

    async def prefer(resource: Resource, choice: Choice) -> Sequence[str]:
        return allocation.prefer(settings.policy, resource, choice)

    async def after_allocate(_: Resource, ids: Sequence[str], grant: Grant) -> Grant:
        return wsl.with_mask(ids, grant)

    kind = DeviceKind(
        namespace=NAMESPACE,
        scan=lambda: [wsl.build_resource(known or (), settings)],
        rescan=rescan,
        prefer=prefer,
        after_allocate=after_allocate,
    )
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(follow_indices(level_zero_socket, on_indices))
        await serve_devices(kind, kubelet_folder)


def _report(indices: Sequence[int]) -> None:
    if not indices:
        log.warning("No GPU is offered: Level Zero finds none of Intel's. Watching for one.")
        return
    cards = wording.listing(f"card{index}" for index in indices)
    log.info("Offering %s as %s/%s.", cards, NAMESPACE, wsl.RESOURCE)
