"""The current ledger, and all that must follow when it changes."""

import logging
from collections.abc import Callable
from pathlib import Path

from closeknit.host.journal import Journal
from closeknit.host.resource_files import ResourceFiles
from closeknit.model.workload import Placed
from closeknit.placement.ledger import Ledger
from closeknit.placement.pinning import exported, pinning_of, touched
from closeknit.placement.policy import Policy
from closeknit.services.cpu_policy.courier import Courier

log = logging.getLogger(__name__)


class Books:
    def __init__(self, policy: Policy, state_folder: Path) -> None:
        self.ledger = Ledger(policy)
        self.journal = Journal(state_folder)
        self.files = ResourceFiles(state_folder)
        self.courier = Courier(lambda: self.ledger)
        self.listeners: list[Callable[[], None]] = []
        # Until the runtime has said what runs, the journal is all that is known.
        self.remembered: dict[str, Placed] | None = self.journal.load()

    def commit(self, new: Ledger) -> None:
        """The journal has it before this returns; the rest follows."""
        old, self.ledger = self.ledger, new
        if new is old:
            return
        ids, gone = touched(old, new), old.placed.keys() - new.placed.keys()
        changed = [new.placed[id_] for id_ in ids if new.placed[id_] is not old.placed.get(id_)]
        self.journal.append(changed, gone)
        self.courier.check(ids)
        for container_id in ids:
            self.files.update(container_id, exported(new, new.placed[container_id]))
        for container_id in gone:
            self.courier.forget(container_id)
            self.files.remove(container_id)
        self._announce()

    def reopen(self, new: Ledger) -> None:
        """Start over from what Synchronize has shown."""
        self.ledger, self.remembered = new, None
        self.journal.replace_all(new.placed.values())
        self.files.keep_only(new.placed)
        for container_id, placed in new.placed.items():
            self.files.update(container_id, exported(new, placed))
        self._announce()

    def _announce(self) -> None:
        for listener in self.listeners:
            listener()


def log_placement(ledger: Ledger, container_id: str) -> None:
    placed = ledger.placed[container_id]
    title, placement, pinning = placed.workload.title, placed.placement, pinning_of(ledger, placed)
    own = f" ({placement.exclusive} its own)" if placement.exclusive else ""
    cpus, mems = pinning.cpus or "unpinned", pinning.mems or "unpinned"
    log.info("%s: CPUs %s%s, memory %s. %s", title, cpus, own, mems, " ".join(placement.why))
    if placement.unmet:
        log.warning("%s: %s", title, " ".join(placement.unmet))
