"""Holds the node's current state, writes its checkpoints, and signals every change."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from closeknit.allocator.effects import Effects, effects_of
from closeknit.allocator.state import NodeState
from closeknit.gpu.fractions import checkpoint_format
from closeknit.gpu.inventory import NO_GPUS
from closeknit.host.state_file import StateFile
from closeknit.model.plugin_devices import PluginDevices

if TYPE_CHECKING:  # the plain GPU plugin does not pay for the CPU policy
    from closeknit.agent.dra.claims_file import ClaimsFile
    from closeknit.agent.journal import Journal
    from closeknit.cpupolicy.container import CpuAllocation
    from closeknit.cpupolicy.policy import CpuPolicy

log = logging.getLogger(__name__)

Listener = Callable[[Effects], None]


class Store:
    def __init__(self) -> None:
        self.node = NodeState()
        self.are_devices_saved = True
        self.claim_files: dict[str, ClaimsFile] = {}  # by driver
        self._listeners: list[Listener] = []
        self._journal: Journal | None = None
        self._from_journal: Mapping[str, CpuAllocation] = {}
        self._device_file: StateFile | None = None

    def commit(self, new: NodeState) -> None:
        """Make `new` the state. The checkpoints have the change before any listener hears of it."""
        if new is not self.node:
            self._publish(effects_of(self.node, new))

    def commit_resync(self, new: NodeState) -> None:
        """Commit the result of a Synchronize, which replaces all that was remembered."""
        self._publish(effects_of(self.node, new, self.remembered))

    def drop_journal_records(self) -> None:
        """Free what was remembered before the first Synchronize."""
        if self.node.synchronized:
            self._from_journal = {}

    def signal(self) -> None:
        """Tell the listeners that a part has started, stopped or lost its peer."""
        self._publish(Effects(self.node, self.node))

    def _publish(self, effects: Effects) -> None:
        self.node = effects.new
        if self._journal and effects.resynced:
            self._journal.replace_all([*effects.placed, *effects.kept])
        elif self._journal:
            self._journal.append([*effects.placed, *effects.kept], effects.gone)
        if effects.new.devices is not effects.old.devices and (
            effects.new.owned_devices != effects.old.owned_devices
        ):
            self.save_devices()
        if effects.has_new_claims:
            for file in self.claim_files.values():
                file.save(effects.new)
        for listener in self._listeners:
            try:
                listener(effects)
            except Exception:  # the change stands, and the reply that waits for it must go out
                log.exception("A change of the state was not fully applied, because of a fault")

    def subscribe(self, listener: Listener) -> None:
        self._listeners = [*self._listeners, listener]

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners = [one for one in self._listeners if one != listener]

    @contextmanager
    def subscribed(self, listener: Listener) -> Iterator[None]:
        self.subscribe(listener)
        try:
            yield
        finally:
            self.unsubscribe(listener)

    @property
    def remembered(self) -> "Mapping[str, CpuAllocation]":
        """The last known placements, which come from the journal until the first Synchronize."""
        return self.node.cpus.placed if self.node.synchronized else self._from_journal

    def open_cpus(self, empty: "CpuPolicy", journal: "Journal") -> None:
        self._journal, self._from_journal = journal, journal.load()
        self.commit(replace(self.node, policy=empty, synchronized=False))

    def close_cpus(self) -> None:
        """Drop the CPU policy. Its journal stays, for when the policy is switched on again."""
        self._journal = None
        self.commit(
            replace(
                self.node, policy=None, plugin_devices=PluginDevices(), reservations={}, tokens={}
            )
        )

    def open_devices(self, state_dir: Path) -> None:
        if self._device_file is None:
            consequence = "a restart will go by the kubelet's checkpoint"
            path, newest = state_dir / checkpoint_format.NAME, checkpoint_format.FORMAT
            self._device_file = StateFile(path, consequence, newest=newest)
            saved = self._device_file.load(checkpoint_format.decode) or ()
            self.node = replace(self.node, devices={one.key: one for one in saved})  # no effects

    def close_devices(self) -> None:
        self._device_file = None
        self.commit(replace(self.node, inventory=NO_GPUS, devices={}))

    def save_devices(self) -> None:
        if self._device_file:
            content = checkpoint_format.encode(self.node.owned_devices)
            self.are_devices_saved = self._device_file.save(content)
