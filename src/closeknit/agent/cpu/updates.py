"""Tracks which settings the runtime still needs. A reply carries them, or else the transport.

containerd loses an update without a word if the container is not running yet: it drops it during
the creation, and during the start it changes the stored spec but not the cgroup. So whatever was
sent to a container before it ran is sent again once it does.
"""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.agent.store import Store
from closeknit.cpupolicy.container import CpuAllocation
from closeknit.cpupolicy.pinning import UNKNOWN, difference, own_quota, pinning_of
from closeknit.model.runtime import NO_QUOTA, Pinning, RuntimeContainer

_SHOW_QUOTA_SECONDS = 10.0  # the kubelet reads a resized container's status within a few


class UpdateRequest(Struct):
    """One of our own CRI updates, while it is under way."""

    has_arrived: bool = False  # as the event UpdateContainer
    is_applied: bool = False
    sent: Mapping[str, Pinning] = field(default_factory=dict)


class PendingUpdates:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sent: dict[str, Pinning] = {}  # only the settings that are ours to set
        self._due: set[str] = set()
        self._unstarted: dict[str, bool] = {}  # whether each has been sent an update
        self._lifted: set[str] = set()  # the containers whose quota has ever been lifted
        self._showing_quota: dict[str, asyncio.TimerHandle] = {}
        self._requests: dict[str, UpdateRequest] = {}
        self.restores_quotas = True  # not while a rival has the CPUs, which may lift quotas too
        self.wake = asyncio.Event()  # for the transport

    def restart(self, containers: Sequence[RuntimeContainer], doubtful: Iterable[str] = ()) -> None:
        """Start from what the runtime reports. The `doubtful` get all their settings again."""
        dirty = (self._due - self._sent.keys()).union(doubtful)
        dirty |= {id_ for id_, updated in self._unstarted.items() if updated}
        self._sent.clear()
        self._unstarted = {one.id: False for one in containers if not one.started}
        self._lifted.intersection_update(one.id for one in containers)
        for container in containers:
            if container.id not in dirty or container.cgroup.quota == NO_QUOTA:
                self.observe(container)
        self.mark_dirty(dirty)
        self.wake.set()

    def creating(self, container_id: str) -> Pinning:
        """Return the container's first settings, which the caller must deliver."""
        cpus = self._store.node.cpus
        self._sent[container_id] = wanted = self._wanted(cpus.placed[container_id])
        self._unstarted[container_id] = False
        return difference(cpus, UNKNOWN, wanted, ()) or UNKNOWN

    def starting(self, container: RuntimeContainer) -> None:
        self._unstarted.setdefault(container.id, False)
        self.observe(container)

    def started(self, container_id: str) -> None:
        if self._unstarted.pop(container_id, False):
            self.resend([container_id])

    def resized(self, container_id: str) -> None:
        """Leave the new quota for a while. Without one, the pod's status keeps the old limit."""
        self._stop_showing_quota(container_id)
        self._showing_quota[container_id] = asyncio.get_running_loop().call_later(
            _SHOW_QUOTA_SECONDS, self._stop_showing_quota, container_id
        )

    def _stop_showing_quota(self, container_id: str) -> None:
        if timer := self._showing_quota.pop(container_id, None):
            timer.cancel()
            self.check([container_id])

    def _wanted(self, placed: CpuAllocation) -> Pinning:
        """The quota is the kubelet's, until closeknit has lifted it once."""
        container, wanted = placed.container, pinning_of(self._store.node.cpus, placed)
        if wanted.quota and container.id in self._showing_quota:
            return replace(wanted, quota=None)
        if wanted.quota:
            self._lifted.add(container.id)
        elif container.id in self._lifted and self.restores_quotas:
            return replace(wanted, quota=own_quota(container))
        return wanted

    def observe(self, container: RuntimeContainer) -> None:
        """Take the settings that the runtime reports as the ones that were last sent."""
        if placed := self._store.node.cpus.placed.get(container.id):
            if container.cgroup.quota == NO_QUOTA:
                self._lifted.add(container.id)
            wanted = self._wanted(placed)
            self._sent[container.id] = seen = Pinning(
                wanted.cpus and container.cpus,
                wanted.mems and container.mems,
                wanted.shares and container.cgroup.shares,
                wanted.quota and container.cgroup.quota,
            )
            if seen != wanted:
                self.check([container.id])

    def unpin(self, container: RuntimeContainer) -> None:
        """Widen the cpusets of a container that an earlier run pinned, and that is preserved."""
        self._sent[container.id] = Pinning(container.cpus or None, container.mems or None)
        self.check([container.id])

    def check(self, container_ids: Iterable[str], *, hurry: bool = True) -> None:
        self._due.update(container_ids)
        if hurry:
            self.wake.set()

    def mark_dirty(self, container_ids: Iterable[str]) -> None:
        """Send these containers all of their settings with the next update."""
        for container_id in container_ids:
            self._sent.pop(container_id, None)
            self._due.add(container_id)

    def resend(self, container_ids: Iterable[str]) -> None:
        """Send these containers all of their settings, without waiting for an event."""
        self.mark_dirty(container_ids)
        self.wake.set()

    def forget(self, container_id: str) -> None:
        self._sent.pop(container_id, None)
        self._unstarted.pop(container_id, None)
        self._lifted.discard(container_id)

    def _changes(self, container_ids: Iterable[str]) -> Iterator[tuple[str, Pinning, Pinning]]:
        cpus = self._store.node.cpus
        for container_id in container_ids:
            if placed := cpus.placed.get(container_id):
                sent, wanted = self._sent.get(container_id, UNKNOWN), self._wanted(placed)
                if change := difference(cpus, sent, wanted, placed.container.gpus):
                    yield container_id, change, wanted

    def due(self) -> set[str]:
        return {container_id for container_id, _, _ in self._changes(self._due)}

    def is_due(self, container_id: str) -> bool:
        return any(self._changes(self._due & {container_id}))

    def collect(self, only: str | None = None) -> dict[str, Pinning]:
        """Return what is due, which the caller must deliver."""
        taken, updates = self._due & {only} if only else self._due, {}
        for container_id, change, wanted in self._changes(taken):
            updates[container_id], self._sent[container_id] = change, wanted
        self._unstarted |= dict.fromkeys(updates.keys() & self._unstarted.keys(), True)
        self._due = self._due - taken
        return updates

    def last_sent(self, container_ids: Iterable[str]) -> dict[str, Pinning]:
        return {container_id: self._sent[container_id] for container_id in container_ids}

    def settle(self, sent: Mapping[str, Pinning], applied: Collection[str]) -> None:
        """Record how a call has ended. `sent` is what `last_sent` returned as the call began."""
        self.mark_dirty(sent.keys() - applied)
        # A reply that went out meanwhile may have been applied first, and so been undone.
        if overtaken := [i for i in applied if self._sent.get(i) is not sent[i]]:
            self.resend(overtaken)

    @contextmanager
    def requesting(self, container_id: str) -> Iterator[UpdateRequest]:
        """Expect the event for a CRI update, which the caller makes within this block."""
        request = self._requests[container_id] = UpdateRequest()
        try:
            yield request
        finally:
            del self._requests[container_id]
            self.settle(request.sent, request.sent.keys() if request.is_applied else ())

    def answer_update(self, container_id: str, *, sets_nothing: bool) -> dict[str, Pinning]:
        """Return the updates for the reply to UpdateContainer."""
        if request := self._requests.get(container_id):
            is_ours, request.has_arrived = sets_nothing and not request.sent, True
            if is_ours:  # the runtime holds all events back while it updates other containers
                updates = self.collect(only=container_id)
                request.sent = self.last_sent(updates)
                return updates
        self.mark_dirty([container_id])  # or the kubelet's values would replace ours
        return self.collect()
