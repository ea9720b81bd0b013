"""Applies the node's labels that disable or prefer cards, or else the last ones that were seen."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from closeknit.agent.problems import Problem, Severity
from closeknit.gpu import card_labels
from closeknit.gpu.card_labels import PCI_GROUPS, LabelWhy, read_labels, relevant
from closeknit.gpu.inventory import Inventory, with_labels
from closeknit.gpu.labels import build_labels
from closeknit.gpu.settings import LabelSettings
from closeknit.host.state_file import StateFile
from closeknit.kube.node_labels import NodeLabels
from closeknit.model.reason import Reason

_PART = "GPU labels"


class LabelWatch:
    def __init__(
        self, node: NodeLabels, state_dir: Path, sizing: LabelSettings, changed: Callable[[], None]
    ) -> None:
        self._node, self._sizing, self._changed = node, sizing, changed
        consequence = "a start without the API server offers no GPU, or goes by older labels"
        self._file = StateFile(state_dir / card_labels.NAME, consequence, newest=card_labels.FORMAT)
        self._labels: Mapping[str, str] | None = self._file.load(card_labels.decode)
        self._has_gpus = self._is_answered = False
        self._disabled: list[Reason] = []
        self._ignored: list[Reason] = []
        node.listeners.append(self._notice)
        self._take()

    def assume_none(self) -> None:
        """Until the labels are read, go on offering the GPUs that are on offer already."""
        self._labels = self._labels or {}

    def close(self) -> None:
        self._node.listeners.remove(self._notice)

    @property
    def is_awaited(self) -> bool:
        """Whether the API server has yet to say what the labels are, or that it will not."""
        return self._has_gpus and not self._is_answered

    @property
    def is_unknown(self) -> bool:
        """Then any card may be disabled, since no labels were saved either."""
        return self.is_awaited and self._labels is None

    @property
    def cards(self) -> set[str]:
        """The names that the labels use."""
        return read_labels(self._labels or {}, {}, with_fractions=True)[0].cards

    async def refresh(self) -> None:
        if not self._node.is_refused:
            await self._node.refresh()

    def _notice(self) -> None:
        before = self._labels, self._is_answered
        self._take()
        if self._has_gpus and before != (self._labels, self._is_answered):
            self._changed()

    def _take(self) -> None:
        if self._node.labels is not None:
            self._labels = relevant(self._node.labels)
        self._is_answered = self._node.labels is not None or self._node.is_refused

    def applied_to(self, inventory: Inventory) -> Inventory:
        """Return a fresh scan with what the labels ask for. The first GPU starts the watch."""
        self._has_gpus = bool(inventory.gpus)
        if self._has_gpus:
            self._node.follow()
        if self._labels is None or not self._has_gpus:
            self._disabled, self._ignored = [], []
            return inventory
        labels = self._with_own_groups(self._labels, inventory) if self._labels else {}
        if self._node.labels is not None:
            self._file.save(card_labels.encode(labels))
        inventory, self._ignored = with_labels(inventory, labels)
        self._disabled = list(inventory.labels.reasons())
        return inventory

    def _with_own_groups(self, labels: Mapping[str, str], inventory: Inventory) -> dict[str, str]:
        """The groups that we publish count first, since NFD drops them while we restart."""
        own = build_labels(inventory.found, self._sizing).values
        if PCI_GROUPS not in own:
            return dict(labels)
        return relevant({k: v for k, v in labels.items() if not k.startswith(PCI_GROUPS)} | own)

    def problems(self) -> Iterator[Problem]:
        failure = self._node.failure if self._has_gpus else None
        if self.is_unknown:
            error = str(failure or "The API server has not answered yet.")
            yield Problem(_PART, LabelWhy.GPU_LABELS_UNKNOWN(error=error))
        elif failure:
            reason = LabelWhy.GPU_LABELS_OUTDATED(error=str(failure))
            yield Problem(_PART, reason, severity=Severity.WARNING)
        yield from (Problem(_PART, one, severity=Severity.NOTICE) for one in self._disabled)
        yield from (Problem(_PART, one, severity=Severity.WARNING) for one in self._ignored)
