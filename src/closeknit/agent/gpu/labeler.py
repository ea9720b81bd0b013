"""Keeps the node's GPU labels current: in a feature file of NFD, or on the node itself."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from closeknit.agent.store import Store
from closeknit.allocator.effects import Effects
from closeknit.allocator.gpu_shares import not_bookable
from closeknit.daemon.waiting import wait
from closeknit.daemon.watch import DirectoryWatch
from closeknit.gpu import labels as feature_file
from closeknit.gpu.labels import Labels, build_labels, with_bookable_totals
from closeknit.gpu.scanner import gpu_dirs
from closeknit.gpu.settings import GpuSettings, LabelSettings, LabelTarget
from closeknit.host.discovery.machine import discover_gpus
from closeknit.host.root import Root
from closeknit.host.state_file import update_file
from closeknit.host.user_files import check_replaceable
from closeknit.model.errors import InputError
from closeknit.model.node_paths import FEATURE_FILE

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 300.0  # rare, because asking a GPU for its memory wakes it
_CHECK_SECONDS = 5.0
_SETTLE_SECONDS = 0.05

OnWrite = Callable[[str | None], None]  # gets why the feature file is not written, or None


def check_feature_file(path: Path) -> None:
    """Raise InputError if the path names another file, which must be left alone."""
    if not FEATURE_FILE.endswith(f"/{path.name}"):  # the usual name is ours, even if damaged
        check_replaceable(str(path), "a file of Intel GPU labels", feature_file.is_feature_file)


async def keep_feature_file(root: Root, settings: LabelSettings, path: Path) -> None:
    with DirectoryWatch(gpu_dirs(root)) as watch:
        changed = partial(watch.changed, settle=_SETTLE_SECONDS)
        await _keep_file(path, lambda: build_labels(discover_gpus(root), settings), changed)


def uses_feature_file(target: LabelTarget, path: Path) -> bool:
    with suppress(OSError):
        return target is LabelTarget.NFD or (target is LabelTarget.AUTO and path.parent.is_dir())
    return False


async def publish_labels(
    store: Store,
    gpu: GpuSettings,
    settings: LabelSettings,
    path: Path,
    link: "ClusterLink | None",
    on_write: OnWrite = lambda _: None,
) -> None:
    """Publish a running plugin's labels and, with fractions, the node's extended resources."""
    scanned = asyncio.Event()

    def notice(effects: Effects) -> None:
        old, new = effects.old, effects.new
        is_labelled = new.inventory.labels.disabled or new.inventory.labels.disabled_tiles
        has_new_totals = new.claims is not old.claims or (
            is_labelled and new.devices is not old.devices
        )
        if new.inventory is not old.inventory or (gpu.fractions and has_new_totals):
            scanned.set()

    def labels() -> Labels:
        inventory, gone = store.node.inventory, not_bookable(store.node)
        found = build_labels(inventory.found, settings)
        return with_bookable_totals(found, inventory.gpus, gone) if gpu.fractions else found

    async def changed(within: float | None = None) -> None:
        await wait(scanned, within)
        scanned.clear()

    with store.subscribed(notice):
        while not store.node.has_scanned(gpu):
            await changed()
        target = gpu.labels
        if uses_feature_file(target, path):
            await _keep_file(path, labels, changed, on_write)
        elif link is None and target is not LabelTarget.NONE:
            log.warning("No labels are published: there is neither %s nor a cluster.", path.parent)
        while link:
            current = _log_caveats(labels())
            link.node.publish(
                {} if target is LabelTarget.NONE else current.values, current.resources
            )
            await changed()


async def _keep_file(
    path: Path,
    labels: Callable[[], Labels],
    changed: Callable[[float], Awaitable[None]],
    on_write: OnWrite = lambda _: None,
) -> None:
    """Keep the file current. Remove it at the end, since stale labels are worse than none."""
    try:
        while True:
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(_keep_written(path, _log_caveats(labels()), on_write))
                await changed(_REFRESH_SECONDS)
                writer.cancel()
    finally:
        on_write(None)
        with suppress(OSError, InputError):
            check_feature_file(path)
            path.unlink()


def _log_caveats(labels: Labels) -> Labels:
    for caveat in labels.caveats:
        log.warning("%s", caveat, extra={"topic": "label caveats"})
    return labels


async def _keep_written(path: Path, labels: Labels, on_write: OnWrite) -> None:
    """Check the file regularly, since a write may fail and someone may remove the file."""
    content = feature_file.encode(labels.values).encode()
    while True:
        failure = None
        try:
            check_feature_file(path)
            if update_file(path, content):
                news = {"topic": path, "repeat": True}
                log.info("Wrote %d labels to %s", len(labels.values), path, extra=news)
        except InputError as error:
            failure = str(error)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "Make room there" if full else "Mount NFD's features.d directory read-write"
            failure = f"Cannot write {path} ({error.strerror}). {fix}; still trying."
        if failure:
            log.warning("%s", failure, extra={"topic": path})
        on_write(failure)
        await asyncio.sleep(_CHECK_SECONDS)
