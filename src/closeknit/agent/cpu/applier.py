"""The one place that turns the CPU policy's effects into changes on the node."""

import asyncio
from pathlib import Path

from closeknit.agent.cpu.pod_quotas import PodQuotas
from closeknit.agent.cpu.resource_files import ResourceFiles
from closeknit.agent.cpu.tuner import Tuner
from closeknit.agent.cpu.updates import PendingUpdates
from closeknit.agent.store import Store
from closeknit.allocator.effects import Effects
from closeknit.cpupolicy.pinning import exported_to_each
from closeknit.host.root import Root


class Applier:
    """Nothing here waits: each writer catches up on a task of its own, away from any reply."""

    def __init__(self, store: Store, root: Root, state_dir: Path) -> None:
        self.updates = PendingUpdates(store)
        self.files = ResourceFiles(state_dir)
        self.pod_quotas = PodQuotas(store, root)
        self.tuner = Tuner(store, root, state_dir)

    def apply(self, effects: Effects) -> None:
        if effects.new.policy is effects.old.policy:
            return
        if not effects.resynced:  # or else the updates start from what the runtime has reported
            self.updates.check(effects.repinned, hurry=not effects.can_wait)
        for container_id in effects.gone:
            self.updates.forget(container_id)
        asyncio.get_running_loop().call_soon(self._export, effects)
        self.pod_quotas.notice()
        self.tuner.notice()
        self.tuner.notice_irqs(effects)

    def _export(self, effects: Effects) -> None:
        if effects.resynced:
            self.files.keep_only(effects.repinned)
        for container_id, values in exported_to_each(effects.new.cpus, effects.repinned):
            self.files.update(container_id, values)
        for container_id in effects.gone:
            self.files.remove(container_id)
