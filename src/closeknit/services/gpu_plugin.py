"""The GPU device plugin."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from closeknit.gpu import allocation, resources, verdicts
from closeknit.gpu.settings import CDI_KIND, NAMESPACE, GpuSettings
from closeknit.host.card_record import CardRecord
from closeknit.host.cdi import CdiFolder
from closeknit.host.discovery import sysfs
from closeknit.host.discovery.gpus import read_gpus
from closeknit.host.root import Root
from closeknit.model import wording
from closeknit.model.devices import Resource
from closeknit.model.gpu import Gpu
from closeknit.services.device_plugin import DeviceKind, serve_devices

log = logging.getLogger(__name__)


class PluginPaths(Struct, frozen=True, kw_only=True):
    kubelet: Path
    state: Path
    cdi: Path | None
    create_cdi: bool = False


def gpu_folders(root: Root) -> list[Path]:
    """The folders that change when a GPU comes or goes. Real sysfs sends no events; /dev does."""
    paths = (sysfs.DRI_DIR, sysfs.BY_PATH_DIR, sysfs.DRM_DIR)
    return [folder for path in paths if (folder := root.locate(path))]


async def serve_gpus(root: Root, settings: GpuSettings, paths: PluginPaths) -> None:
    kind = DeviceKind(
        namespace=NAMESPACE,
        scan=_Scanner(root, settings, CardRecord(paths.state)).scan,
        rescan_on=gpu_folders(root),
        cdi=CdiFolder(paths.cdi, CDI_KIND, paths.create_cdi),
        prefer=partial(allocation.prefer, settings.policy),
        after_allocate=resources.name_nodes_in_environment,
    )
    await serve_devices(kind, paths.kubelet)


class _Scanner:
    def __init__(self, root: Root, settings: GpuSettings, record: CardRecord) -> None:
        self._root = root
        self._settings = settings
        self._record = record
        self._seen: dict[str, Gpu] = {}

    def scan(self) -> tuple[Resource, ...]:
        files = self._root.look()
        gpus = read_gpus(files)
        judged = verdicts.judge(gpus, self._settings)
        self._report(judged, drm_visible=files.resolve(sysfs.DRM_DIR) is not None)
        for warning in verdicts.renumbered(self._record.cards, gpus):
            log.warning("%s", warning)
        self._record.update(self._record.cards | verdicts.card_addresses(gpus))
        by_path = sysfs.BY_PATH_DIR if files.resolve(sysfs.BY_PATH_DIR) else None
        return resources.build_resources(judged, self._settings, by_path)

    def _report(self, judged: Sequence[verdicts.Verdict], drm_visible: bool) -> None:
        previous, self._seen = self._seen, {verdict.gpu.key: verdict.gpu for verdict in judged}
        for key in sorted(previous.keys() - self._seen.keys()):
            log.warning("%s is gone.", verdicts.title(previous[key]), extra={"topic": key})
        for verdict in judged:
            level = logging.WARNING if verdict.needs_attention else logging.INFO
            log.log(level, "%s", verdict.sentence, extra={"topic": verdict.gpu.key})

        summary = {"topic": "gpus"}
        if offered := sum(verdict.offered for verdict in judged):
            log.info("Offering %s.", wording.count(offered, "GPU"), extra=summary)
            return
        why = "none of those found can be used" if judged else "none was found"
        if not drm_visible:
            why += f", and there is no {self._root.locate(sysfs.DRM_DIR) or sysfs.DRM_DIR}"
        log.warning("No GPU is offered: %s. Watching for one to appear.", why, extra=summary)
