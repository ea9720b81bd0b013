"""Looks at the node's GPUs, and says once what it makes of each."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from closeknit.formats.stored import card_record
from closeknit.gpu import resources, verdicts
from closeknit.gpu.labels import LabelSettings, bookable_memory
from closeknit.gpu.settings import GpuSettings
from closeknit.gpu.stock import Stock
from closeknit.host.discovery import sysfs
from closeknit.host.discovery.gpus import read_gpus
from closeknit.host.discovery.machine import discover_gpus
from closeknit.host.root import Root
from closeknit.host.state.state_file import StateFile
from closeknit.model import wording
from closeknit.model.devices import Resource
from closeknit.model.gpu import INTEL, Gpu

if TYPE_CHECKING:
    from closeknit.services.gpu.health import HealthMonitor

log = logging.getLogger(__name__)


def gpu_folders(root: Root) -> list[Path]:
    """The folders that change when a GPU comes or goes. Real sysfs sends no events; /dev does."""
    paths = (sysfs.DRI_DIR, sysfs.BY_PATH_DIR, sysfs.DRM_DIR)
    return [folder for path in paths if (folder := root.locate(path))]


class Scanner:
    def __init__(
        self,
        root: Root,
        settings: GpuSettings,
        state_folder: Path,
        health: "HealthMonitor | None",
        sizing: LabelSettings | None,
    ) -> None:
        """With `sizing`, the drivers are asked for each new GPU's memory."""
        self._root, self._health, self._sizing = root, health, sizing
        self._record = StateFile(
            state_folder / card_record.NAME, "cards renumbered by a reboot will go unnoticed"
        )
        self._cards = self._record.load(card_record.decode) or {}
        self._asked: tuple[Sequence[Gpu], Sequence[Gpu]] = (), ()
        self.gpus: Sequence[Gpu] = ()  # of any vendor
        self.stock = Stock(settings)
        self.has_scanned = False
        self.listeners: list[Callable[[], None]] = []

    def scan(self) -> tuple[Resource, ...]:
        files, settings = self._root.look(), self.stock.settings
        gpus = read_gpus(files)
        if self._health:
            self._health.watch([gpu for gpu in gpus if gpu.vendor == INTEL])
        judged = verdicts.judge(self._sized(gpus), settings)
        self._report(judged, drm_visible=files.resolve(sysfs.DRM_DIR) is not None)
        self._record_cards(gpus)
        offered = [verdict.gpu for verdict in judged if verdict.offered]
        built = resources.build_resources(
            judged,
            settings,
            sysfs.BY_PATH_DIR if files.resolve(sysfs.BY_PATH_DIR) else None,
            unhealthy=self._health.unhealthy if self._health else (),
            groups={gpu.key: self._groups(gpu) for gpu in offered if settings.non_root_access},
        )
        before = (self.gpus, self.stock) if self.has_scanned else None
        self.has_scanned = True
        self.gpus = [verdict.gpu for verdict in judged]
        self.stock = Stock(
            settings, built, bookable_memory(offered, self._sizing or LabelSettings())
        )
        for listener in self.listeners if (self.gpus, self.stock) != before else ():
            listener()
        return built

    def _sized(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """Asking wakes a GPU, so do it only when something has changed."""
        if self._sizing is None:
            return gpus
        if gpus != self._asked[0]:
            self._asked = gpus, discover_gpus(self._root)
        known = {gpu.key: gpu.memory_bytes for gpu in self._asked[1]}
        told = self._health.memory_bytes if self._health else {}
        return [replace(gpu, memory_bytes=told.get(gpu.key) or known.get(gpu.key)) for gpu in gpus]

    def _groups(self, gpu: Gpu) -> tuple[int, ...]:
        """Never root's group, which would open much else besides."""
        groups = set()
        for path in filter(None, map(self._root.locate, gpu.nodes)):
            with suppress(OSError):
                groups.add(path.stat().st_gid)
        return tuple(sorted(groups - {0}))

    def _record_cards(self, gpus: Sequence[Gpu]) -> None:
        for warning in verdicts.renumbered(self._cards, gpus):
            log.warning("%s", warning)
        self._cards |= verdicts.card_addresses(gpus)
        if self._cards:
            self._record.save(card_record.encode(self._cards))

    def _report(self, judged: Sequence[verdicts.Verdict], drm_visible: bool) -> None:
        present = {verdict.gpu.key for verdict in judged}
        for gpu in self.gpus:
            if gpu.key not in present:
                log.warning("%s is gone.", verdicts.title(gpu), extra={"topic": gpu.key})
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
