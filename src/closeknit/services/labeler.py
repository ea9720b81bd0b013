"""Keeps a feature file of Node Feature Discovery current."""

import logging
from contextlib import suppress
from pathlib import Path

from closeknit.formats import feature_file
from closeknit.gpu.labels import LabelSettings, build_labels
from closeknit.host.atomic import update_file
from closeknit.host.discovery.machine import discover_gpus
from closeknit.host.root import Root
from closeknit.host.watch import FolderWatch
from closeknit.services.gpu_plugin import gpu_folders

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 300.0  # rare, because asking a GPU for its memory wakes it
_RETRY_SECONDS = 5.0
_SETTLE_SECONDS = 0.05


async def keep_feature_file(root: Root, settings: LabelSettings, path: Path) -> None:
    """Remove the file at the end: labels that nobody keeps true are worse than none."""
    try:
        with FolderWatch(gpu_folders(root)) as watch:
            while True:
                pause = _REFRESH_SECONDS if _write(root, settings, path) else _RETRY_SECONDS
                await watch.changed(within=pause, settle=_SETTLE_SECONDS)
    finally:
        with suppress(OSError):
            path.unlink()


def _write(root: Root, settings: LabelSettings, path: Path) -> bool:
    labels = build_labels(discover_gpus(root), settings)
    for caveat in labels.caveats:
        log.warning("%s", caveat, extra={"topic": "label caveats"})
    try:
        if update_file(path, feature_file.encode(labels.values).encode()):
            news = {"topic": path, "repeat": True}
            log.info("Wrote %d labels to %s", len(labels.values), path, extra=news)
    except OSError as error:
        message = "Cannot write %s (%s). Mount NFD's features.d folder read-write; still trying."
        log.warning(message, path, error.strerror, extra={"topic": path})
        return False
    return True
