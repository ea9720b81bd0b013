"""Scans the node's GPUs, and logs once whether each is offered."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from posixpath import dirname

from msgspec.structs import replace

from closeknit.gpu import card_numbers, verdicts
from closeknit.gpu.health.monitor import HealthMonitor
from closeknit.gpu.inventory import Inventory, build_resources
from closeknit.gpu.labels import with_usable_memory
from closeknit.gpu.settings import GpuSettings, LabelSettings
from closeknit.host.discovery import sysfs
from closeknit.host.discovery.gpus import read_gpus
from closeknit.host.root import Root
from closeknit.host.state_file import StateFile
from closeknit.model import wording
from closeknit.model.files import Files
from closeknit.model.gpu import AMD, INTEL, NVIDIA, Gpu, GpuKind

log = logging.getLogger(__name__)

_MOST_READS = 3
_ASK_AGAIN_SECONDS = 300.0


def gpu_dirs(root: Root) -> list[Path]:
    """Return the directories that change when a GPU comes or goes. Only /dev sends events.

    The kernel removes /dev/dri with the last GPU. A watch on it hears nothing of that while any
    container has it mounted, so /dev is watched too.
    """
    paths = (dirname(sysfs.DRI_DIR), sysfs.DRI_DIR, sysfs.BY_PATH_DIR, sysfs.DRM_DIR)
    return [directory for path in paths if (directory := root.locate(path))]


class Scanner:
    def __init__(
        self,
        root: Root,
        settings: GpuSettings,
        state_dir: Path,
        health: HealthMonitor | None,
        sizing: LabelSettings | None,
        cards_in_use: Callable[[], Collection[str] | None] = frozenset,
    ) -> None:
        """With `sizing`, the drivers are asked for each new GPU's memory.

        `cards_in_use` returns the names that pods hold or labels use, or None if they are unknown.
        """
        self.settings, self._cards_in_use = settings, cards_in_use
        self._root, self._health, self.sizing = root, health, sizing
        self._record = StateFile(
            state_dir / card_numbers.NAME,
            "pods may share a GPU by mistake if a reboot renumbers the cards",
            newest=card_numbers.FORMAT,
        )
        self.addresses = self._record.load(card_numbers.decode) or {}  # by card, present or not
        self.has_moved_cards = False  # whether a card has gone, or has another name in the kernel
        self._asked: tuple[Sequence[Gpu], float] = (), 0.0  # about which GPUs, and when
        self._memory: dict[str, int | None] = {}  # by Gpu.key
        self._last = Inventory(settings)

    def scan(self) -> Inventory:
        settings = self.settings
        files, gpus = self._read()
        gpus = self._named(gpus)
        if self._health:
            self._health.watch([gpu for gpu in gpus if gpu.vendor == INTEL])
        judged = verdicts.judge(self._sized(gpus), settings)
        self._report(judged, drm_visible=files.resolve(sysfs.DRM_DIR) is not None)
        offered = [verdict.gpu for verdict in judged if verdict.offered]
        built = build_resources(
            judged,
            settings,
            sysfs.BY_PATH_DIR if files.resolve(sysfs.BY_PATH_DIR) else None,
            unhealthy=self._health.unhealthy if self._health else (),
            groups={gpu.key: self._groups(gpu) for gpu in offered if settings.non_root_access},
        )
        usable = with_usable_memory(offered, self.sizing or LabelSettings())
        self._last = Inventory(settings, built, usable, tuple(one.gpu for one in judged))
        return self._last

    def _read(self) -> tuple[Files, Sequence[Gpu]]:
        """A GPU that goes while it is read would seem to have another driver, or no NUMA node."""
        for _ in range(_MOST_READS):
            files = self._root.files()
            cards = files.names(sysfs.DRM_DIR)
            gpus = read_gpus(files)
            if self._root.files().names(sysfs.DRM_DIR) == cards:
                break
        return files, gpus

    def _sized(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        if self.sizing is None:
            return gpus
        if self._should_ask(gpus):
            from closeknit.host.discovery.machine import discover_gpus

            self._asked = gpus, time.monotonic()
            answers = {gpu.key: gpu.memory_bytes for gpu in discover_gpus(self._root)}
            # A GPU that is wedged or in a reset does not answer, so it keeps its last size.
            self._memory = {g.key: answers.get(g.key) or self._memory.get(g.key) for g in gpus}
        known = {**self._memory, **(self._health.memory_bytes if self._health else {})}
        return [replace(gpu, memory_bytes=known[gpu.key]) for gpu in gpus]

    def _should_ask(self, gpus: Sequence[Gpu]) -> bool:
        """Asking wakes a GPU, so ask only after a change, or rarely if a size is unknown."""
        about, at = self._asked
        if gpus != about:
            return True
        return time.monotonic() - at > _ASK_AGAIN_SECONDS and any(
            gpu.kind is GpuKind.DISCRETE and not self._memory[gpu.key] for gpu in self._last.gpus
        )

    def _groups(self, gpu: Gpu) -> tuple[int, ...]:
        """Return the groups of the GPU's device nodes, except root's, which opens much else."""
        groups = set()
        for path in filter(None, map(self._root.locate, gpu.nodes)):
            with suppress(OSError):
                groups.add(path.stat().st_gid)
        return tuple(sorted(groups - {0}))

    def _named(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        """A GPU keeps its name while it stays on the node, and while that name is in use."""
        present = set(card_numbers.addresses(gpus).values())
        kept = {
            c: at for c, at in card_numbers.addresses(self._last.found).items() if at in present
        }
        named = card_numbers.named(gpus, kept)
        if named != card_numbers.named(gpus, self.addresses):
            in_use = self._cards_in_use()
            kept |= {c: at for c, at in self.addresses.items() if in_use is None or c in in_use}
            named = card_numbers.named(gpus, kept)
        for gpu, ours in zip(gpus, named, strict=True):
            if gpu.card != ours.card:
                log.warning(
                    "The kernel calls the GPU at %s %s. Its device IDs say %s, so that the pods "
                    "from before the cards were renumbered keep their own GPUs.",
                    *(gpu.address, gpu.card, ours.card),
                    extra={"topic": ("name", gpu.key)},
                )
        self.addresses = card_numbers.recorded(self.addresses, named)
        self.has_moved_cards = self.addresses != card_numbers.addresses(gpus)
        if self.addresses:
            self._record.save(card_numbers.encode(self.addresses))
        return named

    def _report(self, judged: Sequence[verdicts.Verdict], drm_visible: bool) -> None:
        present = {verdict.gpu.key for verdict in judged}
        for gpu in self._last.found:
            if gpu.key not in present:
                log.warning("%s is gone.", verdicts.title(gpu), extra={"topic": gpu.key})
        for verdict in judged:
            level = logging.WARNING if verdict.needs_attention else logging.INFO
            log.log(level, "%s", verdict.sentence, extra={"topic": verdict.gpu.key})

        summary = {"topic": "gpus"}
        if offered := sum(verdict.offered for verdict in judged):
            log.info("Offering %s.", wording.count(offered, "GPU"), extra=summary)
            return
        if self.settings.withheld:
            return
        vendors = {verdict.gpu.vendor for verdict in judged}
        if INTEL not in vendors and vendors & {NVIDIA, AMD}:  # nothing is wrong with such a node
            log.info("No GPU is offered: the node has only other vendors' GPUs.", extra=summary)
            return
        why = "none of those found can be used" if judged else "none was found"
        if not drm_visible:
            why += f", and there is no {self._root.locate(sysfs.DRM_DIR) or sysfs.DRM_DIR}"
        log.warning("No GPU is offered: %s. Watching for one to appear.", why, extra=summary)
