"""Follows the node label that overrides `cpuPolicy.mode`."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from closeknit.agent.problems import PartWhy, Problem, Severity
from closeknit.cpupolicy.settings import MODE_LABEL, Mode, PolicySettings
from closeknit.host.state_file import StateFile
from closeknit.kube.errors import ClusterError
from closeknit.parse import versioned

if TYPE_CHECKING:
    from closeknit.kube.client import Cluster
    from closeknit.kube.node_labels import NodeLabels

log = logging.getLogger(__name__)

NAME = "mode-label.json"
FORMAT = 1

_FIRST_READ_SECONDS = 2.0


class Record(Struct, frozen=True):
    format: int
    label: str


def decode(content: bytes, where: str) -> Record:
    return versioned.decode(content, Record, FORMAT, where, "It is written anew from the node")


def mode_under(label: str, settings: PolicySettings) -> Mode:
    return Mode(label) if label in set(Mode) else settings.mode


class ModeLabel:
    def __init__(self, node: "NodeLabels", state_dir: Path) -> None:
        self._node = node
        consequence = f"a start without the API server may overlook the label {MODE_LABEL}"
        self._file = StateFile(state_dir / NAME, consequence, newest=FORMAT, durable=True)
        self._label: str | None = None  # empty if the node has none, and None until that is known
        self._is_needed, self._has_news = asyncio.Event(), asyncio.Event()
        node.listeners.append(self._has_news.set)
        self.on_change: Callable[[], None] = lambda: None

    async def read_first(self, cluster: "Cluster", node_name: str) -> None:
        """Learn the label before anything is pinned. Without an answer, the last one holds."""
        # `doctor` and `snapshot` read this module's file, and need no HTTP client.
        from closeknit.kube.node_labels import read_labels

        saved = self._file.load(decode)
        self._label = saved.label if saved else ""
        with suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(_FIRST_READ_SECONDS):
                self._take(await read_labels(cluster, node_name))
        await cluster.close()

    def mode_of(self, settings: PolicySettings) -> Mode:
        """A policy that is switched on later observes until the label is known."""
        self._is_needed.set()
        if self._label is None:
            return Mode.OBSERVE
        return mode_under(self._label, settings)

    async def run(self) -> None:
        await self._is_needed.wait()
        self._node.follow()
        while True:
            self._has_news.clear()
            if self._node.labels is not None:
                self._take(self._node.labels)
            await self._has_news.wait()

    def _take(self, labels: Mapping[str, str]) -> None:
        if (label := labels.get(MODE_LABEL, "")) != self._label:
            self._label = label
            self._file.save(versioned.encode(Record(FORMAT, label)) if label else None)
            log.info("The node's label %s is %s.", MODE_LABEL, label or "not set")
            self.on_change()

    def problems(self) -> Iterator[Problem]:
        if self._label is None and self._is_needed.is_set():
            fix = "Check that the API server answers, and that the agent may get its node."
            yield Problem("CPU policy", PartWhy.MODE_UNKNOWN(label=MODE_LABEL), fix)
        elif self._label and self._label not in set(Mode):
            reason = PartWhy.MODE_LABEL_IGNORED(label=MODE_LABEL, value=self._label)
            yield Problem("CPU policy", reason, "Write observe or enforce.", Severity.WARNING)
