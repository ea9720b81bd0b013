"""Gets changed settings to the runtime: in the next reply if one comes soon, else unasked.

containerd loses an update without a word if the container is not running yet: it drops it during
the creation, and during the start it changes the stored spec but not the cgroup. So whatever was
sent to a container before it ran is sent again once it does.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence

from closeknit.model.nri_handler import Updates
from closeknit.model.runtime import Pinning, RuntimeContainer
from closeknit.placement.ledger import Ledger
from closeknit.placement.pinning import difference, pinning_of

log = logging.getLogger(__name__)

_UNKNOWN = Pinning()
# Unasked updates can deadlock older runtimes that are busy, so a burst of events passes first.
_PATIENCE_SECONDS = 0.2


class Courier:
    def __init__(self, ledger: Callable[[], Ledger]) -> None:
        self._ledger = ledger
        self._told: dict[str, Pinning] = {}  # of the settings that are ours to set
        self._due: set[str] = set()
        self._unstarted: dict[str, bool] = {}  # whether each has been sent an update
        self._wake = asyncio.Event()

    def restart(self, containers: Sequence[RuntimeContainer]) -> None:
        self._told.clear()
        early = {id_ for id_, updated in self._unstarted.items() if updated}
        self._unstarted = {one.id: False for one in containers if not one.started}
        for container in containers:
            self._observe(container)
        self.doubt(early)

    def creating(self, container_id: str) -> Pinning:
        """Return its first settings, which the caller must deliver."""
        ledger = self._ledger()
        self._told[container_id] = wanted = pinning_of(ledger, ledger.placed[container_id])
        self._unstarted[container_id] = False
        return difference(ledger, _UNKNOWN, wanted) or _UNKNOWN

    def starting(self, container: RuntimeContainer) -> None:
        self._unstarted.setdefault(container.id, False)
        self._observe(container)

    def started(self, container_id: str) -> None:
        if self._unstarted.pop(container_id, False):
            self.doubt([container_id])
            self._wake.set()

    def _observe(self, container: RuntimeContainer) -> None:
        ledger = self._ledger()
        if placed := ledger.placed.get(container.id):
            wanted = pinning_of(ledger, placed)
            self._told[container.id] = seen = Pinning(
                wanted.cpus and container.cpus,
                wanted.mems and container.mems,
                wanted.shares and container.cgroup.shares,
            )
            if seen != wanted:
                self.check([container.id])

    def check(self, container_ids: Iterable[str]) -> None:
        self._due.update(container_ids)
        self._wake.set()

    def doubt(self, container_ids: Iterable[str]) -> None:
        """Send these all of their settings with the next update."""
        for container_id in container_ids:
            self._told.pop(container_id, None)
            self._due.add(container_id)

    def forget(self, container_id: str) -> None:
        self._told.pop(container_id, None)
        self._unstarted.pop(container_id, None)

    def collect(self) -> dict[str, Pinning]:
        """Return what is due, which the caller must deliver."""
        ledger, updates = self._ledger(), {}
        for container_id in self._due:
            if placed := ledger.placed.get(container_id):
                wanted = pinning_of(ledger, placed)
                if change := difference(ledger, self._told.get(container_id, _UNKNOWN), wanted):
                    updates[container_id], self._told[container_id] = change, wanted
        self._unstarted |= dict.fromkeys(updates.keys() & self._unstarted.keys(), True)
        self._due.clear()
        return updates

    async def run(self, push: Callable[[Updates], Awaitable[set[str]]]) -> None:
        while True:
            await self._wake.wait()
            await asyncio.sleep(_PATIENCE_SECONDS)
            self._wake.clear()
            if not (updates := self.collect()):
                continue
            sent = {container_id: self._told[container_id] for container_id in updates}
            try:
                failed = await push(updates)
            except ConnectionError:
                failed = set(updates)  # the next reply, or Synchronize, puts it right
            self.doubt(failed)
            # A reply that went out meanwhile may have been applied first, and so been undone.
            if overtaken := [
                id_ for id_ in sent.keys() - failed if self._told.get(id_) is not sent[id_]
            ]:
                self.doubt(overtaken)
                self._wake.set()
