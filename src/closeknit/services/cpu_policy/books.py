"""The current ledger, and all that must follow when it changes."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from closeknit.host.handouts.resource_files import ResourceFiles
from closeknit.host.state.journal import Journal
from closeknit.model.workload import Placed, Workload
from closeknit.placement import decide, holds
from closeknit.placement.demand import GpuSite
from closeknit.placement.ledger import Ledger
from closeknit.placement.pinning import exported, exported_to_each, pinning_of, touched
from closeknit.placement.policy import Policy
from closeknit.services.cpu_policy.courier import Courier

log = logging.getLogger(__name__)


class Books:
    def __init__(self, policy: Policy, state_folder: Path) -> None:
        self.ledger = Ledger(policy)
        self.journal = Journal(state_folder)
        self.files = ResourceFiles(state_folder)
        self.courier = Courier(lambda: self.ledger)
        self.sites: Sequence[GpuSite] = ()  # known only in the agent
        self.holds: dict[str, Workload] = {}  # by ID; also those that have given way for now
        self.on_unmet: Callable[[Placed, list[str]], None] = lambda *_: None
        self.placements = 0  # of new containers, for the metrics
        self.listeners: list[Callable[[], None]] = []
        # Until the runtime has said what runs, the journal is all that is known.
        self.remembered: dict[str, Placed] | None = self.journal.load()

    def commit(self, new: Ledger, *, hurry: bool = True) -> None:
        """The journal has it before this returns; the rest follows."""
        old, self.ledger = self.ledger, new
        if new is old:
            return
        self._forget_used_holds()
        ids = [id_ for id_ in touched(old, new) if not new.placed[id_].workload.is_hold]
        gone = [
            id_
            for id_ in old.placed.keys() - new.placed.keys()
            if not old.placed[id_].workload.is_hold
        ]
        changed = [new.placed[id_] for id_ in ids if new.placed[id_] is not old.placed.get(id_)]
        self.journal.append(changed, gone)
        self.courier.check(ids, hurry=hurry)
        for container_id in ids:
            self.files.update(container_id, exported(new, new.placed[container_id]))
        for container_id in gone:
            self.courier.forget(container_id)
            self.files.remove(container_id)
        self._tell_unmet(changed, old.placed)
        self._announce()

    def reopen(self, new: Ledger) -> None:
        """Start over from what Synchronize has shown."""
        self._tell_unmet(new.placed.values(), self.remembered or self.ledger.placed)
        self.ledger, self.remembered = holds.renew(new, self.holds.values()), None
        self._forget_used_holds()
        self.journal.replace_all(new.placed.values())
        self.files.keep_only(new.placed)
        for container_id, values in exported_to_each(self.ledger, new.placed.values()):
            self.files.update(container_id, values)
        self._announce()

    def _tell_unmet(self, now: Iterable[Placed], before: Mapping[str, Placed]) -> None:
        for placed in now:
            known = old.placement.unmet if (old := before.get(placed.workload.id)) else ()
            if notes := [note for note in placed.placement.unmet if note not in known]:
                self.on_unmet(placed, notes)

    def admitted(self, workload: Workload) -> Ledger:
        """The runtime does not say which GPUs are a privileged container's, but its hold does."""
        for held in self.holds.values() if not workload.gpus else ():
            if (held.pod_uid, held.name) == (workload.pod_uid, workload.name):
                workload = replace(workload, gpus=held.gpus, hints=(*workload.hints, *held.hints))
        return self._past_holds(workload, lambda at: decide.admit(at, workload, self.sites))

    def resized(self, workload: Workload) -> Ledger:
        return self._past_holds(workload, lambda at: decide.resize(at, workload, self.sites))

    def _past_holds(self, workload: Workload, place: Callable[[Ledger], Ledger]) -> Ledger:
        return holds.make_way(self.ledger, list(self.holds.values()), workload, place)

    def hold(self, workload: Workload) -> None:
        if self.ledger.earlier_instance(workload) in (None, workload.id):
            self.holds[workload.id] = workload
            # The others need not leave its CPUs before the reply that creates it.
            self.commit(holds.hold(self.ledger, workload), hurry=False)

    def release(self, ids: Sequence[str]) -> None:
        """Of containers or of holds."""
        for id_ in ids:
            self.holds.pop(id_, None)
        if (ledger := decide.release(self.ledger, ids)) is not self.ledger:
            self.commit(holds.renew(ledger, self.holds.values()))

    def _forget_used_holds(self) -> None:
        instance = self.ledger.earlier_instance
        self.holds = {id_: one for id_, one in self.holds.items() if instance(one) in (None, id_)}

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
